"""What becomes of one turn when the caches are full of other sessions."""

import gc
import weakref

import pytest

from baton_core.pool.scheduling import Objectives, Scheduling
from baton_router.scheduling import Job, Overdue, QueueFull
from baton_router.scheduling.working_sets import WorkingSets
from tests.router.scheduling.rig import Rig, blocks

CAPACITY = 100_000
RUNNING_TOKENS = 24_000  # three such sessions fill the room for sessions
TURN_TOKENS = 20_000  # a turn that would still fit in the KV cache beside them
COLD_SECONDS = 2


def crowded(prefill=0, decode=1, homes=1, **settings):
    """Sessions have been seen to come back, and three are in the middle of a turn for each of the `homes`."""
    rig = Rig(prefill, decode, capacity=CAPACITY, **settings)
    rig.wait(1)
    for turn in range(10):
        rig.serve(RUNNING_TOKENS, 0, seconds=0.01 if turn else COLD_SECONDS)
        rig.wait(1)
    rig.running = []
    for name in range(3 * homes):
        job = rig.submit(RUNNING_TOKENS, name)
        rig.wait(COLD_SECONDS if name else 0.01)
        assert job.placement
        rig.running.append(rig.start(job))
    return rig


def paused(rig):
    return rig.scheduler.demand().paused_sessions


def end_a_session(rig):
    rig.scheduler.finish(rig.running.pop(), True)
    rig.wait(COLD_SECONDS)


def test_a_turn_that_does_not_fit_is_paused_until_a_session_ends():
    rig = crowded()
    job = rig.submit(TURN_TOKENS, "new")
    rig.wait(1)
    assert (job.placement, paused(rig), rig.scheduler.queued) == (None, 1, 1)

    end_a_session(rig)
    assert job.placement
    assert paused(rig) == rig.scheduler.queued == 0


def test_a_session_keeps_its_room_between_turns():
    rig = crowded()
    waiting = rig.submit(TURN_TOKENS, "new")
    rig.scheduler.finish(rig.running[2], True)
    rig.wait(0.5)

    assert rig.submit(RUNNING_TOKENS + 500, 2).placement
    assert not waiting.placement


def test_a_short_history_and_a_retry_are_not_paused():
    rig = crowded()

    assert rig.submit(4000, "short").placement
    rig.wait(1)
    assert rig.submit(10_000, "retry", arrived_at=rig.now).placement


def test_a_request_that_no_prefill_engine_will_see_does_not_wait_for_room_on_one():
    rig = crowded(1, 2, disaggregate="always")

    assert not rig.submit(TURN_TOKENS, "split").placement
    assert rig.submit(TURN_TOKENS, "whole", whole_reason="request").placement


def test_a_migration_frees_no_room_on_the_prefill_engine_that_keeps_the_history():
    rig = crowded(1, 2, disaggregate="always")
    waiting = rig.submit(TURN_TOKENS, "new")
    old = rig.running[0]
    new = old.successor(RUNNING_TOKENS, None, rig.now, is_exact=True)
    assert rig.scheduler.place_migration(new, old.placement.decode)
    rig.scheduler.finish(old, False)
    rig.wait(1)

    assert (waiting.placement, paused(rig)) == (None, 1)


def test_paused_turns_go_in_order_and_within_half_of_the_queue_timeout():
    rig = crowded(queue_timeout="40s")
    jobs = [rig.submit(6000, f"new {number}") for number in range(3)]
    assert paused(rig) == 3
    for _ in range(20):
        rig.wait(1)
        for job in jobs:
            rig.scheduler.started(job)

    assert paused(rig) == 0
    assert jobs[0].placed_at < jobs[1].placed_at < jobs[2].placed_at


def test_a_higher_priority_takes_the_room_of_a_lower_one():
    rig = crowded()
    ordinary = rig.submit(TURN_TOKENS, "ordinary")
    important = rig.submit(TURN_TOKENS, "important", priority=-1)

    assert important.placement
    assert not ordinary.placement


def test_room_that_comes_free_goes_to_the_higher_priority():
    rig = crowded()
    background = rig.submit(TURN_TOKENS, "background", priority=1)
    ordinary = rig.submit(TURN_TOKENS, "ordinary")
    end_a_session(rig)

    assert ordinary.placement
    assert not background.placement


def test_paused_turns_count_towards_the_longest_queue():
    rig = crowded(max_queue=1)
    rig.submit(TURN_TOKENS, "first")

    with pytest.raises(QueueFull):
        rig.submit(TURN_TOKENS, "second")


def test_a_cancelled_paused_turn_leaves_nothing_behind():
    class Client:
        pass

    rig = crowded()
    before = rig.scheduler.demand()
    job = rig.submit(TURN_TOKENS, "new", owner=Client())
    client = weakref.ref(job.owner)
    rig.scheduler.finish(job, False)
    after = rig.scheduler.demand()
    assert (after.paused_sessions, after.active_requests) == (0, before.active_requests)
    assert after.session_engines == pytest.approx(before.session_engines)

    end_a_session(rig)
    assert not job.placement
    assert rig.submit(RUNNING_TOKENS, "next").placement
    del job
    gc.collect()
    assert client() is None


def test_a_client_that_gives_up_and_sends_its_turn_again_keeps_its_place():
    rig = crowded()
    first = rig.submit(TURN_TOKENS, "impatient")
    rig.wait(1)
    later = rig.submit(TURN_TOKENS, "later")
    rig.scheduler.finish(first, False)
    rig.wait(1)
    again = rig.submit(TURN_TOKENS, "impatient")
    end_a_session(rig)

    assert again.placement
    assert not later.placement


def test_a_new_engine_takes_paused_turns():
    rig = crowded()
    job = rig.submit(TURN_TOKENS, "new")
    engine = rig.add("added", "decode")
    rig.wait(1)

    assert job.placement.decode is engine


def test_a_new_engine_takes_the_paused_turns_that_hash_to_it_when_there_are_several_routers():
    rig = crowded()
    for _ in range(5):
        rig.scrape(rig.decode[0], running=6, kv_usage=0.72)
        rig.wait(1)
    jobs = [rig.submit(6000, number, priority=1) for number in range(100, 130)]
    assert paused(rig) == len(jobs)
    engine = rig.add("added", "decode")
    rig.wait(0.5)

    assert engine in {job.placement.decode for job in jobs if job.placement}


def test_a_session_whose_engine_has_gone_waits_for_room_on_another():
    rig = crowded(decode=2, homes=2)
    lost = rig.running[0].placement.decode
    rig.scheduler.finish(rig.running[0], True)
    rig.scheduler.remove(lost)
    job = rig.submit(RUNNING_TOKENS, 0)
    assert paused(rig) == 1

    rig.running = [other for other in rig.running if other.placement.decode is not lost]
    end_a_session(rig)
    assert job.placement.decode is not lost


def test_a_paused_turn_is_refused_soon_after_the_last_engine_has_gone():
    rig = crowded()
    job = rig.submit(TURN_TOKENS, "new")
    rig.scheduler.set_usable(rig.decode[0], False)
    for _ in range(8):
        rig.wait(1)
        overdue = rig.scheduler.overdue()

    assert overdue == [(job, Overdue.NO_ENGINE)]


def test_a_change_to_another_policy_lets_paused_turns_go():
    rig = crowded()
    job = rig.submit(TURN_TOKENS, "new")
    rig.scheduler.configure(Scheduling(policy="sticky"), Objectives())
    rig.wait(1)

    assert job.placement


def test_an_error_in_resuming_one_turn_fails_only_that_turn(monkeypatch):
    def add_or_raise(working_sets, session, engine):
        if session is broken.session:
            raise OverflowError
        add(working_sets, session, engine)

    rig = crowded()
    broken = rig.submit(TURN_TOKENS, "broken")
    sound = rig.submit(TURN_TOKENS, "sound")
    add = WorkingSets.add
    monkeypatch.setattr(WorkingSets, "add", add_or_raise)
    end_a_session(rig)
    rig.wait(1)

    assert rig.scheduler.overdue() == [(broken, Overdue.FAILED)]
    assert sound.placement


def test_a_turn_waits_for_kv_room_on_the_engine_that_has_its_history():
    rig = Rig(0, 2, capacity=CAPACITY)
    warm = rig.serve(40_000, "history", seconds=4).decode
    rig.scrape(warm, running=0, kv_usage=0.9)
    job = Job(41_000, blocks("history", 160))
    rig.scheduler.submit(job)
    rig.wait(1)
    assert not job.placement

    rig.scrape(warm, running=0, kv_usage=0.1)
    rig.wait(0.5)
    assert job.placement.decode is warm


def test_paused_turns_stay_so_through_a_dip_in_returns_and_go_when_requests_no_longer_come_back():
    def serve_one_off(numbers):
        for number in numbers:
            rig.serve(2000, f"one-off {number}", seconds=0.1)
            rig.wait(0.3)

    rig = crowded()
    job = rig.submit(TURN_TOKENS, "new")
    serve_one_off(range(8))  # 10 of 18 replies were followed by another turn
    assert not job.placement

    serve_one_off(range(8, 20))
    assert job.placement
