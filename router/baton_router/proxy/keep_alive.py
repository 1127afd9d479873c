"""Keeps a silent stream from being cut by a load balancer, or by its own client.

It has no timer, and tokens do not pass through it. The watchdog's round asks whether anything has been written.
"""

from baton_router.errors import HttpError
from baton_router.http.server import Responder
from baton_router.http.sink import EVENT_STREAM, Headers, Sink
from baton_router.proxy.protocol import ApiProtocol

SILENCE_SECONDS = 14.0  # with the watchdog's delay, under 15


class KeepAlive:
    """A sink whose stream may have begun before any engine has answered."""

    __slots__ = ("_event", "_protocol", "_responder", "_silent_since", "_sink", "_writes", "started", "write")

    def __init__(self, sink: Sink, responder: Responder, protocol: ApiProtocol, event: bytes, now: float) -> None:
        self.started = False
        self.write = sink.write
        self._sink = sink
        self._responder = responder
        self._protocol = protocol
        self._event = event
        self._writes = 0
        self._silent_since = now

    def is_due(self, now: float) -> bool:
        if self._writes != self._responder.writes:
            self._writes = self._responder.writes
            self._silent_since = now
        return now - self._silent_since >= SILENCE_SECONDS

    def send(self, headers: Headers) -> None:
        """This commits the status 200."""
        self.start([EVENT_STREAM, *headers])
        self.write(self._event)

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        if self.started:
            error = HttpError(502, "engine_failed", "An engine did not stream its reply.")
            self.write(self._protocol.error_event(error))
        else:
            self._sink.reply(status, headers, body)

    def start(self, headers: Headers) -> None:
        if not self.started:
            self.started = True
            self._sink.start(headers)

    def end(self) -> None:
        self._sink.end()
