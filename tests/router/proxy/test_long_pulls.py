import asyncio

import pytest

from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from baton_router.proxy import calls
from tests.router.harness import body_for, paced, split_pool_of, until


@pytest.fixture(autouse=True)
def short_heartbeats(monkeypatch):
    monkeypatch.setattr(calls, "HEARTBEAT_SECONDS", 0.3)


def link(tokens_per_second, lease_seconds=30):
    speed = tokens_per_second * 1024 / 1e9
    return paced(1e-6, transfer_gigabytes_per_second=speed) | {"lease_seconds": lease_seconds}


def prompt_of(tokens, first_token=300):
    return body_for(COMPLETIONS, list(range(first_token, first_token + tokens)), max_tokens=3)


async def test_pulls_that_outlast_the_heartbeat_the_lease_and_the_stall_deadline_are_not_cut():
    long, behind = prompt_of(10_000), prompt_of(100, first_token=20_000)
    async with split_pool_of(engine=link(5000, lease_seconds=1.5), stall_timeout="1s") as pool:
        [rank] = pool.router.endpoints.by_name["decode-0"].ranks.values()
        streaming = asyncio.create_task(pool.stream(COMPLETIONS, long))
        await until(lambda: rank.loading_seconds)
        reply = await pool.http.post(COMPLETIONS, json=behind)

        assert reply.json()["choices"][0]["text"] == expected_reply(COMPLETIONS, behind).text
        assert (await streaming).text == expected_reply(COMPLETIONS, long).text
        assert (pool.metric("handoffs_total"), pool.metric("failovers_total")) == (2, 0)


async def test_a_pull_that_never_ends_is_cut_and_the_request_is_served_whole():
    body = prompt_of(100)
    async with split_pool_of(engine=link(0.01), stall_timeout="1s") as pool:
        reply = await pool.stream(COMPLETIONS, body)

        assert reply.text == expected_reply(COMPLETIONS, body).text
        assert pool.metric("failovers_total", cause="transfer") == 1
        assert pool.state("decode-0") == "ready"
        await pool.settle()


async def test_an_engine_that_freezes_in_a_pull_loses_the_request_when_the_lease_expires():
    body = prompt_of(10_000)
    async with split_pool_of(engine=link(1000, lease_seconds=1)) as pool:
        [rank] = pool.router.endpoints.by_name["decode-0"].ranks.values()
        streaming = asyncio.create_task(pool.stream(COMPLETIONS, body))
        await until(lambda: rank.loading_seconds)
        pool["decode-0"].stall()

        assert (await streaming).text == expected_reply(COMPLETIONS, body).text
        assert pool.metric("failovers_total", cause="lease") == 1
