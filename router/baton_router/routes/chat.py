"""OpenAI's Chat Completions API."""

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.request import CHAT, Options, Request
from baton_router.http.sink import Sink
from baton_router.proxy.protocol import ApiProtocol
from baton_router.streams.chunks import ChunkRelay
from baton_router.streams.relay import Relay

TEXT_PATH = (0, "delta", "content")


class _Options(Options):
    max_completion_tokens: int | None = None


class ChatRequest(Request):
    path = CHAT
    prompt_fields = ("tools", "messages")
    options_type = _Options
    options: _Options

    @property
    def max_tokens(self) -> int | None:
        return self.options.max_completion_tokens or self.options.max_tokens


class Chat(ApiProtocol):
    request_type = ChatRequest

    def relay(self, request: Request, sink: Sink, settings: RouterSettings) -> Relay:
        # A tool or reasoning parser on the new engine would not know what the earlier output had begun.
        return ChunkRelay(sink, request, TEXT_PATH, resumable=request.is_resumable and not settings.parsers)
