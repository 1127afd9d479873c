"""A real router with more requests than its engine can serve."""

import asyncio

import pytest

from baton_core.vllm.request import CHAT
from baton_lab.engine.language import expected_reply
from baton_router.scheduling.cost_model import CostModel
from tests.router.harness import body_for, paced, pool_of, until


@pytest.mark.parametrize("stream", [False, True])
async def test_an_overload_is_answered_with_503_and_the_others_get_their_replies(stream):
    body = body_for(CHAT, max_tokens=20, stream=stream)
    async with pool_of(0, 1, engine=paced(0.02, max_sequences=2), queue_timeout="4s", ttft="500ms") as pool:
        requests = []
        async with asyncio.timeout(60):
            while not pool.metric("errors_total", code="overloaded"):
                requests += [asyncio.create_task(pool.http.post(CHAT, json=body)) for _ in range(2)]
                await asyncio.sleep(0.05)
        answers = await asyncio.gather(*requests)
        await pool.settle()

    assert {answer.status_code for answer in answers} == {200, 503}
    for answer in answers:
        if answer.status_code == 503:
            assert 1 <= int(answer.headers["retry-after"]) <= 4
        elif not stream:
            assert answer.json()["choices"][0]["message"]["content"] == expected_reply(CHAT, body).text


async def test_unstreamed_clients_that_would_wait_longer_than_the_timeout_inside_an_engine_lose_nothing():
    async def client():
        return [(await pool.http.post(CHAT, json=body_for(CHAT, max_tokens=10))).status_code for _ in range(2)]

    async with pool_of(0, 1, engine=paced(0.02, max_sequences=2), queue_timeout="4s") as pool:
        assert await asyncio.gather(*(client() for _ in range(44))) == [[200, 200]] * 44


async def test_a_request_on_which_the_scheduler_raises_gets_a_500_alone(monkeypatch):
    def plan_or_raise(cost_model, job, *args):
        if job.max_tokens == 13:
            raise OverflowError
        return plan(cost_model, job, *args)

    plan = CostModel.plan
    monkeypatch.setattr(CostModel, "plan", plan_or_raise)
    async with pool_of(0, 1, wake_timeout="1m") as pool:
        await pool.drain("decode-0")
        answers = asyncio.gather(*(pool.http.post(CHAT, json=body_for(CHAT, max_tokens=n)) for n in (12, 13, 14)))
        await until(lambda: pool.metric("queued_requests") == 3)
        await pool.http.delete(f"{pool.admin_url}/engines/decode-0/drain")
        assert [answer.status_code for answer in await answers] == [200, 500, 200]
        assert (await pool.http.get("/health")).status_code == 200


async def test_a_request_that_engines_refuse_is_no_demand():
    async with pool_of() as pool:
        assert (await pool.http.post(CHAT, json=body_for(CHAT, "word " * 2000, model="other"))).status_code == 404
        assert pool.metric("demand_requests_total") == pool.metric("demand_prefill_seconds_total") == 0
