"""The APIs that the simulated engine serves as completions: token ids in and out, and transcriptions."""

import email
import email.policy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import xxhash
from starlette.requests import Request

from baton_core.vllm.request import GENERATE_TOKENS
from baton_lab.engine.replies import CompletionReply
from baton_lab.engine.requests import ApiError, Json, refusing_bad_types
from baton_router.http.sse import event_of

_TRANSCRIPT_TOKENS = 12


@refusing_bad_types()
def _read_tokens(request: Request) -> Json:
    body: Json = msgspec.json.decode(request.state.data)
    sampling: Json = body["sampling_params"]
    completion = body | sampling | {"prompt": body["token_ids"], "return_token_ids": True}
    return completion | {"vllm_xargs": sampling.get("extra_args")}


class _TokensReply(CompletionReply):
    id_prefix = "generate-tokens-"


def _read_audio(request: Request) -> Json:
    """What is heard depends on every byte of the file."""
    head = f"content-type: {request.headers.get('content-type')}\r\n\r\n".encode("latin-1")
    form = email.message_from_bytes(head + request.state.data, policy=email.policy.HTTP)
    parts = {
        part.get_param("name", header="content-disposition"): part.get_payload(decode=True) for part in form.walk()
    }
    audio = parts.pop("file", None)
    if not isinstance(audio, bytes):
        raise ApiError(400, "1 validation error: file: Field required", "file")
    texts = {name: value.decode(errors="replace") for name, value in parts.items() if isinstance(value, bytes)}
    completion = {name: texts[name] for name in ("model", "stream") if name in texts}
    return completion | {"prompt": xxhash.xxh3_64_hexdigest(audio), "max_tokens": _TRANSCRIPT_TOKENS}


class _TranscriptionReply(CompletionReply):
    def whole(self) -> Json:
        return {"text": self.outputs[0].text, "usage": {"type": "duration", "seconds": 1}}

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        output = self.outputs[index]
        choice: Json = {"delta": {"content": "".join(output.texts[start:end])}}
        if end == len(output.tokens):
            choice["finish_reason"] = "stop"
        yield event_of({"id": self.id, "object": "transcription.chunk", "choices": [choice]})


class Translation(NamedTuple):
    read: Callable[[Request], Json]  # gives the body of a completion
    reply_type: type[CompletionReply]


AS_COMPLETIONS = {
    GENERATE_TOKENS: Translation(_read_tokens, _TokensReply),
    "/v1/audio/transcriptions": Translation(_read_audio, _TranscriptionReply),
}
