"""Passes an engine's events to a client, whole, and notices when the engine reports a failure."""

from collections.abc import Callable
from typing import Any

import msgspec

from baton_core.errors import BatonError
from baton_core.vllm.handoff import FAILED_STATUSES, Usage
from baton_core.vllm.request import TRANSFER_FIELDS
from baton_router.http.sink import Sink, Source
from baton_router.http.sse import Framer, data_of, event_of

# These come before the engine has produced anything. While they are held back, the request can still start again.
_OPENINGS = frozenset({"response.created", "response.in_progress", "message_start", "ping"})
_ENDINGS = frozenset({"response.completed", "response.incomplete", "message_stop"})


class ReportedError(BatonError):
    """An error event, which vLLM sends under status 200."""

    def __init__(self, error: Any) -> None:
        details = error if isinstance(error, dict) else {"message": error}
        super().__init__(str(details.get("message")))
        code = details.get("code")
        self.status = code if isinstance(code, int) and code >= 400 else 500
        self.body = msgspec.json.encode({"error": error})


class Relay:
    """The relay for Responses and Messages, whose streams cannot be carried on once they have begun."""

    __slots__ = ("_answered", "_framer", "_held", "_sink", "on_start", "over", "source", "started", "tokens", "usage")

    def __init__(self, sink: Sink) -> None:
        # Called at each engine's first token, with whether it is also the client's.
        self.on_start: Callable[[bool], None] | None = None
        self.started = False  # the client has been sent something
        self.over = False  # and has been sent the end
        self.tokens = 0
        self.usage: Usage | None = None
        self.source: Source | None = None
        self._sink = sink
        self._framer = Framer()
        self._held = b""
        self._answered = False  # by the present engine

    def restart(self) -> None:
        """Expect the reply from its beginning, from another engine."""
        self._framer, self._held = Framer(), b""
        self._answered = False

    def feed(self, piece: bytes) -> None:
        for event in self._framer.feed(piece):
            self._take(event)

    def finish(self, *, cleanly: bool) -> bool:
        """The engine's stream has ended. True if the client's is complete."""
        return self.over or (cleanly and self.started)

    def _take(self, event: bytes) -> None:
        data = self._read(event)
        kind = data.get("type", "")
        response = data.get("response") or {}
        if kind in ("error", "response.failed"):
            raise ReportedError(response.get("error") or data)
        cut_short = kind == "message_delta" and not data.get("delta", {}).get("stop_reason")
        if cut_short or response.get("status") in FAILED_STATUSES:
            raise ReportedError("could not finish the reply")
        if any([response.pop(name, None) for name in TRANSFER_FIELDS]):  # noqa: C419 - every one must go
            event = event_of(data, kind)
        if usage := data.get("usage") or response.get("usage"):
            self.usage = msgspec.convert(usage, Usage)
        self.over |= kind in _ENDINGS
        opening = kind in _OPENINGS or not data
        self.tokens += not opening
        self._send(event, opening=opening)

    def _read(self, event: bytes) -> dict[str, Any]:
        """An event's JSON object, or an empty one for a comment or `[DONE]`."""
        data = data_of(event)
        try:
            found: dict[str, Any] = msgspec.json.decode(data) if data.startswith(b"{") else {}
        except ValueError:
            raise ReportedError("sent an event that is not JSON") from None
        if found.get("error"):
            raise ReportedError(found["error"])
        return found

    def _send(self, event: bytes, *, opening: bool = False) -> None:
        if not self._answered:
            self._held += event
            if opening:
                return
            first, self.started, self._answered = not self.started, True, True
            assert self.on_start
            self.on_start(first)
            event, self._held = self._held, b""
        if event:
            self._sink.write(event, self.source)
