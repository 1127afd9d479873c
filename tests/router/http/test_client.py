import asyncio
import contextlib
import itertools
import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.http import client, sse
from baton_router.http.client import ConnectionPool, LocalError, NoAnswerError, TransportError
from baton_router.http.sse import Framer, data_of
from tests.router.harness import free_ports

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
texts = st.text(st.characters(exclude_characters="\r\n", exclude_categories=["Cs"]), max_size=20)


def pieces_of(data, cuts):
    points = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(points)]


@seeded
@given(
    st.lists(st.lists(texts, min_size=1, max_size=3)),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.integers(0)),
    st.integers(0),
)
def test_any_split_of_a_stream_gives_its_whole_events_and_no_part_of_a_cut_one(lines, newline, cuts, end):
    events = ["".join(f"data: {line}{newline}" for line in event).encode() + newline.encode() for event in lines]
    stream = b"".join(events)
    stream = stream[: len(stream) - end % (len(stream) + 1)]
    framer = Framer()
    framed = [event for piece in pieces_of(stream, cuts) for event in framer.feed(piece)]
    assert framed == events[: len(framed)]
    assert len(framed) == len(events) or len(b"".join(events[: len(framed) + 1])) > len(stream)


def test_an_events_data_leaves_out_its_name_and_comments():
    assert data_of(b": hello\r\nevent: delta\r\ndata:{\r\ndata: }\r\n\r\n") == b"{\n}"


@contextlib.asynccontextmanager
async def serving(answer):
    tasks = []

    async def connected(reader, writer):
        tasks.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            await answer(reader, writer)

    async with await asyncio.start_server(connected, "127.0.0.1", 0) as server:
        origin = ConnectionPool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield origin, tasks
        origin.close()
        await asyncio.gather(*tasks)


@seeded
@given(
    st.lists(st.binary(min_size=1, max_size=40), max_size=5),
    st.booleans(),
    st.lists(st.integers(0), max_size=8),
    st.none() | st.integers(0),
)
def test_any_split_of_a_reply_gives_its_body_and_any_cut_gives_an_error(chunks, chunked, cuts, end):
    body = b"".join(chunks)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
    if chunked:
        wire = (
            head
            + b"Transfer-Encoding: chunked\r\n\r\n"
            + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in [*chunks, b""])
        )
    else:
        wire = head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in pieces_of(wire if end is None else wire[: end % len(wire)], cuts):
            writer.write(piece)
            for _ in range(3):
                await asyncio.sleep(0)

    async def ask():
        async with serving(answer) as (origin, _):
            received = []
            exchange = await origin.send("/", None, on_stream=received.append)
            with contextlib.nullcontext() if end is None else pytest.raises(TransportError):
                await exchange.wait()
            return b"".join(received)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        received = loop.run_until_complete(ask())
    assert received == body if end is None else body.startswith(received)


async def test_a_connection_is_reused_and_a_fetch_survives_its_being_closed():
    async def answer_twice(reader, writer):
        for _ in range(2):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
        await reader.readuntil(b"\r\n\r\n")

    async with serving(answer_twice) as (origin, connections):
        assert [(await origin.fetch("/", None, seconds=30)).body for _ in range(4)] == [b"ok"] * 4
        assert len(connections) == 2


@pytest.mark.parametrize(("wire", "error"), [(b"SSH-2.0-OpenSSH\r\n", TransportError), (b"", NoAnswerError)])
async def test_a_server_that_does_not_speak_http_gives_an_error(wire, error):
    async def answer(reader, writer):
        writer.write(wire)
        await reader.read()

    async with serving(answer) as (origin, _):
        with pytest.raises(error):
            await origin.fetch("/", None, seconds=0.2)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_having_no_descriptor_is_a_local_error(host):
    await asyncio.get_running_loop().getaddrinfo("localhost", 80)  # loads the resolver while files can be opened
    with free_ports(1) as (port,):
        origin = ConnectionPool(f"http://{host}:{port}")
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(LocalError, match="Too many open files"):
                await origin.send("/", None)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with pytest.raises(TransportError) as refused:
            await origin.send("/", None)
    assert not isinstance(refused.value, LocalError)


OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@pytest.mark.parametrize("status", [100, 102, 103, 199])
@pytest.mark.parametrize("cuts", [[], range(0, 200, 7)])
async def test_interim_replies_are_skipped_with_their_headers(status, cuts):
    async def answer(reader, writer):
        while await reader.readuntil(b"\r\n\r\n"):
            for piece in pieces_of(b"HTTP/1.1 %d Wait\r\nlink: </a>\r\n\r\n" % status * 2 + OK, cuts):
                writer.write(piece)
                await asyncio.sleep(0.001)

    async with serving(answer) as (origin, connections):
        for _ in range(2):
            reply = await origin.fetch("/", None, seconds=30)
            assert (reply.status, reply.headers, reply.body) == (200, {b"content-length": b"2"}, b"ok")
        assert len(connections) == 1


@pytest.mark.parametrize(
    "wire",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 101 Switching Protocols\r\n\r\n" + OK,
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
        b"HTTP/1.1 000 What\r\ncontent-length: 0\r\n\r\n",
    ],
)
async def test_a_reply_with_no_final_status_is_an_error(wire):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(wire)

    async with serving(answer) as (origin, _):
        with pytest.raises(TransportError):
            await origin.fetch("/", None, seconds=30)


@pytest.mark.parametrize(
    ("opening", "repeated", "message"),
    [
        (b"HTTP/1.1 200 ", b"OK", "of headers"),
        (b"HTTP/1.1 200 OK\r\nname: ", b"value", "of headers"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n", "of headers"),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n0\r\ntrailer: ", b"value", "of headers"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b"body", "a reply of over"),
        (b"HTTP/1.1 500 Oops\r\ntransfer-encoding: chunked\r\n\r\n", b"2\r\nab\r\n", "a reply of over"),
        (b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n", b"data: line\n", "an event of over"),
    ],
)
async def test_a_reply_that_never_ends_is_cut_off(opening, repeated, message, monkeypatch):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(opening)
        while True:
            writer.write(repeated * 4096)
            await writer.drain()

    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 2**20)
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 2**20)
    async with serving(answer) as (origin, _):
        exchange = await origin.send("/", None, on_stream=Framer().feed)
        with pytest.raises(TransportError, match=message):
            await exchange.wait()
