import random
from types import SimpleNamespace

import pytest

from baton_router.scheduling import Job, Placement
from tests.router.scheduling.rig import Rig, blocks, spread

TOKEN_SECONDS = 1e-4


def taught(prefill=2, decode=1, token_seconds=TOKEN_SECONDS, **settings):
    """A rig whose scheduler has seen how fast its prefill engines are."""
    rig = Rig(prefill, decode, **settings)
    for tokens in (500, 2000, 8000, 30_000) * 5:
        hint = rig.prefill[0] if prefill else None
        rig.serve(tokens, seconds=(tokens + 100) * token_seconds, prefill_hint=hint)
    rig.wait(60 * token_seconds / TOKEN_SECONDS)
    return rig


def teach_steps(rig, engine, running, step_seconds):
    for round_number in range(4):
        rig.wait(0.5)
        gaps = 100 * round_number
        rig.scrape(engine, running, kv_usage=0.1, token_gaps=gaps, token_gap_seconds=gaps * step_seconds)


@pytest.mark.parametrize("token_seconds", [1e-8, 1.4e-5, 5e-3])
def test_prefill_speed_is_learnt_whatever_the_hardware(token_seconds):
    speeds = taught(token_seconds=token_seconds).scheduler.speeds

    for tokens in (1000, 20_000):
        assert speeds.prefill_seconds(tokens) == pytest.approx(tokens * token_seconds, rel=0.1)


def test_a_slow_first_request_is_soon_forgotten():
    rig = Rig(1, 1, disaggregate="always")
    rig.serve(2000, seconds=20)
    for _ in range(30):
        rig.serve(2000, seconds=0.1)

    assert rig.scheduler.speeds.prefill_seconds(2000) < 0.15


def test_decode_speed_is_learnt_from_scrapes_and_explained():
    rig = Rig(1, 1, capacity=100_000)
    teach_steps(rig, rig.decode[0], 10, 0.08)

    assert rig.scheduler.explain(Job(10))["candidates"][1]["tpot_seconds"] == pytest.approx(0.08, rel=0.1)


def test_a_biased_estimate_of_prompt_tokens_is_corrected():
    rig = Rig(disaggregate="always")
    for _ in range(150):
        job = rig.submit(1000)
        rig.scheduler.prefilled(job, 1500, 0)
        rig.scheduler.finish(job, True)

    assert rig.scheduler.explain(Job(1000))["prompt_tokens"] == pytest.approx(1500, rel=0.02)


def test_a_request_waits_in_the_router_and_goes_to_the_engine_that_is_free_first():
    rig = taught(disaggregate="always")
    shorter, longer, waiting = rig.submit(10_000), rig.submit(20_000), rig.submit(10_000)
    assert (waiting.placement, rig.scheduler.queued) == (None, 1)
    assert rig.scheduler.next_tick == pytest.approx(rig.now + 1, abs=0.15)

    rig.scheduler.finish(longer, False)
    assert waiting.placement.prefill is longer.placement.prefill is not shorter.placement.prefill


def test_the_next_prompt_is_sent_just_before_the_engine_is_free():
    rig = taught(prefill=1, disaggregate="always")
    _, waiting = rig.submit(10_000), rig.submit(10_000)
    rig.wait(rig.scheduler.next_tick - rig.now)

    assert waiting.placement


def test_requests_go_by_priority_then_by_arrival_and_those_that_are_late_go_last():
    rig, order = taught(prefill=1, disaggregate="always"), []
    running = rig.submit(20_000)
    late, first, second = rig.submit(35_000), rig.submit(12_000), rig.submit(11_000)
    jobs = [rig.submit(15_000, priority=-1), first, second, late]
    for job in jobs:
        job.on_placed = lambda _, job=job: order.append(job)
    rig.scheduler.finish(running, False)
    for job in order:
        rig.scheduler.finish(job, False)

    assert order == jobs


@pytest.mark.parametrize("unlucky", [{"tokens": 30_000}, {"tokens": 7000, "priority": 9}])
def test_nothing_starves_under_a_steady_stream_of_better_jobs(unlucky):
    rig = taught(prefill=1, disaggregate="always")
    jobs = [rig.submit(7000), rig.submit(7000)]
    job, began = rig.submit(**unlucky), rig.now
    while not job.placement:
        assert rig.now - began < 155  # half of queueTimeout
        jobs.append(rig.submit(7000))
        rig.now += 0.7
        rig.scheduler.finish(rig.start(jobs.pop(0)), True)

    assert rig.now - began > 5


def test_a_prompt_waits_for_the_engine_that_has_its_prefix_while_others_pass_it():
    rig = taught(disaggregate="always")
    warm = rig.serve(20_000, "a", seconds=2).prefill
    running = rig.submit(10_000, prefill_hint=warm)
    follow_up, other = rig.submit(28_000, "a"), rig.submit(15_000)
    assert follow_up.placement is None
    assert other.placement.prefill is not warm

    rig.now += 1
    rig.start(running)
    assert follow_up.placement.prefill is warm


def test_a_short_or_cached_prefill_stays_on_the_decode_engine():
    rig = taught()

    assert rig.serve(10).reason == "short"
    assert rig.serve(20_000, "a", seconds=2).prefill
    assert rig.serve(20_010, "a") == Placement(None, rig.decode[0], "short")


def test_a_decode_engine_helps_with_prefill_only_within_the_tpot_objective():
    rig = taught(prefill=1, capacity=1_000_000)
    teach_steps(rig, rig.decode[0], 10, 0.02)
    rig.submit(50_000)
    lent, too_long = rig.submit(5000), rig.submit(15_000)
    assert lent.placement == Placement(None, rig.decode[0], "lent")

    rig.now += 0.5
    rig.start(lent)
    assert too_long.placement is None


def test_an_idle_prefill_engine_helps_with_decode_when_that_is_too_slow():
    rig = Rig(1, 1, capacity=1_000_000)
    teach_steps(rig, rig.decode[0], 2, 0.01)
    teach_steps(rig, rig.decode[0], 500, 0.07)

    assert rig.serve(1000) == Placement(None, rig.prefill[0], "lent")


def test_engines_that_miss_every_objective_still_split_and_hold_nothing_back():
    rig = taught(1, 1, token_seconds=5e-3, capacity=80_000)
    teach_steps(rig, rig.decode[0], 1, 0.1)

    assert {rig.start(rig.submit(250)).placement for _ in range(10)} == {Placement(rig.prefill[0], rig.decode[0])}


def test_decode_room_is_reserved_before_prefill_and_small_jobs_do_not_take_it():
    rig = Rig(1, 1, capacity=100_000, disaggregate="always")
    running = [rig.start(rig.submit(40_000)) for _ in range(2)]
    large = rig.submit(30_000)
    rig.wait(60)
    small = rig.submit(100)
    assert (large.placement, small.placement) == (None, None)
    assert rig.scheduler.demand().decode_queued_requests == 2

    rig.scheduler.finish(running[0], True)
    assert large.placement


def test_a_prompt_estimated_at_more_than_the_cache_is_still_served():
    assert Rig(capacity=10_000).submit(1_000_000).placement


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("mode", ["auto", "always", "never"])
def test_instant_engines_are_never_throttled(mode, streamed):
    rig, running = Rig(1, 1, disaggregate=mode), []
    for number in range(2000):
        running.append(rig.submit(25_000 if number % 2 else 20, streamed=streamed))
        assert rig.scheduler.queued == 0
        rig.now += 1e-4
        if len(running) > 512 or number < 5:
            job = running.pop(0)
            rig.scheduler.finish(rig.start(job) if streamed else job, True)


def test_replies_that_do_not_stream_are_not_held_on_a_prediction_that_nothing_checks():
    rig = taught(prefill=0, decode=2)

    assert spread([rig.submit(20_000, streamed=False) for _ in range(10)], "decode") == dict.fromkeys(rig.decode, 5)


def test_an_engine_that_is_far_overdue_gets_no_more_prompts():
    rig = taught(disaggregate="always")
    stuck = rig.submit(1000).placement.prefill
    rig.wait(5)

    assert stuck not in {rig.serve(1000, seconds=0.1).prefill for _ in range(20)}


def test_a_sidecar_uses_another_decode_engine_when_its_own_is_full():
    rig = Rig(1, 1, capacity=100_000)
    rig.scrape(rig.add("decode-own", "decode", local=True), running=30, kv_usage=0.99)

    assert rig.serve().decode is rig.decode[0]


def test_routers_that_share_nothing_send_a_conversation_to_the_same_engine():
    routers = [taught(prefill=4, disaggregate="always") for _ in range(2)]
    random.Random(0).shuffle(names := list(range(20)))
    chosen = []
    for rig, order in zip(routers, (names, sorted(names)), strict=True):
        rig.scrape(rig.decode[0], running=10)
        rig.wait(0.3)
        chosen.append({name: rig.serve(prefix=name, seconds=0.04).prefill.name for name in order})

    assert chosen[0] == chosen[1]
    assert len(set(chosen[0].values())) > 2


def test_a_large_fleet_is_all_used_and_still_finds_a_prefix():
    rig = taught(prefill=50, decode=50, disaggregate="always")
    jobs = [rig.submit(10_000, prefix=number) for number in range(50)]
    assert len(spread(jobs, "prefill")) == len(spread(jobs, "decode")) == 50

    rig.now += 1
    for job in jobs:
        rig.start(job)
    follow_up = Job(11_000, blocks(33, 42))
    rig.scheduler.submit(follow_up)
    assert follow_up.placement == jobs[33].placement


def test_a_reply_that_does_not_stream_takes_its_turn_behind_one_that_does():
    rig = taught(0, 1)
    first = rig.submit(30_000)
    streamed = rig.submit(30_000)
    rig.wait(0.01)
    unstreamed = rig.submit(30_000, streamed=False)

    assert (streamed.placement, unstreamed.placement) == (None, None)
    rig.scheduler.finish(first, True)
    assert streamed.placement


def test_an_engine_with_a_queue_of_its_own_is_sent_only_what_it_takes():
    rig = Rig(0, 1)
    engine = rig.decode[0]
    first = [rig.submit(streamed=False) for _ in range(40)]
    for waiting in (30, 25):
        rig.now += 0.5
        rig.scrape(engine, running=40 - waiting, waiting=waiting)
    later = [rig.submit(streamed=False) for _ in range(40)]
    assert all(job.placement for job in first)
    assert not any(job.placement for job in later)

    for waiting in (20, 15, 10, 5, 0):
        rig.now += 0.5
        rig.scrape(engine, running=40 - waiting, waiting=waiting)
        rig.scheduler.tick()
    assert 2 <= sum(job.placement is not None for job in later) <= 15


def test_metrics_that_froze_with_requests_waiting_hold_nothing_back():
    rig = Rig(0, 1)
    for _ in range(10):
        rig.now += 0.5
        rig.scrape(rig.decode[0], running=8, waiting=6)
        assert rig.submit(100).placement


def test_an_engine_at_its_tpot_limit_keeps_its_conversations_and_gets_no_others():
    rig = taught(1, 2, capacity=1_000_000, disaggregate="never")
    warm = rig.start(rig.submit(8192, "history")).placement.decode
    teach_steps(rig, warm, running=50, step_seconds=0.01)
    warm.tpot_limit = SimpleNamespace(is_reached=lambda *_: True)

    assert rig.submit(8500, "history").placement.decode is warm
    assert rig.submit(8500, "other").placement.decode is not warm
