"""Anthropic's Messages API."""

import msgspec

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.media import items_in
from baton_core.vllm.request import (
    BILLING_HEADER,
    COUNT_TOKENS,
    MESSAGES,
    Fields,
    Options,
    Request,
    TokenCountQuery,
    Typed,
)
from baton_router.errors import HttpError
from baton_router.http.sink import Sink
from baton_router.http.sse import event_of
from baton_router.proxy.protocol import ApiProtocol
from baton_router.streams.events.messages import MessagesRelay
from baton_router.streams.relay import Relay
from baton_router.streams.transcript import Json

_TEMPLATE_FIELDS = ("chat_template_kwargs", "output_config", "thinking", "tool_choice")
_BILLING_JSON = f'"{BILLING_HEADER}'.encode()
_UNRENDERED_KEYS = frozenset({"type", "cache_control", "citations", "signature", "data"})  # `data` is redacted thinking
_NO_TEXT = msgspec.Raw(b"[]")
_PING = event_of({"type": "ping"}, "ping")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class _Options(Options):
    thinking: Typed | None = None
    tool_choice: Typed | None = None


class MessagesRequest(Request):
    path = MESSAGES
    prompt_fields = ("tools", "system", "messages")
    options_type = _Options
    options: _Options

    @property
    def prompt(self) -> list[msgspec.Raw]:
        try:
            return self._rendered_prompt()
        except (ValueError, RecursionError):  # the engine will name the mistake
            return super().prompt

    def _rendered_prompt(self) -> list[msgspec.Raw]:
        pieces = list(self.pick("tools").values())
        system = self.fields.get("system", _NO_TEXT)
        pieces += _rendered(system, drops_billing=not _is_text(system))  # an engine keeps a plain text here whole
        for message in items_in(self.fields.get("messages", b"[]")):
            role = message.get("role", msgspec.Raw())
            content = _rendered(message.get("content", _NO_TEXT), drops_billing=bytes(role) == b'"system"')
            if content:
                pieces += [role, *content]
        return pieces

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


class Messages(ApiProtocol):
    request_type = MessagesRequest

    def relay(self, request: Request, sink: Sink, settings: RouterSettings) -> Relay:
        return MessagesRelay(sink, request, settings.named_parsers)

    def keep_alive_event(self, request: Request) -> bytes | None:
        return _PING if request.streams else None

    def error_body(self, error: HttpError) -> bytes:
        return msgspec.json.encode(_describe(error))

    def error_event(self, error: HttpError) -> bytes:
        return event_of(_describe(error), "error")


def _rendered(content: msgspec.Raw, *, drops_billing: bool) -> list[msgspec.Raw]:
    """What the engine gives the chat template. A text is the same to it whether or not it is in a block."""
    blocks = [{"text": content}] if _is_text(content) else items_in(content)
    values = [value for block in blocks for name, value in block.items() if name not in _UNRENDERED_KEYS]
    if drops_billing:
        return [value for value in values if memoryview(value)[: len(_BILLING_JSON)] != _BILLING_JSON]
    return values


def _is_text(content: msgspec.Raw) -> bool:
    return memoryview(content)[0] == ord('"')


def _describe(error: HttpError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}
