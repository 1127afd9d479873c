"""A stream is never silent for long, and no client minds what fills the silence."""

import asyncio
import json

import anthropic
import openai
import pytest

import baton
from baton_core.vllm.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from baton_lab.engine.language import expected_reply
from baton_lab.load import Target, run_load
from baton_lab.workloads import Workload
from baton_router.http.sse import KEEP_ALIVE
from baton_router.proxy import keep_alive
from baton_router.proxy.keep_alive import KeepAlive
from tests.router.harness import body_for, paced, pool_of, until
from tests.router.routes.full_pool import SMALL_ENGINE, kept_full

PING = b'event: ping\ndata: {"type":"ping"}\n\n'


@pytest.fixture
def sent(monkeypatch):
    """Any silence is too long. This lists the keep-alives."""
    sent = []
    send = KeepAlive.send
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(KeepAlive, "send", lambda self, headers: sent.append(send(self, headers)))
    return sent


async def with_slow_first_token(pool, sent, request):
    """The engine begins only after two keep-alives."""
    sent.clear()
    pool["decode-0"].stall()
    task = asyncio.ensure_future(request)
    await until(lambda: len(sent) >= 2 or task.done())
    pool["decode-0"].resume()
    return await task


async def rounds_pass():
    await asyncio.sleep(0.3)


@pytest.mark.parametrize(
    ("path", "event"), [(CHAT, KEEP_ALIVE), (RESPONSES, KEEP_ALIVE), (MESSAGES, PING), ("/generate", b" ")]
)
async def test_a_placed_stream_gets_keep_alives_in_its_protocols_form(sent, path, event):
    body = body_for(COMPLETIONS if path == "/generate" else path, stream=True)
    async with pool_of(0, 1) as pool:
        response = await with_slow_first_token(pool, sent, pool.http.post(path, json=body))
    assert response.content.startswith(2 * event)
    assert response.headers["x-baton-decode"] == "decode-0"
    assert ("ndjson" if path == "/generate" else "event-stream") in response.headers["content-type"]
    if path == "/generate":
        assert all("text" in json.loads(line) for line in response.text.splitlines())


async def test_clients_pass_over_keep_alives(sent):
    async def chat(client):
        async with client.chat.completions.stream(**body_for(CHAT, max_tokens=40)) as stream:
            return "".join([event.delta async for event in stream if event.type == "content.delta"])

    async def responses(client):
        async with client.responses.stream(**body_for(RESPONSES)) as stream:
            return (await stream.get_final_response()).output_text

    async def messages(client):
        async with client.messages.stream(**body_for(MESSAGES)) as stream:
            return await stream.get_final_text()

    expected = expected_reply(CHAT, body_for(CHAT, max_tokens=40)).text
    async with pool_of(0, 1) as pool:
        async with openai.AsyncOpenAI(base_url=f"{pool.url}/v1", api_key="any", max_retries=0) as client:
            assert await with_slow_first_token(pool, sent, chat(client)) == expected
            assert await with_slow_first_token(pool, sent, responses(client)) == expected
        async with anthropic.AsyncAnthropic(base_url=pool.url, api_key="any", max_retries=0) as client:
            assert await with_slow_first_token(pool, sent, messages(client)) == expected


async def test_batons_own_clients_pass_over_keep_alives(sent):
    async def generate(client):
        queue = client.queue(stream=True)
        await queue.submit("a", "Hello", max_tokens=8)
        return [output async for output in queue][-1]

    async with pool_of(0, 1) as pool:
        requests = Workload(input_tokens=64, output_tokens=8, requests=1).build()
        run = await with_slow_first_token(pool, sent, run_load(Target(pool.url, "sim"), requests))
        assert [(record.ok, record.output_tokens) for record in run.records] == [(True, 8)]
        async with baton.AsyncPool(pool.url) as client:
            output = await with_slow_first_token(pool, sent, generate(client))
        assert (output.error, output.usage.completion_tokens) == (None, 8)


async def test_a_stream_gets_keep_alives_in_a_failovers_pause(sent):
    body = body_for(CHAT, max_tokens=400)

    async def kill_and_hold_up_the_other(name):
        (other,) = (engine for key, engine in pool.engines.items() if key != name)
        other.stall()
        await pool.kill(name)
        await until(lambda: other.in_flight)
        sent.clear()
        await until(lambda: len(sent) >= 2)
        other.resume()

    async with pool_of(0, 2, engine=paced(0.002)) as pool:
        reply = await pool.stream(CHAT, body, after=3, then=kill_and_hold_up_the_other)
    assert (reply.text, reply.done) == (expected_reply(CHAT, body).text, True)


@pytest.mark.parametrize("path", [CHAT, "/generate_benchmark"])
async def test_a_reply_that_is_not_streamed_gets_none(sent, path):
    async with pool_of(0, 1) as pool:
        pool["decode-0"].stall()
        task = asyncio.create_task(pool.http.post(path, json=body_for(CHAT, prompt="Hello", max_tokens=5)))
        await until(lambda: pool["decode-0"].in_flight)
        await rounds_pass()
        pool["decode-0"].resume()
        assert (await task).json()
    assert not sent


async def test_a_queued_stream_keeps_its_status_by_default(sent):
    async with pool_of(0, 1, engine=SMALL_ENGINE, queue_timeout="300ms") as pool, kept_full(pool):
        reply = await pool.stream(CHAT, body_for(CHAT, "A story. " * 200))
    assert (reply.status, reply.error["code"]) == (503, "queue_timeout")


async def test_a_queued_stream_can_have_keep_alives_and_then_gets_errors_as_events(sent):
    body = body_for(MESSAGES, "A story. " * 200)
    settings = {"queue_timeout": "300ms", "keep_alive_while_queued": True}
    async with pool_of(0, 1, engine=SMALL_ENGINE, **settings) as pool, kept_full(pool):
        reply = await pool.stream(MESSAGES, body)
    assert (reply.status, reply.events[0], reply.error["type"]) == (200, {"type": "ping"}, "overloaded_error")


async def test_an_engines_refusal_after_a_keep_alive_is_an_event_in_its_own_words(sent):
    async with pool_of(0, 1) as pool:
        pool["decode-0"].stall(everything=True)
        task = asyncio.create_task(pool.stream(CHAT, body_for(CHAT, model="other")))
        await until(lambda: sent)
        pool["decode-0"].resume()
        reply = await task
    assert (reply.status, reply.error["type"], reply.done) == (200, "not_found_error", True)
    assert "`other` does not exist" in reply.error["message"]


def test_silence_is_timed_from_the_last_write():
    class Client:
        writes = 0
        write = None

    client = Client()
    sink = KeepAlive(client, client, None, KEEP_ALIVE, now=100)
    assert [sink.is_due(now) for now in (113, 114.5)] == [False, True]
    client.writes += 1
    assert [sink.is_due(now) for now in (115, 128, 129.5)] == [False, False, True]
