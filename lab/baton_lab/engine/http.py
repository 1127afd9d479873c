"""A small HTTP/1.1 server that can misbehave.

An ASGI server will not reset its connections or cut a reply at a chosen byte, and those are the faults to be staged.
"""

import asyncio
import logging
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

import httptools
import msgspec

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]  # names are in lower case
    data: bytes
    keep_alive: bool

    @property
    def body(self) -> Any:
        return msgspec.json.decode(self.data) if self.data else None


class Connection(asyncio.Protocol):
    """Hands each request to `handle`, and cancels it if the client leaves."""

    def __init__(
        self,
        handle: Callable[[Request, "Connection"], Awaitable[None]],
        connections: set["Connection"],
        keep_alive_seconds: float | None,
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self.bytes_until_cut: int | None = None
        self._handle = handle
        self._connections = connections
        self._keep_alive_seconds = keep_alive_seconds
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[Request] = deque()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self.on_message_begin()

    def send(self, status: int, content: bytes, content_type: bytes = b"application/json") -> None:
        self._write(_head(status, content_type, b"content-length: %d" % len(content)) + content)

    def start_stream(self) -> None:
        self._write(_head(200, b"text/event-stream; charset=utf-8", b"transfer-encoding: chunked"))

    async def stream(self, events: Iterable[bytes], *, last: bool = False) -> None:
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in events)
        self._write(chunks + b"0\r\n\r\n" if last else chunks)
        await self._writable.wait()

    def reset(self) -> None:
        """End the connection as the kernel does for a process that has been killed."""
        if not self._transport.is_closing():
            linger = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self._transport.abort()

    def close(self) -> None:
        self._transport.close()

    def _write(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionAbortedError
        if self.bytes_until_cut is not None:
            if len(data) >= self.bytes_until_cut:
                self._transport.write(data[: self.bytes_until_cut])
                raise ConnectionAbortedError
            self.bytes_until_cut -= len(data)
        self._transport.write(data)

    async def _serve(self) -> None:
        try:
            while self._requests:
                request = self._requests.popleft()
                await self._handle(request, self)
                self.bytes_until_cut = None
                if not request.keep_alive:
                    self.close()
        except ConnectionAbortedError:
            self.close()
        except Exception:
            logger.exception("A request broke the simulated engine")
            self.close()
        self.task = None
        if self._keep_alive_seconds and not self._transport.is_closing():
            self._idle_timer = asyncio.get_running_loop().call_later(self._keep_alive_seconds, self.close)

    # asyncio calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        for pending in (self.task, self._idle_timer):
            if pending:
                pending.cancel()

    def data_received(self, data: bytes) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.write(_head(400, b"text/plain", b"content-length: 0"))
            self.close()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # httptools calls these.

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}
        self._parts: list[bytes] = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._headers.get("expect", "").lower() == "100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)

    def on_message_complete(self) -> None:
        method, path = self._parser.get_method().decode(), self._url.partition(b"?")[0].decode("latin-1")
        data, self._parts = b"".join(self._parts), []
        self._requests.append(Request(method, path, self._headers, data, self._parser.should_keep_alive()))
        self.task = self.task or asyncio.create_task(self._serve())


async def stop_listening(listener: asyncio.Server) -> None:
    """Closing at once would leak a connection that asyncio has accepted but not yet handed to its protocol."""
    for listening in listener.sockets:
        asyncio.get_running_loop().remove_reader(listening.fileno())
    for _ in range(3):
        await asyncio.sleep(0)
    listener.close()


def _head(status: int, content_type: bytes, framing: bytes) -> bytes:
    phrase = HTTPStatus(status).phrase.encode()
    return b"HTTP/1.1 %d %b\r\ncontent-type: %b\r\n%b\r\n\r\n" % (status, phrase, content_type, framing)
