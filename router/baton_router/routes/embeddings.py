"""OpenAI's Embeddings API."""

from baton_core.vllm.request import EMBEDDINGS, Request
from baton_router.http.sink import Headers
from baton_router.proxy.protocol import ApiProtocol


class EmbeddingRequest(Request):
    path = EMBEDDINGS
    prompt_fields = ("input",)
    length_options = ()
    is_conversation = False
    has_prompt_list = True

    @property
    def streams(self) -> bool:
        return False

    @property
    def may_exceed_model_length(self) -> bool:
        """An engine can be set to embed a long input in chunks."""
        return True

    def why_whole(self) -> str | None:
        return "no-generation"


class Embeddings(ApiProtocol):
    request_type = EmbeddingRequest

    def binary_headers(self, engine_headers: dict[bytes, bytes]) -> Headers | None:
        """With `encoding_format: bytes`, the header `metadata` says how the body is laid out."""
        if engine_headers.get(b"content-type") != b"application/octet-stream":
            return None
        return [(name, value) for name, value in engine_headers.items() if name in (b"content-type", b"metadata")]
