"""The HTTP server alone, over raw sockets, on the loop that the router really runs on."""

import asyncio
import contextlib
import functools
import gc
import json
import socket
import weakref

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from baton_router.errors import HttpError
from baton_router.http import server
from baton_router.http.server import HttpServer
from tests.router.harness import until
from tests.router.http.test_client import pieces_of, seeded

GET = b"GET /echo HTTP/1.1\r\nhost: x\r\n\r\n"


@pytest.fixture(autouse=True)
def _quick_rounds(monkeypatch):
    monkeypatch.setattr(server, "ROUND_SECONDS", 0.02)


def on_uvloop(test):
    return functools.wraps(test)(lambda *args, **kwargs: uvloop.run(test(*args, **kwargs)))


def post(body, path=b"/echo", headers=b""):
    return b"POST %b HTTP/1.1\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n%b" % (path, headers, len(body), body)


class Site:
    def __init__(self):
        self.server = HttpServer(self.handle)
        self.seen = []
        self.cancelled = 0
        self.released = asyncio.Event()

    async def handle(self, responder):
        self.seen.append(weakref.ref(responder.request))
        try:
            if responder.request.path == "/locked":
                raise HttpError(401, "invalid_api_key", "No.")
            body = await responder.read()
            if responder.request.path == "/stream":
                responder.start([])
                responder.write(b"one ")
                await self.released.wait()
                responder.write(b"")
                responder.write(b"two")
                responder.end()
            elif responder.request.path == "/large":
                responder.reply(200, [], b" " * 2**23)
            else:
                responder.reply(
                    200,
                    [(b"x-name", responder.request.headers.get(b"x-name", b""))],
                    body or responder.request.path.encode(),
                )
        except HttpError as refusal:
            responder.send_error(refusal)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    def send(self, data):
        self.writer.write(data)

    async def head(self):
        status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().splitlines()[:-1]
        return int(status.split()[1]), dict(line.split(": ", 1) for line in lines)

    async def reply(self):
        status, headers = await self.head()
        return status, headers, await self.reader.readexactly(int(headers["content-length"]))

    async def refusal(self):
        """A refusal that also ends the connection."""
        status, headers, body = await self.reply()
        assert (headers["connection"], await self.reader.read()) == ("close", b"")
        return status, json.loads(body)["error"]["code"]


@contextlib.asynccontextmanager
async def site():
    found, port = Site(), socket.create_server(("127.0.0.1", 0))
    async with asyncio.timeout(30), contextlib.AsyncExitStack() as found.serving:
        await found.serving.enter_async_context(found.server.serving(port, None))
        found.reader, found.writer = await asyncio.open_connection(*port.getsockname())
        try:
            yield found
        finally:
            found.writer.transport.abort()
    assert found.server.body_memory.size_bytes == 0


@seeded
@given(
    st.lists(st.tuples(st.binary(min_size=1, max_size=30), st.booleans()), min_size=1, max_size=4),
    st.lists(st.integers(0), max_size=8),
)
def test_requests_sent_without_waiting_are_answered_in_order_however_they_are_split(requests, cuts):
    chunked = b"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
    wire = b"".join(chunked % (len(body), body) if in_chunks else post(body) for body, in_chunks in requests)

    async def ask():
        async with site() as s:
            for piece in pieces_of(wire, cuts):
                s.send(piece)
                for _ in range(3):
                    await asyncio.sleep(0)
            bodies = [(await s.reply())[2] for _ in requests]
            s.writer.close()
            while s.server.connections:
                await asyncio.sleep(0)
            return bodies

    assert uvloop.run(ask()) == [body for body, _ in requests]


@on_uvloop
async def test_a_stream_is_sent_as_it_is_written_and_the_next_request_waits_for_its_end():
    async with site() as s:
        s.send(post(b"", b"/stream") + GET)
        _, headers = await s.head()
        assert (headers["transfer-encoding"], headers["date"][-4:]) == ("chunked", " GMT")
        assert await s.reader.readexactly(9) == b"4\r\none \r\n"
        s.released.set()
        assert await s.reader.readuntil(b"0\r\n\r\n") == b"3\r\ntwo\r\n0\r\n\r\n"
        assert (await s.reply())[2] == b"/echo"


@on_uvloop
async def test_an_http_1_0_stream_has_no_chunks_and_ends_with_its_connection():
    async with site() as s:
        s.released.set()
        s.send(b"GET /stream HTTP/1.0\r\nconnection: keep-alive\r\n\r\n")
        assert "transfer-encoding" not in (await s.head())[1]
        assert await s.reader.read() == b"one two"


@on_uvloop
async def test_a_client_that_asks_to_close_gets_one_reply():
    async with site() as s:
        s.send(post(b"a", headers=b"Connection: close\r\n") + GET)
        assert ((await s.reply())[2], await s.reader.read()) == (b"a", b"")


@on_uvloop
async def test_a_reply_to_head_has_no_body_and_a_target_may_be_spelt_in_any_way():
    async with site() as s:
        s.send(b"HEAD /echo HTTP/1.1\r\n\r\nGET http://x/ech%6F?a=b HTTP/1.1\r\nX-Name:  spaced \t\r\n\r\n")
        assert (await s.head())[1]["content-length"] == "5"
        _, headers, body = await s.reply()
        assert (headers["x-name"], body) == ("spaced", b"/echo")


@on_uvloop
async def test_a_trailer_is_not_taken_for_a_header():
    async with site() as s:
        s.send(
            b"POST /echo HTTP/1.1\r\nx-name: a\r\ntransfer-encoding: chunked\r\n\r\n1\r\nb\r\n0\r\nx-name: c\r\n\r\n"
        )
        assert (await s.reply())[1]["x-name"] == "a"


@on_uvloop
async def test_a_client_that_asks_before_it_sends_its_body_is_told_whether_to():
    async with site() as s:
        s.send(post(b"body", headers=b"Expect: 100-Continue\r\n")[:-4])
        assert await s.head() == (100, {})
        s.send(b"body")
        assert (await s.reply())[2] == b"body"
        s.send(post(b"body", b"/locked", b"Expect: 100-continue\r\n")[:-4])
        assert await s.refusal() == (401, "invalid_api_key")


@on_uvloop
async def test_a_client_that_sends_all_of_a_refused_body_before_it_reads_still_gets_the_refusal():
    async with site() as s:
        s.send(post(b" " * 2**24, b"/locked"))
        await s.writer.drain()
        assert s.server.body_memory.size_bytes == 0
        assert await s.refusal() == (401, "invalid_api_key")


OFFER = post(b"body", headers=b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n")


@pytest.mark.parametrize("cut", [30, len(OFFER) - 4, len(OFFER)])
@on_uvloop
async def test_offers_of_http_2_are_declined_and_their_bodies_kept(cut):
    async with site() as s:
        s.send(OFFER[:cut])
        await asyncio.sleep(0.02)
        s.send(OFFER[cut:] + OFFER * 1000)
        assert {(await s.reply())[2] for _ in range(1001)} == {b"body"}


@pytest.mark.parametrize(
    ("wire", "refusal"),
    [
        (b"\x16\x03\x01\x02\x00", (400, "invalid_request")),
        (b"GET /\xff HTTP/1.1\r\n\r\n", (400, "invalid_request")),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", (400, "invalid_request")),
        (b"CONNECT / HTTP/1.1\r\n\r\n", (400, "invalid_request")),
        (post(b"a", headers=b"content-length: 2\r\n"), (400, "invalid_request")),
        (post(b"a", headers=b"transfer-encoding: chunked\r\n"), (400, "invalid_request")),
        (b"POST /echo HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", (400, "invalid_request")),
        (post(b"a", headers=b"x-name: %b\r\n" % (b"a" * 2**16)), (431, "headers_too_large")),
        (b"GET /echo HTTP/1.1\r\nx-name: " + b"a" * 2**20, (431, "headers_too_large")),
        (b"POST /echo HTTP/1.1\r\ncontent-length: 999999999999\r\n\r\n", (413, "body_too_large")),
    ],
    ids=range(10),
)
@on_uvloop
async def test_a_bad_request_is_refused_after_the_good_one_before_it(wire, refusal):
    async with site() as s:
        s.send(GET + wire)
        assert (await s.reply())[0] == 200
        assert await s.refusal() == refusal


@on_uvloop
async def test_headers_just_within_the_limit_are_taken_with_a_body_of_any_size():
    async with site() as s:
        s.send(post(b"a" * 2**20, headers=b"x-other: %b\r\n" % (b"a" * 65_000)))
        assert len((await s.reply())[2]) == 2**20


@pytest.mark.parametrize("wire", [b"PO", GET[:-2], post(b"body")[:-1]])
@on_uvloop
async def test_a_request_that_never_ends_is_refused_and_its_connection_closed(wire, monkeypatch):
    monkeypatch.setattr(server, "REQUEST_SECONDS", 0.05)
    async with site() as s:
        s.send(wire)
        assert await s.refusal() == (400, "slow_request")
        await until(lambda: not s.server.connections)


@on_uvloop
async def test_an_idle_connection_is_closed_but_a_reply_may_take_any_time(monkeypatch):
    async with site() as s:
        s.send(post(b"", b"/stream"))
        await s.head()
        for connection in s.server.connections:
            connection.watch(float("inf"))
        monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.05)
        s.released.set()
        assert (await s.reader.read()).endswith(b"two\r\n0\r\n\r\n")


@pytest.mark.parametrize(
    "wire",
    [post(b"body")[:-1], post(b"body", b"/stream"), post(b"", b"/stream", b"connection: close\r\n") + b"more"],
    ids=range(3),
)
@on_uvloop
async def test_a_client_that_leaves_cancels_its_request_and_frees_it_without_the_garbage_collector(wire):
    async with site() as s:
        gc.disable()
        try:
            s.send(wire)
            await until(lambda: s.seen)
            s.writer.close()
            await until(lambda: s.cancelled and not s.seen[0]())
        finally:
            gc.enable()


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux can limit this")
@on_uvloop
async def test_a_client_that_never_reads_gets_no_second_reply_and_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "SLOW_CLIENT_SECONDS", 1)
    async with site() as s:
        s.send(post(b"", b"/large") * 50)
        await until(lambda: s.seen)
        await until(lambda: not s.server.connections)
        assert len(s.seen) == 1


@on_uvloop
async def test_stopping_waits_for_a_reply_and_for_no_idle_connection():
    async with site() as s:
        idle, writer = await asyncio.open_connection(*s.writer.get_extra_info("peername"))
        s.send(post(b"", b"/stream"))
        await s.head()
        stopped = asyncio.create_task(s.serving.aclose())
        assert await idle.read() == b""
        assert not stopped.done()
        s.released.set()
        assert (await s.reader.read()).endswith(b"two\r\n0\r\n\r\n")
        await stopped
        writer.close()


@on_uvloop
async def test_an_http_1_0_client_gets_no_interim_reply():
    async with site() as s:
        s.send(b"POST /echo HTTP/1.0\r\nexpect: 100-continue\r\ncontent-length: 1\r\n\r\n")
        await until(lambda: s.seen)
        s.send(b"a")
        assert (await s.head())[0] == 200
