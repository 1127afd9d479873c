"""OpenAI's Completions API."""

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.request import COMPLETIONS, Request
from baton_router.http.sink import Sink
from baton_router.proxy.protocol import ApiProtocol
from baton_router.streams.chunks import ChunkRelay
from baton_router.streams.relay import Relay

TEXT_PATH = (0, "text")
_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(Request):
    path = COMPLETIONS
    prompt_fields = ("prompt",)
    is_conversation = False

    @property
    def max_tokens(self) -> int | None:
        return _DEFAULT_MAX_TOKENS if self.options.max_tokens is None else self.options.max_tokens

    def why_whole(self) -> str | None:
        reason = super().why_whole()
        if reason != "several-choices" and (self._has_prompt_list() or self.has("prompt_embeds")):
            return "prompt-list"
        return reason

    def _has_prompt_list(self) -> bool:
        """A flat list of token ids is one prompt."""
        prompt = bytes(self.fields.get("prompt", b""))
        return prompt.startswith(b"[") and (b'"' in prompt or prompt.find(b"[", 1) > 0)


class Completions(ApiProtocol):
    request_type = CompletionRequest

    def relay(self, request: Request, sink: Sink, settings: RouterSettings) -> Relay:
        return ChunkRelay(sink, request, TEXT_PATH, resumable=request.is_resumable)
