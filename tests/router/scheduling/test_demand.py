import random
from typing import get_args

import pytest

from baton_core.demand import Demand
from baton_core.pool.scheduling import Objectives, PolicyName, Scheduling
from baton_core.vllm.metrics import Sample
from baton_router.scheduling import Engine, Job, QueueFull, Scheduler


class Clock:
    now = 0

    def __call__(self):
        return self.now


def start(clock=None, **settings):
    return Scheduler(Scheduling(**settings), Objectives(), clock or Clock(), random.Random(0))


def add_engines(scheduler, kv_usage=0.0):
    for role in ("prefill", "decode"):
        engine = Engine(role, role)
        scheduler.add(engine)
        scheduler.observe(engine, Sample(running=1, waiting=0, kv_usage=kv_usage, kv_capacity_tokens=10_000))
        scheduler.set_usable(engine, True)


@pytest.mark.parametrize("policy", get_args(PolicyName))
def test_a_request_is_demand_from_before_there_is_an_engine_until_it_ends(policy):
    clock = Clock()
    scheduler, job = start(clock, policy=policy, disaggregate="always"), Job(1000)
    scheduler.submit(job)
    waiting = scheduler.demand()
    assert (waiting.requests, waiting.active_requests, waiting.prefill_queued_requests) == (1, 1, 1)
    assert waiting.prefill_waiting_seconds == waiting.prefill_seconds > 0

    add_engines(scheduler)
    placed = scheduler.demand()
    assert (placed.active_requests, placed.prefill_queued_requests, placed.prefill_waiting_tokens) == (1, 0, 1000)

    clock.now = 1
    scheduler.started(job)
    job.generated = 50
    assert (scheduler.demand().prefill_waiting_tokens, scheduler.demand().decode_kv_tokens) == (0, 1050)

    clock.now = 100
    scheduler.finish(job, True)
    clock.now = 130
    assert scheduler.demand() == Demand(requests=1, prefill_seconds=waiting.prefill_seconds, idle_seconds=30)


def test_a_request_that_waits_for_kv_room_is_demand_for_decode():
    scheduler = start()
    add_engines(scheduler, kv_usage=0.99)
    scheduler.submit(Job(1000))
    demand = scheduler.demand()
    assert (demand.decode_queued_requests, demand.decode_queued_tokens, demand.prefill_queued_requests) == (1, 1000, 0)


def test_a_refused_request_is_demand_and_a_retry_is_not():
    scheduler = start(max_queue=1)
    scheduler.submit(Job(1000, arrived_at=0))
    assert scheduler.demand().requests == 0
    with pytest.raises(QueueFull):
        scheduler.submit(Job(1000))
    assert scheduler.demand().requests == 1
