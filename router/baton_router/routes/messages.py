"""Anthropic's Messages API."""

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.request import COUNT_TOKENS, MESSAGES, Fields, Options, Request, TokenCountQuery, Typed
from baton_router.errors import HttpError
from baton_router.http.sink import Sink
from baton_router.http.sse import event_of
from baton_router.proxy.protocol import ApiProtocol
from baton_router.streams.event_relay import EventRelay
from baton_router.streams.relay import Relay, ReportedError
from baton_router.streams.transcript import Json

_TEMPLATE_FIELDS = ("chat_template_kwargs", "output_config", "thinking", "tool_choice")


class _Options(Options):
    thinking: Typed | None = None
    tool_choice: Typed | None = None


class MessagesRequest(Request):
    path = MESSAGES
    prompt_fields = ("tools", "system", "messages")
    options_type = _Options
    options: _Options

    def token_count_query(self) -> TokenCountQuery | None:
        fields = self.pick("model", *self.prompt_fields, *_TEMPLATE_FIELDS)
        return TokenCountQuery(COUNT_TOKENS, fields, is_exact=True)

    def prefill_overrides(self) -> Fields:
        overrides = super().prefill_overrides()
        # A thinking budget must be below the length limit. The budget has no part in the prompt.
        if self.options.thinking and self.options.thinking.type == "enabled":
            overrides["thinking"] = {"type": "adaptive"}
        return overrides

    def why_whole(self) -> str | None:
        reason = super().why_whole()
        # The engine parses a named tool's arguments, and fails on the one token of a prefill step.
        if not reason and self.options.tool_choice and self.options.tool_choice.type == "tool":
            return "named-tool"
        return reason


class _MessagesRelay(EventRelay):
    __slots__ = ()

    openings = frozenset({"message_start", "ping"})
    endings = frozenset({"message_stop"})

    def _inspect(self, event: bytes, data: Json) -> bytes:
        if data.get("type") == "message_delta" and not data.get("delta", {}).get("stop_reason"):
            raise ReportedError("could not finish the reply")
        self._note_usage(data)
        return event


class Messages(ApiProtocol):
    request_type = MessagesRequest

    def relay(self, request: Request, sink: Sink, settings: RouterSettings) -> Relay:
        return _MessagesRelay(sink)

    def error_event(self, error: HttpError) -> bytes:
        return event_of({"type": "error", "error": error.details}, "error")
