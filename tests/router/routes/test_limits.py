import asyncio
import contextlib
import json
import socket

import pytest

from baton_core.vllm.request import CHAT, COMPLETIONS
from baton_lab.engine.language import expected_reply
from baton_router.http import parser, server
from tests.router.harness import body_for, paced, pool_of, split_pool_of, until


@pytest.fixture(autouse=True)
def _quick_rounds(monkeypatch):
    monkeypatch.setattr(server, "ROUND_SECONDS", 0.02)


@contextlib.asynccontextmanager
async def raw_request(pool, body, length=None):
    """A client with a small window, which reads only when the test does."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", pool.config.settings.port))
    reader, writer = await asyncio.open_connection(sock=connection, limit=4096)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (length or len(body), body)
    )
    with contextlib.closing(writer):
        yield reader


async def test_a_bad_body_gets_a_400_that_names_the_cause_and_reaches_no_engine():
    cases = {
        b"{": "truncated",
        b"{'prompt': 1}": "malformed",
        b"[1]": "Expected `object`",
        b'{"prompt":"a","max_tokens":"many"}': "max_tokens",
        b'{"prompt":"a","stream":[]}': "stream",
        b'{"prompt":"a","model":"\xff"}': "not valid",
        b'{"prompt":' + b"[" * 100_000 + b"]" * 100_000 + b"}": "nested too deeply",
    }
    async with split_pool_of() as pool:
        for body, cause in cases.items():
            response = await pool.http.post(COMPLETIONS, content=body)
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]
        response = await pool.http.post(CHAT, json=body_for(CHAT), headers={"x-baton-priority": "high"})
        assert "x-baton-priority" in response.json()["error"]["message"]
        assert (await pool.http.get(CHAT)).status_code == 405
        assert not any(engine.received for engine in pool.engines.values())


async def test_a_prompt_of_a_million_tokens_fits():
    engine = paced(0.0001, kv_tokens=1_100_000, max_batched_tokens=500_000) | {
        "max_length": 1_100_000,
        "block_tokens": 4096,
    }
    async with pool_of(engine=engine) as pool:
        response = await pool.http.post(COMPLETIONS, json=body_for(COMPLETIONS, "the " * 1_000_000, max_tokens=2))
        assert response.json()["usage"]["prompt_tokens"] == 1_000_000


async def test_a_body_past_the_limit_is_refused_before_it_has_arrived(monkeypatch):
    async def endless():
        for _ in range(100):
            yield b" " * 1000

    async with pool_of() as pool:
        async with raw_request(pool, b"{", length=parser.MAX_BODY_BYTES + 1) as reader:
            assert b" 413 " in await reader.readline()
        monkeypatch.setattr(parser, "MAX_BODY_BYTES", 10_000)
        assert (await pool.http.post(CHAT, content=endless())).json()["error"]["code"] == "body_too_large"
        monkeypatch.setattr(parser, "MAX_HELD_BYTES", 1000)
        assert (await pool.http.post(CHAT, json=body_for(CHAT, "x" * 2000))).status_code == 429
        assert (await pool.http.post(CHAT, json=body_for(CHAT))).status_code == 200


async def test_a_body_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(server, "REQUEST_SECONDS", 0.1)
    async with pool_of() as pool, raw_request(pool, b"{", length=100) as reader:
        assert b" 400 " in await reader.readline()


async def test_the_queue_is_bounded_in_length_and_in_time():
    async with pool_of(0, 1, wake_timeout="2s", max_queue=2) as pool:
        await pool.drain("decode-0")
        answers = await asyncio.gather(*(pool.http.post(CHAT, json=body_for(CHAT)) for _ in range(3)))
        assert sorted((answer.status_code, answer.json()["error"]["code"]) for answer in answers) == [
            (429, "queue_full"),
            (503, "no_engine"),
            (503, "no_engine"),
        ]
        assert all("retry-after" in answer.headers for answer in answers)


async def test_a_full_queue_turns_away_new_requests_but_not_a_stream_that_has_lost_its_engine():
    async def fill_the_queue_and_restart(name):
        await pool.drain(name)
        waiting.append(asyncio.create_task(pool.http.post(CHAT, json=body_for(CHAT, max_tokens=1))))
        await until(lambda: pool.metric("queued_requests"))
        await pool.kill(name)
        await until(lambda: pool.metric("failovers_total"))
        await pool[name].start()

    waiting, body = [], body_for(CHAT, max_tokens=400)
    async with pool_of(0, 1, engine=paced(), wake_timeout="1m", max_queue=1) as pool:
        reply = await pool.stream(CHAT, body, after=5, then=fill_the_queue_and_restart)
        assert (await waiting[0]).status_code == 200
        assert (reply.error, reply.text) == (None, expected_reply(CHAT, body).text)


async def test_a_request_that_finds_no_room_in_time_gets_a_503():
    async with split_pool_of(engine=paced(0.02, kv_tokens=4000), queue_timeout="300ms") as pool:
        first = asyncio.create_task(pool.stream(CHAT, body_for(CHAT, "one " * 3000, max_tokens=900)))
        await until(lambda: pool.metric("handoffs_total"))
        response = await pool.http.post(CHAT, json=body_for(CHAT, "two " * 3000, max_tokens=900))
        assert (response.status_code, response.json()["error"]["code"]) == (503, "queue_timeout")
        first.cancel()


BIG = body_for(COMPLETIONS, max_tokens=30_000, stream=True, model="sim" + "x" * 600)
BIG_ENGINE = {"aliases": (BIG["model"],), "model": BIG["model"]}


def paused(pool):
    calls = [attempt.call for attempt in pool.router.handler.attempts.values()]
    return any(call and call.exchange and call.exchange.pauses for call in calls)


async def test_a_slow_client_holds_back_its_engine_and_then_gets_every_token():
    async with pool_of(engine=BIG_ENGINE) as pool, pool.http.stream("POST", COMPLETIONS, json=BIG) as response:
        await until(lambda: paused(pool))
        (context,) = pool.router.handler.attempts
        relayed = context.relay.tokens
        await asyncio.sleep(0.2)
        assert context.relay.tokens == relayed < BIG["max_tokens"]
        events = (await response.aread()).split(b"\n\n")[:-2]
        text = "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)
        assert text == expected_reply(COMPLETIONS, BIG).text


async def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "SLOW_CLIENT_SECONDS", 0.2)
    async with pool_of(engine=BIG_ENGINE) as pool, raw_request(pool, json.dumps(BIG).encode()):
        await until(lambda: pool.metric("requests_total", outcome="cancelled"))
        await pool.settle()
