"""Where a reply goes.

`write` is not a coroutine, because it is called from the engine socket's callback once per token. Under plain ASGI
each write is queued for a task to send. Under uvicorn that task sends only the head, and then tokens go straight to
the client's socket, with no task to wake. The task takes over again whenever the client falls behind.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from starlette.types import Send

from baton_router.refusal import Headers

BACKLOG_BYTES = 64 * 1024  # queued for one client, before the router stops reading from its engine
SLOW_CLIENT_SECONDS = 120.0


class Source(Protocol):
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Sink(Protocol):
    """Takes either one `reply`, or `start`, any number of `write`s and `end`."""

    async def reply(self, status: int, headers: Headers, body: bytes) -> None: ...

    def start(self, headers: Headers) -> None: ...

    def write(self, events: bytes, source: Source | None = None) -> None:
        """Send one or more whole events. Their source is paused for as long as the client is behind."""

    async def end(self) -> None: ...


class ClientSink:
    """A client's connection. `abandon` cancels the task that made it."""

    def __init__(self, send: Send, headers: Callable[[], Headers]) -> None:
        """`headers` gives those that every reply has."""
        self._ended = False
        self._send = send
        self._headers = headers
        self._owner = asyncio.current_task()
        self._head: Headers | None = None
        self._backlog = bytearray()
        self._sender: asyncio.Task[None] | None = None
        self._paused: Source | None = None
        self._direct: Any = None  # uvicorn's side of this reply, while nothing is queued

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        headers = [*headers, *self._headers(), (b"content-length", b"%d" % len(body))]
        if (cycle := uvicorn_cycle(self._send)) and cycle.scope["method"] != "HEAD":
            cycle.transport = _JoinedWrites(cycle)
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send_body(body, more=False)

    def start(self, headers: Headers) -> None:
        self._head = [*headers, *self._headers(), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        self._sender = asyncio.create_task(self._flush())

    def write(self, events: bytes, source: Source | None = None) -> None:
        direct = self._direct
        if direct and events and not (direct.flow.write_paused or direct.disconnected):
            direct.transport.write(b"%x\r\n%b\r\n" % (len(events), events))
            return
        self._direct = None
        self._backlog += events
        if not self._sender:
            self._sender = asyncio.create_task(self._flush())
        if source and source is not self._paused and len(self._backlog) > BACKLOG_BYTES:
            self._pause(source)

    async def end(self) -> None:
        if self._sender:
            await self._sender
        await self._send_body(b"", more=False)

    def abandon(self) -> None:
        """The client has left, or has stopped reading."""
        if self._owner and not self._ended:
            self._owner.cancel()

    def close(self) -> None:
        """Stop sending. If the reply is unfinished, whatever the client has not read is dropped."""
        self._ended, self._owner = True, None
        if self._sender:
            self._sender.cancel()
        if (cycle := uvicorn_cycle(self._send)) and not cycle.response_complete:
            cycle.disconnected = True
            cycle.transport.abort()

    async def _flush(self) -> None:
        if self._head is not None:
            await self._send({"type": "http.response.start", "status": 200, "headers": self._head})
            self._head = None
        while self._backlog:
            body, self._backlog = bytes(self._backlog), bytearray()
            await self._send_body(body, more=True)
        self._sender = None
        self._pause(None)
        cycle = uvicorn_cycle(self._send)
        self._direct = cycle if cycle and cycle.chunked_encoding else None

    async def _send_body(self, body: bytes, *, more: bool) -> None:
        timer = asyncio.get_running_loop().call_later(SLOW_CLIENT_SECONDS, self.abandon)
        try:
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
            self._ended = not more
        finally:
            timer.cancel()

    def _pause(self, source: Source | None) -> None:
        if self._paused:
            self._paused.resume()
        if source:
            source.pause()
        self._paused = source


class _JoinedWrites:
    """Stands in for uvicorn's transport for two writes. It sends a reply's head and body in one system call."""

    def __init__(self, cycle: Any) -> None:
        self._cycle, self._transport, self._head = cycle, cycle.transport, b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._cycle.transport = self._transport
            self._transport.writelines((self._head, data))
        self._head = data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def uvicorn_cycle(send: Send) -> Any:
    """The private object behind uvicorn's `send`, or None if it is not as expected. A test pins this seam."""
    cycle = getattr(send, "__self__", None)
    expected = ("transport", "scope", "chunked_encoding", "disconnected", "response_complete")
    known = hasattr(getattr(cycle, "flow", None), "write_paused") and all(hasattr(cycle, name) for name in expected)
    return cycle if known else None
