"""With `disaggregate: auto`, some requests are split and some are served whole. Both must keep the same promises."""

import asyncio

import pytest

from baton_core.vllm.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from baton_lab.engine.language import expected_reply
from tests.router.harness import body_for, paced, pool_of


async def warm_up(pool):
    """The first request is always split, since only a timed prefill shows what is short."""
    assert "x-baton-prefill" in (await pool.http.post(CHAT, json=body_for(CHAT, "word " * 300, max_tokens=1))).headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_a_short_prompt_skips_the_handoff(path, stream):
    async with pool_of() as pool:
        await warm_up(pool)
        response = await pool.http.post(path, json=body_for(path, "Hi", stream=stream))
        assert (response.status_code, response.headers["x-baton-decode"]) == (200, "decode-0")
        assert (pool.metric("fallbacks_total", reason="short"), len(pool["prefill-0"].received)) == (1, 1)
        await pool.settle()


@pytest.mark.parametrize(("fault", "counter"), [("kill", "failovers_total"), ("drain", "migrations_total")])
async def test_a_stream_that_was_served_whole_outlives_its_engine(fault, counter):
    body = body_for(CHAT, "Hi", max_tokens=400)
    async with pool_of(1, 2, engine=paced()) as pool:
        await warm_up(pool)
        reply = await pool.stream(CHAT, body, after=5, then=getattr(pool, fault))
        assert "x-baton-prefill" not in reply.headers
        assert (reply.text, pool.metric(counter)) == (expected_reply(CHAT, body).text, 1)
        await pool.settle()


async def test_a_burst_of_short_and_long_prompts_gets_the_right_replies():
    bodies = [body_for(CHAT, f"{n} " + "word " * (n % 4) ** 6, max_tokens=20) for n in range(40)]
    async with pool_of(2, 2, engine=paced()) as pool:
        await warm_up(pool)
        replies = await asyncio.gather(*(pool.stream(CHAT, body) for body in bodies))
        assert [reply.text for reply in replies] == [expected_reply(CHAT, body).text for body in bodies]
        assert pool.metric("handoffs_total") + pool.metric("fallbacks_total") == len(bodies) + 1
        await pool.settle()
