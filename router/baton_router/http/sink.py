"""Where a reply goes. Nothing here is a coroutine, because a stream is written from the engine socket's callback."""

from typing import Protocol

Headers = list[tuple[bytes, bytes]]
JSON = (b"content-type", b"application/json")
EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")
BACKLOG_BYTES = 64 * 1024  # unsent to one client, before the router stops reading from its engine


class Source(Protocol):
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Sink(Protocol):
    """Takes either one `reply`, or `start`, any number of `write`s and `end`."""

    def reply(self, status: int, headers: Headers, body: bytes) -> None: ...

    def start(self, headers: Headers) -> None: ...

    def write(self, events: bytes, source: Source | None = None) -> None:
        """Send one or more whole events. Their source is paused for as long as the client is behind."""

    def end(self) -> None: ...
