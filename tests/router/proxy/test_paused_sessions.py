"""Sessions through a real router."""

import asyncio
import contextlib

import pytest

from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from baton_lab.timing import StepTime
from baton_router.http.sse import KEEP_ALIVE
from baton_router.proxy import keep_alive
from baton_router.proxy.decode import DecodeStep
from baton_router.scheduling import rotation
from tests.router.harness import body_for, paced, pool_of, until

ENGINE = paced(kv_tokens=20_000, step=StepTime(base_ms=0.1, prefill_token_ms=0.04))


def turn(user):
    """Two such histories fit in the engine's cache, and three do not."""
    return body_for(COMPLETIONS, [300 + user] * 7000, max_tokens=4)


@contextlib.asynccontextmanager
async def crowded(**settings):
    """Two sessions are in the middle of a turn on a stalled engine, until the test resumes it."""
    with pytest.MonkeyPatch.context() as patch:
        # So that the machine's speed decides nothing: any history is worth keeping, and only free room ends a pause.
        patch.setattr(rotation, "COLD_LOAD", 1e-12)
        patch.setattr(rotation, "SWAP_SHARE", 0)
        patch.setattr(rotation, "OTHER_ROUTERS_SHARE", 1)
        async with pool_of(0, 1, engine=ENGINE, **settings) as pool:
            async with asyncio.timeout(30):
                while not pool.metric("demand_session_engines"):
                    assert (await pool.stream(COMPLETIONS, turn(0))).done
            pool["decode-0"].stall()
            running = asyncio.gather(*(pool.stream(COMPLETIONS, turn(user)) for user in (0, 1)))
            await until(lambda: pool.metric("demand_active_requests") == 2)
            yield pool
            pool["decode-0"].resume()
            assert all(reply.done for reply in await running)


async def test_a_turn_is_paused_and_then_served():
    async with crowded() as pool:
        waiting = asyncio.create_task(pool.stream(COMPLETIONS, turn(2)))
        await until(lambda: pool.metric("demand_paused_sessions") == 1)
        pool["decode-0"].resume()

        assert (await waiting).text == expected_reply(COMPLETIONS, turn(2)).text
        assert pool.metric("demand_paused_sessions") == 0


async def test_a_paused_stream_can_be_kept_alive_and_is_forgotten_when_its_client_leaves(monkeypatch):
    monkeypatch.setattr(keep_alive, "SILENCE_SECONDS", 0.01)
    async with crowded(keep_alive_while_queued=True) as pool:
        async with pool.http.stream("POST", COMPLETIONS, json=turn(2) | {"stream": True}) as response:
            chunks = response.aiter_bytes()
            await until(lambda: pool.metric("demand_paused_sessions") == 1)
            assert (await anext(chunks)).startswith(KEEP_ALIVE)

        await until(lambda: pool.metric("demand_paused_sessions") == 0)
        assert pool.metric("demand_active_requests") == 2


async def test_a_reply_counts_as_served_if_its_client_leaves_right_after_the_last_event(monkeypatch):
    async def never_see_the_end(step, attempt):
        jobs.append(attempt.job)
        await asyncio.Event().wait()

    jobs = []
    monkeypatch.setattr(DecodeStep, "relay", never_see_the_end)
    async with pool_of(0, 1) as pool:
        async with pool.http.stream("POST", COMPLETIONS, json=turn(0) | {"stream": True}) as response:
            async for line in response.aiter_lines():
                if line == "data: [DONE]":
                    break
        await until(lambda: jobs[0].finished)

    assert jobs[0].succeeded
