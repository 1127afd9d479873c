import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.scheduling import Job, QueueFull
from tests.router.scheduling.rig import POLICIES, Rig, spread

LOAD_AWARE = [policy for policy in POLICIES if policy != "round-robin"]

ACTIONS = [
    "submit",
    "prefilled",
    "started",
    "finish",
    "fail",
    "abandon",
    "scrape",
    "wait",
    "toggle",
    "restart",
    "move",
    "ban",
    "submit",
    "submit",
]


def act(rig, jobs, action, n):
    scheduler = rig.scheduler
    engine = scheduler.engines[n % len(scheduler.engines)]
    job = jobs[n % len(jobs)] if jobs else Job(1)

    def submit():
        fields = {"streamed": n % 3 > 0, "whole_reason": "n" if n % 7 == 0 else None, "priority": n % 2}
        with contextlib.suppress(QueueFull):
            jobs.append(rig.submit(n * 37, n % 4, avoid={engine} if n % 5 == 0 else set(), **fields))

    def restart():
        scheduler.remove(engine)
        rig.add(engine.name, engine.role, revision="ab"[n % 2])

    def move():
        jobs.append(Job(n))
        scheduler.place_migration(jobs[-1], engine)

    {
        "submit": submit,
        "prefilled": lambda: scheduler.prefilled(job, n * 11 or None, n * 5 or None),
        "started": lambda: scheduler.started(job),
        "finish": lambda: scheduler.finish(job, True, n, n),
        "fail": lambda: scheduler.finish(job, False),
        "abandon": lambda: scheduler.abandon_lease(engine, n),
        "scrape": lambda: rig.scrape(engine, n % 5, n % 3, n / 1000),
        "wait": lambda: rig.wait(n / 300),
        "toggle": lambda: scheduler.set_usable(engine, not engine.usable),
        "restart": restart,
        "move": move,
        "ban": lambda: scheduler.avoid_pair(engine, scheduler.engines[n // 7 % 4], 5),
    }[action]()


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(
    st.sampled_from(["latency", *POLICIES]),
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 1000)), min_size=25, max_size=80),
)
def test_every_count_returns_to_zero(policy, actions):
    rig, jobs = Rig(policy=policy, capacity=60_000, max_queue=6), []
    engines = set(rig.scheduler.engines)
    for action, n in actions:
        act(rig, jobs, action, n)
        engines.update(rig.scheduler.engines)
    for job in jobs:
        if job.placement and job.placement.prefill:
            assert job.placement.prefill.revision == job.placement.decode.revision
            assert job.placement.decode.role == "decode"
        rig.scheduler.finish(job, False)
    rig.wait(31)

    assert rig.scheduler.queued == 0
    assert rig.scheduler.next_tick is None
    for engine in engines:
        assert (engine.in_flight, engine.job_tokens, engine.uncached_tokens) == (0, 0, 0)
        assert not engine.prefilling
        assert not engine.reserved
    for engine in rig.scheduler.engines:
        assert (engine.requests, engine.kv_tokens) == (0, 0)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_new_engine_does_not_draw_all_traffic_after_many_cancellations(policy):
    rig = Rig(policy=policy, disaggregate="always")
    for n in range(400):
        job = rig.submit()
        for step in [rig.scheduler.prefilled, rig.scheduler.started][: n % 3]:
            step(job)
        rig.scheduler.finish(job, False)
        rig.scheduler.finish(job, False)
    for engine in rig.scheduler.engines:
        rig.scrape(engine)
    rig.add("decode-2", "decode")

    assert set(spread([rig.start(rig.submit()) for _ in range(30)], "decode").values()) == {10}


@pytest.mark.parametrize("policy", LOAD_AWARE)
def test_load_overrides_affinity_across_scrapes_and_health_checks(policy):
    rig, jobs = Rig(policy=policy, disaggregate="always"), []
    for _ in range(20):
        jobs += [rig.start(rig.submit(prefix="hot")) for _ in range(10)]
        for engine in rig.decode:
            rig.scheduler.set_usable(engine, True)
            rig.scrape(engine, running=engine.in_flight)

    assert sum(engine.in_flight for engine in rig.decode) == 200
    assert min(engine.in_flight for engine in rig.decode) > 60


@pytest.mark.parametrize("policy", POLICIES)
def test_concurrent_long_prompts_spread_over_the_prefill_engines(policy):
    rig = Rig(prefill=4, policy=policy, disaggregate="always")
    jobs = [rig.submit(32_000, max_tokens=1) for _ in range(4)]

    assert spread(jobs, "prefill") == dict.fromkeys(rig.prefill, 1)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_burst_between_two_scrapes_does_not_herd(policy):
    rig = Rig(prefill=4, decode=4, capacity=1_000_000, policy=policy, disaggregate="always")
    for engine in rig.prefill[1:] + rig.decode[1:]:
        rig.scrape(engine, running=1, kv_usage=0.001)
    jobs = [rig.submit(1000) for _ in range(64)]

    assert max(spread(jobs, "prefill").values()) <= 18
    assert max(spread(jobs, "decode").values()) <= 18


@pytest.mark.parametrize("policy", LOAD_AWARE)
@pytest.mark.parametrize("still_answers", [True, False])
def test_an_engine_whose_metrics_froze_at_zero_does_not_keep_winning(policy, still_answers):
    rig = Rig(capacity=1_000_000, policy=policy, disaggregate="always")
    frozen, honest = rig.decode
    for _ in range(40):
        rig.start(rig.submit())
        rig.scrape(honest, running=honest.in_flight, kv_usage=honest.in_flight * 4096 / 1e6)
        if still_answers:
            rig.scrape(frozen)
        rig.wait(0.5)

    assert abs(frozen.in_flight - honest.in_flight) <= 2
    assert (frozen.sample is not None) == still_answers


@pytest.mark.parametrize("policy", ["latency", "queue-depth", "kv-cost", "load"])
def test_another_routers_load_counts_until_its_sample_is_stale(policy):
    rig = Rig(capacity=1_000_000, policy=policy, disaggregate="always")
    rig.scrape(rig.decode[0], running=50, kv_usage=0.5)
    assert {rig.serve().decode for _ in range(20)} == {rig.decode[1]}

    rig.wait(3)
    assert {rig.serve().decode for _ in range(20)} == set(rig.decode)


def test_an_unclaimed_handoff_is_load_until_its_lease_ends():
    rig = Rig(policy="load", capacity=100_000)
    rig.scheduler.abandon_lease(rig.prefill[0], 50_000)
    rig.wait(29)
    assert {rig.serve().prefill for _ in range(20)} == {rig.prefill[1]}

    rig.wait(2)
    assert {rig.serve().prefill for _ in range(20)} == set(rig.prefill)


def test_the_prefill_of_a_whole_reply_that_does_not_stream_ends_by_the_clock():
    rig = Rig(prefill=0, decode=1)
    rig.submit(streamed=False)
    assert rig.decode[0].uncached_tokens == 4096

    rig.wait(5)
    assert (rig.decode[0].uncached_tokens, rig.decode[0].in_flight) == (0, 1)
