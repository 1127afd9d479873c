"""The APIs that read inputs and generate nothing: embeddings, pooling, classification, scores and reranking."""

from baton_core.vllm.request import Request
from baton_router.http.sink import Headers
from baton_router.proxy.protocol import ApiProtocol

_QUERIES = ("query", "queries", "text_1", "data_1", "state")
_DOCUMENTS = ("documents", "items", "text_2", "data_2", "questions")


class PoolingRequest(Request):
    prompt_fields = (*_QUERIES, *_DOCUMENTS, "texts", "input", "messages")
    length_options = ()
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


class Pooling(ApiProtocol):
    request_type = PoolingRequest

    def binary_headers(self, engine_headers: dict[bytes, bytes]) -> Headers | None:
        """With `encoding_format: bytes`, the header `metadata` says how the body is laid out."""
        if engine_headers.get(b"content-type") != b"application/octet-stream":
            return None
        return [(name, value) for name, value in engine_headers.items() if name in (b"content-type", b"metadata")]
