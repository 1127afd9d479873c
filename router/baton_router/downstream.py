"""The HTTP/1.1 server that clients talk to. llhttp, through httptools, does the parsing.

An ASGI server wakes a task for every token, and needs a second task and several timers for each request to notice a
client that has left or stalled. Here one task serves a connection's requests in order and is cancelled when the client
leaves, tokens are written with no task at all, and one round keeps the deadlines of all connections.
"""

import asyncio
import contextlib
import logging
import math
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from email.utils import formatdate
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import httptools

from baton_router.outlet import Outlet
from baton_router.refusal import Headers, Refusal
from baton_router.sink import BACKLOG_BYTES, Source

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 1024
MAX_BODY_BYTES = 128 * 2**20
MAX_HELD_BYTES = 2 * 2**30  # the bodies of all requests together
REQUEST_SECONDS = 120.0  # for a request to arrive, from its first byte
SLOW_CLIENT_SECONDS = 120.0
KEEP_ALIVE_SECONDS = 620.0  # above the idle time of common load balancers, so that they close first
ROUND_SECONDS = 1.0

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_UNBUFFERED = b"cache-control: no-cache\r\nx-accel-buffering: no\r\n"


def body_problem(size: int) -> Refusal | None:
    if size > MAX_BODY_BYTES:
        return Refusal(413, "body_too_large", f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.")
    return None


class Client:
    """One request, and the `Sink` for its reply."""

    def __init__(self, connection: "_Connection") -> None:
        self.method = ""  # until the whole head has come
        self.target = b""
        self.path = ""
        self.headers: dict[bytes, bytes] = {}
        self.head_bytes = 0
        self.received = False
        self.problem: Refusal | None = None
        self.reply_headers: Headers = []  # added to whatever reply it gets
        self.chunked = False  # HTTP/1.0 has no chunks, so there a stream ends with its connection
        self.keep_alive = False
        self.answered = False
        self._connection, self._outlet = connection, connection.outlet
        self._pieces: list[bytes] = []
        self._held_bytes = 0

    async def read(self) -> bytes:
        """The body. Raises Refusal if it is too large, too slow or malformed."""
        if not self.received:
            self.problem = self.problem or body_problem(int(self.headers.get(b"content-length", 0)))
            if not self.problem and self.headers.get(b"expect", b"").lower() == b"100-continue":
                self._outlet.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._connection.until(lambda: self.received or self.problem)
        if self.problem:
            raise self.problem
        body, self._pieces = b"".join(self._pieces), []
        return body

    def hold(self, piece: bytes) -> None:
        if self.answered or self.problem:
            return
        listener = self._connection.listener
        self._pieces.append(piece)
        self._held_bytes += len(piece)
        listener.held_bytes += len(piece)
        self.problem = body_problem(self._held_bytes)
        if listener.held_bytes > MAX_HELD_BYTES and not self.problem:
            self.problem = Refusal(429, "router_full", "The router holds too many large requests.", retry_seconds=1)

    def drop_body(self) -> None:
        self._connection.listener.held_bytes -= self._held_bytes
        self._held_bytes, self._pieces = 0, []

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        head = self._head(status, headers, b"content-length: %d\r\n" % len(body))
        self._outlet.write(head if self.method == "HEAD" else head + body)
        self.answered = True

    def refuse(self, refusal: Refusal) -> None:
        self.reply(refusal.status, refusal.headers, refusal.body)

    def start(self, headers: Headers) -> None:
        framing = b"transfer-encoding: chunked\r\n" if self.chunked else b""
        self._outlet.write(self._head(200, headers, _UNBUFFERED + framing))

    def write(self, events: bytes, source: Source | None = None) -> None:
        if events:
            self._outlet.write(b"%x\r\n%b\r\n" % (len(events), events) if self.chunked else events)
        if self._connection.behind_since and source:
            self._connection.hold_back(source)

    def end(self) -> None:
        if self.chunked:
            self._outlet.write(b"0\r\n\r\n")
        self.answered = True

    def _head(self, status: int, headers: Headers, framing: bytes) -> bytes:
        listener = self._connection.listener
        # A client that is told to close its connection cannot be caught reusing it as the router goes.
        self.keep_alive &= self.received and not listener.stopping
        closing = b"" if self.keep_alive else b"connection: close\r\n"
        lines = _lines(headers + self.reply_headers) + framing + closing
        return b"HTTP/1.1 %d %b\r\ndate: %b\r\n%b\r\n" % (status, _PHRASES.get(status, b""), listener.date, lines)


class _Connection(asyncio.Protocol):
    outlet: Outlet
    _transport: asyncio.Transport
    _task: asyncio.Task[None]

    def __init__(self, listener: "Listener") -> None:
        self.listener = listener
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._clients: deque[Client] = deque()  # the first is being served, and the last is being read
        self._fed_bytes = 0  # since the last piece of a body; the parser keeps an unfinished header to itself
        self._deadline: float | None = math.inf  # None once it has passed
        self._woken: asyncio.Future[None] | None = None
        self.behind_since: float | None = None
        self._paused: Source | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BACKLOG_BYTES)
        self.outlet = Outlet(self._transport)
        self._task = self._loop.create_task(self._serve())
        self.listener.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.listener.connections.discard(self)
        self._task.cancel()
        # Each of these refers back to this object, and would keep a large request until the next garbage collection.
        del self._task
        self._parser = None
        while self._clients:
            self._clients.pop().drop_body()

    # Serving

    async def _serve(self) -> None:
        try:
            while await self._serve_next():
                pass
        except Exception:
            log.exception("could not serve a connection")
        self.outlet.flush()
        self._transport.close()

    async def _serve_next(self) -> bool:
        """False if the connection is to be closed."""
        self._deadline = time.monotonic() + KEEP_ALIVE_SECONDS
        if not await self.until(lambda: self._clients and not self.behind_since):
            return False
        client = self._clients[0]
        self._deadline = time.monotonic() + REQUEST_SECONDS
        if client.method or (await self.until(lambda: client.method or client.problem) and client.method):
            await self.listener.handle(client)
        elif client.problem:
            client.refuse(client.problem)
        client.drop_body()
        self._resume_source()
        if not client.received:
            # Closing on unread input resets the connection, and the client might never see its reply.
            self.outlet.flush()
            if self._transport.can_write_eof():
                self._transport.write_eof()
            await self.until(lambda: client.received)
            return False
        self._clients.popleft()
        if len(self._clients) == 1:
            self._transport.resume_reading()
        elif self._clients:
            await asyncio.sleep(0)  # one read can hold thousands of requests, and other clients must have their turn
        return client.keep_alive

    async def until(self, condition: Callable[[], object]) -> bool:
        """False if the deadline comes first."""
        while not condition():
            if self._deadline is None:
                return False
            self._woken = self._loop.create_future()
            await self._woken
        return True

    def watch(self, now: float) -> None:
        """Called once a round."""
        if self._paused and self.behind_since and now > self.behind_since + SLOW_CLIENT_SECONDS:
            self._transport.abort()
        elif self._deadline is not None and now > self._deadline:
            if self._clients and not self._clients[0].received:
                self._stop_reading(
                    Refusal(400, "slow_request", f"The request took over {REQUEST_SECONDS:g} s to come.")
                )
            self._expire()

    def close_if_idle(self) -> None:
        if not self._clients or self._clients[0].answered or not self._clients[0].method:
            self._expire()

    def _expire(self) -> None:
        self._deadline = None
        self._wake()

    def _wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    # Writing

    def hold_back(self, source: Source) -> None:
        """Pause a source until the client has caught up."""
        if source is not self._paused:
            self._resume_source()
            self._paused = source
            source.pause()

    def pause_writing(self) -> None:
        self.behind_since = time.monotonic()

    def resume_writing(self) -> None:
        self.behind_since = None
        self._resume_source()
        self._wake()

    def _resume_source(self) -> None:
        if self._paused:
            self._paused.resume()
            self._paused = None

    # Reading

    def data_received(self, data: bytes) -> None:
        if not self._parser:
            return
        self._fed_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__ or error
            problem = Refusal(400, "invalid_request", f"The request is not valid HTTP ({cause}).")
            self._stop_reading(cause if isinstance(cause, Refusal) else problem)
        if self._fed_bytes > MAX_HEAD_BYTES:
            self._stop_reading(_head_too_large())
        if len(self._clients) > 1:
            self._transport.pause_reading()
        self._wake()

    def on_message_begin(self) -> None:
        self._clients.append(Client(self))

    def on_url(self, piece: bytes) -> None:
        self._clients[-1].target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        client = self._clients[-1]
        client.head_bytes += len(name) + len(value)
        if not client.method:  # or it is a trailer
            client.headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        client, parser = self._clients[-1], self._parser
        assert parser
        if client.head_bytes + len(client.target) > MAX_HEAD_BYTES:
            raise _head_too_large()
        client.path = unquote((httptools.parse_url(client.target).path or b"/").decode())
        client.method = parser.get_method().decode()
        client.chunked = parser.get_http_version() == "1.1"
        client.keep_alive = client.chunked and parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self._fed_bytes = 0
        self._clients[-1].hold(piece)

    def on_message_complete(self) -> None:
        self._fed_bytes = 0
        self._clients[-1].received = True

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request. llhttp then skips the body, so the request is read again."""
        client = self._clients[-1]
        if client.headers.pop(b"upgrade", None) is None:  # CONNECT
            client.keep_alive, self._parser = False, None
            return
        self._clients.pop()
        self._parser = httptools.HttpRequestParser(self)
        line = b"%b %b HTTP/1.%d\r\n" % (client.method.encode(), client.target, client.chunked)
        self.data_received(line + _lines(client.headers.items()) + b"\r\n" + rest)

    def _stop_reading(self, problem: Refusal) -> None:
        """The request being read gets this answer, after any that came before it."""
        if not self._clients or self._clients[-1].received:
            self.on_message_begin()
        self._clients[-1].problem = self._clients[-1].problem or problem
        self._parser, self._fed_bytes = None, 0


class Listener:
    """`handle` is given each request once its head has come, and must answer it."""

    def __init__(self, handle: Callable[[Client], Awaitable[None]]) -> None:
        self.handle = handle
        self.stopping = False  # each reply then closes its connection
        self.date = b""
        self.held_bytes = 0
        self.connections: set[_Connection] = set()

    @contextlib.asynccontextmanager
    async def serving(self, port: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
        """Leaving the block closes the port, and waits for the replies that are under way."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # for the end of a reply, which no request is left to time
            port.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SLOW_CLIENT_SECONDS * 1000))
        rounds = asyncio.create_task(self._watch())
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: _Connection(self), sock=port, ssl=tls, backlog=4096)
        try:
            yield
        finally:
            self.stopping = True
            server.close()
            while self.connections:
                for connection in self.connections:
                    connection.close_if_idle()
                await asyncio.sleep(0.01)
            rounds.cancel()

    async def _watch(self) -> None:
        while True:
            self.date, now = formatdate(usegmt=True).encode(), time.monotonic()
            for connection in self.connections:
                connection.watch(now)
            await asyncio.sleep(ROUND_SECONDS)


def _lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


def _head_too_large() -> Refusal:
    return Refusal(431, "headers_too_large", f"The request's headers are larger than {MAX_HEAD_BYTES // 1024} KiB.")
