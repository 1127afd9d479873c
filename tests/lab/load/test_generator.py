import asyncio
import json
import time

import httpx
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton_core.errors import BatonError, InputError
from baton_lab.engine.server import SimulatedServer
from baton_lab.load import Target, agent, run_load, served_model
from baton_lab.workloads import Workload, timed_loop


def requests(**fields):
    return Workload(**{"input_tokens": 64, "output_tokens": 8, "requests": 4} | fields).build()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def serving(handler):
    application = web.Application()
    application.router.add_post("/v1/completions", handler)
    return TestServer(application)


@pytest.fixture
async def server():
    async with SimulatedServer(None) as server:
        yield server


@pytest.mark.parametrize("stream", [True, False])
async def test_the_server_sees_the_workloads_lengths_and_prefixes_with_a_cold_cache_each_run(server, stream):
    for _ in range(2):
        run = await run_load(Target(server.url, "sim", stream=stream), requests(concurrency=1, prefix_tokens=32))
        assert [(each.input_tokens, each.output_tokens) for each in run.records] == [(64, 8)] * 4
        assert [each.cached_tokens for each in run.records] == [0, 32, 32, 32]
        assert all(each.ok and (each.ttft_seconds is not None) == stream for each in run.records)


async def test_a_stalled_server_does_not_hold_back_arrivals(server):
    server.stall()
    load = asyncio.create_task(run_load(Target(server.url, "sim"), requests(rate=2000, requests=150)))
    await until(lambda: server.in_flight == 150)
    server.resume()
    assert all(record.ok for record in (await load).records)


async def test_no_request_is_sent_before_its_time(server):
    run = await run_load(Target(server.url, "sim"), requests(rate=20, cv=0))
    assert all(record.arrived_at > index / 20 - 0.002 for index, record in enumerate(run.records))


async def test_a_closed_loop_never_has_more_open_than_its_users(server):
    records = (await run_load(Target(server.url, "sim"), requests(concurrency=3, requests=30))).records
    assert max(sum(each.arrived_at <= at.arrived_at < each.finished_at for each in records) for at in records) == 3


async def test_a_timed_loop_goes_round_with_fresh_prefixes_until_its_time(server):
    load = asyncio.create_task(run_load(Target(server.url, "sim"), timed_loop(requests(prefix_tokens=32), 1, 3600)))
    await until(lambda: len(server.received) > 8)
    load.cancel()
    await asyncio.wait([load])
    prompts = [json.loads(request.data)["prompt"] for request in server.received]
    assert (len({prompt[:128] for prompt in prompts}), len(set(prompts))) == (1, len(prompts))

    run = await run_load(Target(server.url, "sim"), timed_loop(requests(), 2, 1e-9))
    assert len(run.records) == 2


async def test_conversations_are_shared_among_endpoints_and_stay_on_theirs(server):
    async with SimulatedServer(None) as other:
        targets = [Target(each.url, "sim", "chat") for each in (server, other)]
        await run_load(targets, requests(concurrency=1, turns=3, requests=6))
        for each in (server, other):
            first, _, last = (json.loads(request.data)["messages"][0]["content"] for request in each.received)
            assert last.startswith(first)


async def test_a_cut_stream_a_timeout_and_a_refused_connection_are_errors(server):
    async def error(**options):
        [record] = (await run_load(Target(server.url, "sim", **options), requests(requests=1))).records
        return record.error

    server.faults.cut_after_bytes = 600
    assert await error()
    server.stall()
    assert await error(timeout_seconds=0.05) == "not finished after 50.0 ms"
    await server.kill()
    assert "Cannot connect" in await error()


async def test_the_key_is_sent_but_never_repeated():
    async def refuse(request):
        return web.json_response(
            {"error": {"message": f"\x1b[2J{request.headers['authorization']}\nis bad"}}, status=401
        )

    async with serving(refuse) as server:
        target = Target(str(server.make_url("/")), "m", api_key="s3cret")
        run = await run_load(target, requests(requests=1))
    assert run.records[0].error == "HTTP 401: ?[2JBearer [API key] is bad"
    assert "s3cret" not in repr(target)


async def test_short_answers_are_warned_of():
    async def answer(request):
        return web.json_response({"choices": [{"text": "a"}], "usage": {"prompt_tokens": 64, "completion_tokens": 2}})

    async with serving(answer) as server:
        run = await run_load(Target(str(server.make_url("/v1")), "m"), requests(concurrency=1))
    assert run.warnings[-1].startswith("Answers were 25% of the workload's length")


async def test_a_client_that_falls_behind_says_so(server):
    run = await run_load(Target(server.url, "sim"), requests(concurrency=1), on_record=lambda _: time.sleep(0.1))
    assert run.warnings[0].startswith("The client is a bottleneck")


async def test_the_model_is_found_by_asking():
    async with SimulatedServer(None, model="tiny", api_key="key") as server:
        assert await served_model(Target(server.url, api_key="key")) == "tiny"
        with pytest.raises(BatonError, match="BATON_API_KEY"):
            await served_model(Target(server.url))


def test_extra_fields_are_added_and_removed():
    body = json.loads(Target("http://a", extra={"temperature": 0, "ignore_eos": None}).body(requests()[0], ""))
    assert body["temperature"] == 0
    assert "ignore_eos" not in body


@pytest.mark.parametrize("url", ["http://v1/p", "http://v1/p/", "http://v1/p/v1/", "http://v1/p/v1/chat/completions"])
def test_a_url_may_be_given_in_any_usual_form(url):
    assert Target(url).request_url == "http://v1/p/v1/completions"


@pytest.mark.parametrize(
    "url", ["localhost:8000", "http://", "http://a:port", "http://u:s3cret@a", "http://a?k=s3cret"]
)
def test_a_bad_url_is_refused_without_repeating_a_secret(url):
    with pytest.raises(InputError) as refusal:
        Target(url)
    assert "s3cret" not in str(refusal.value)


@pytest.fixture
async def agent_client(server):
    application = agent.Agent(Target(server.url, "sim"), agent.token_hash("mine")).application()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(application), base_url="http://agent") as client:
        yield client


async def test_the_agent_plays_a_run_once_and_only_for_its_owner(server, agent_client):
    async def ask(token):
        body = {"token": token, "number": 1, "requests": msgspec.to_builtins(requests(concurrency=2))}
        response = await agent_client.post("/", json=body)
        return msgspec.json.decode(response.raise_for_status().content, type=agent.RunState)

    with pytest.raises(httpx.HTTPStatusError, match="403"):
        await ask("theirs")
    while not (state := await ask("mine")).run:
        await asyncio.sleep(0.01)
    assert state.finished == len(server.received) == 4
    assert [record.output_tokens for record in state.run.records] == [8] * 4


async def test_the_agent_refuses_a_body_that_it_cannot_read_or_hold(agent_client, monkeypatch):
    unreadable = await agent_client.post("/", json={"token": "mine"})
    assert unreadable.status_code == 400
    assert "another version of Baton" in unreadable.text

    monkeypatch.setattr(agent, "_MAX_BODY_BYTES", 10)
    assert (await agent_client.post("/", json={"token": "mine", "number": 1})).status_code == 413
