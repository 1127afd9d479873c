"""Sampled streams with reasoning and tool calls, on all three APIs, while simulated engines fail and drain."""

import pytest

from baton_core.vllm.request import CHAT, MESSAGES, RESPONSES
from baton_lab.engine.agent_language import is_valid
from baton_router.streams.rebuild.rebuilder import Rebuilder
from benchmarks.router.agent_requests import PATHS, SCHEMAS, agent_request
from benchmarks.router.streams import ReportedError, read_stream
from tests.router.harness import paced, pool_of, until

PARSERS = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
SAMPLED = {"model": "sim", "temperature": 1, "stream": True}
LIMITS = {CHAT: "max_tokens", MESSAGES: "max_tokens", RESPONSES: "max_output_tokens"}
GUIDES = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "edit", "schema": SCHEMAS["edit"]}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMAS["edit"]}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "edit", "schema": SCHEMAS["edit"]}}},
}


def agent_pool(*counts, seconds_per_token=None, **settings):
    engine = PARSERS | (paced(seconds_per_token) if seconds_per_token else {})
    return pool_of(*counts, engine=engine, **PARSERS | settings)


def request_for(path, **demands):
    usage = {"stream_options": {"include_usage": True}} if path == CHAT else {}
    return agent_request(path, "What is the weather like?", **demands) | SAMPLED | usage


def without_tools(body):
    return {name: value for name, value in body.items() if "tool" not in name}


async def cut_replies(pool, path, body, cuts=12):
    """Each reply is sampled afresh, so some end before their cut."""
    pool["decode-0"].faults.tokens_per_event = 3
    size = len((await pool.http.post(pool["decode-0"].url + path, json=body)).content)
    for cut in range(size, 0, -size // cuts):
        pool["decode-0"].faults.cut_after_bytes = cut
        pool["decode-0"].faults.tokens_per_event = cut % 3 + 1
        yield read_stream(path, (await pool.http.post(path, json=body)).content)
    pool["decode-0"].faults.cut_after_bytes = None
    assert pool.metric("failovers_total") >= cuts // 4


def check(path, body, reply):
    assert is_valid(path, body, reply.reasoning, reply.text, reply.calls), reply


async def stream_until(pool, path, body, marker, then):
    """`then` is called with the decode engine's name once the marker has come."""
    received = b""
    async with pool.http.stream("POST", path, json=body) as response:
        async for piece in response.aiter_bytes():
            received += piece
            if then and marker in received:
                await then(response.headers["x-baton-decode"])
                then = None
    assert not then
    return read_stream(path, received)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "demands", [{}, {"strict": True}, {"choice": "required"}, {"choice": "named"}, {"single": True}], ids=str
)
async def test_a_stream_with_tools_goes_on_from_any_cut(path, demands):
    body = request_for(path, **demands)
    async with agent_pool(0, 1) as pool:
        whole = read_stream(path, (await pool.http.post(path, json=body)).content)
        async for reply in cut_replies(pool, path, body):
            check(path, body, reply)
            assert reply.finish_reason == whole.finish_reason


@pytest.mark.parametrize("path", PATHS)
async def test_guided_text_goes_on_from_any_cut(path):
    body = without_tools(request_for(path)) | GUIDES[path]
    async with agent_pool(0, 1) as pool:
        async for reply in cut_replies(pool, path, body):
            check(path, body, reply)


async def test_an_end_that_breaks_the_schema_is_an_error_of_which_the_client_sees_nothing():
    body = without_tools(request_for(CHAT)) | GUIDES[CHAT]
    async with pool_of(0, 1) as pool:  # this model does not know the schema by itself
        pool["decode-0"].faults.done_after_events = 4
        reply = await pool.stream(CHAT, body | {"max_tokens": 100})
        assert "schema" in reply.error["message"]
        assert len(reply.choices()) == 4


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("parsers", [PARSERS, {}], ids=["parsers", "no parser"])
async def test_the_length_limit_covers_the_whole_reply(path, parsers):
    body = (request_for(path) if parsers else without_tools(request_for(path))) | {LIMITS[path]: 30}
    async with pool_of(0, 1, engine=parsers, **parsers) as pool:
        faults = pool["decode-0"].faults
        for count, after in enumerate(range(4, 12), 1):
            faults.done_after_events, faults.tokens_per_event = after, 1
            reply = read_stream(path, (await pool.http.post(path, json=body)).content)
            assert reply.finish_reason in ("length", "max_tokens", "incomplete")
            assert reply.usage.get("completion_tokens", reply.usage.get("output_tokens")) == 30
            assert pool.metric("failovers_total") == count


@pytest.mark.parametrize("path", PATHS)
async def test_with_an_untested_parser_only_a_repeatable_stream_goes_on(path):
    greedy = request_for(path) | {"temperature": 0}
    async with agent_pool(0, 1, reasoning_parser="mistral") as pool:
        async for reply in cut_replies(pool, path, greedy, cuts=8):
            check(path, greedy, reply)
        assert not any(b"prompt_token_ids" in seen.data for seen in pool["decode-0"].received)
        pool["decode-0"].faults.done_after_events, pool["decode-0"].faults.tokens_per_event = 40, 1
        with pytest.raises(ReportedError) as raised:
            read_stream(path, (await pool.http.post(path, json=request_for(path))).content)
        assert raised.value.error["code"] == "reply_interrupted"


@pytest.mark.parametrize("path", PATHS)
async def test_a_drain_moves_a_stream_with_its_kv_cache(path):
    body = request_for(path)
    async with agent_pool(1, 2, seconds_per_token=0.015) as pool:
        check(path, body, await stream_until(pool, path, body, b"delta", pool.drain))
        assert (pool.metric("migrations_total", cause="drain"), pool.metric("failovers_total")) == (1, 0)
        moved_to = next(name for name in ("decode-0", "decode-1") if pool.state(name) == "ready")
        assert await pool.engine_metric(moved_to, "nixl_bytes_transferred_count") == 1
        await pool.settle()


async def test_a_drain_leaves_a_stream_whose_grammar_has_begun():
    body = request_for(CHAT, choice="named")
    async with agent_pool(0, 2, seconds_per_token=0.01) as pool:
        check(CHAT, body, await stream_until(pool, CHAT, body, b"tool_calls", pool.drain))
        assert pool.metric("migrations_total") == 0


async def test_a_drained_stream_finishes_where_it_is_if_the_router_fails_to_rebuild_it(monkeypatch, caplog):
    monkeypatch.setattr(Rebuilder, "splice", lambda *_: 1 / 0)
    body = request_for(MESSAGES)
    async with agent_pool(0, 2, seconds_per_token=0.015) as pool:
        check(MESSAGES, body, await stream_until(pool, MESSAGES, body, b"delta", pool.drain))
        assert pool.metric("migrations_total") == 0
    assert "ZeroDivisionError" in caplog.text


async def test_a_killed_engines_stream_goes_on_through_a_prefill_engine():
    body = request_for(RESPONSES)
    async with agent_pool(1, 2, seconds_per_token=0.005, disaggregate="always") as pool:
        check(RESPONSES, body, await stream_until(pool, RESPONSES, body, b"arguments.delta", pool.kill))
        await until(lambda: pool.metric("handoffs_total") == 2)
        await pool.settle()
