import pytest

from baton_router.scheduling import Job, Placement
from tests.router.scheduling.rig import Rig


def crowded(sizes=(30_000, 10_000, 35_000, 18_000), **settings):
    """One decode engine at 93% of its KV cache, and an empty one."""
    rig = Rig(1, 1, capacity=100_000, disaggregate="always", rebalance={"enabled": True, **settings})
    jobs = []
    for tokens in sizes:
        jobs.append(rig.start(rig.submit(tokens)))
        rig.now += 0.01
    return rig, jobs, rig.add("decode-1", "decode")


@pytest.mark.parametrize(("order", "expected"), [("shortest", 1), ("longest", 2), ("latest", 3), ("waiting", 0)])
def test_just_enough_requests_move_in_the_chosen_order_and_only_once(order, expected):
    rig, jobs, _ = crowded(order=order)
    jobs[0].generated = 0

    assert rig.scheduler.rebalance() == [jobs[expected]]
    assert rig.scheduler.rebalance() == []


def test_nothing_moves_when_disabled_under_the_threshold_unmovable_or_with_nowhere_to_go():
    assert crowded(enabled=False)[0].scheduler.rebalance() == []
    assert crowded(threshold=0.95)[0].scheduler.rebalance() == []

    rig, jobs, _ = crowded()
    for job in jobs:
        job.migratable = False
    assert rig.scheduler.rebalance() == []

    rig, _, other = crowded()
    rig.scrape(other, running=5, kv_usage=0.85)
    assert rig.scheduler.rebalance() == []


def test_no_more_than_the_concurrency_limit_move_at_a_time():
    rig, _, _ = crowded([3100] * 30, threshold=0.6, concurrency=3)
    moving = rig.scheduler.rebalance()
    assert (len(moving), rig.scheduler.rebalance()) == (3, [])

    rig.scheduler.finish(moving[0], False)
    assert len(rig.scheduler.rebalance()) == 1


def test_room_is_made_for_a_large_request_that_fits_nowhere():
    rig = Rig(1, 2, capacity=100_000, disaggregate="always", rebalance={"enabled": True})
    for _ in range(12):
        rig.start(rig.submit(10_000))
    large = rig.submit(42_000)
    assert large.placement is None

    for job in rig.scheduler.rebalance():
        assert rig.scheduler.place_migration(Job(job.tokens), job.placement.decode)
        rig.scheduler.finish(job, False)
    assert large.placement


def test_a_moving_request_goes_to_another_decode_engine_of_its_revision_that_has_room():
    rig = Rig(1, 3, capacity=100_000)
    source, full, free = rig.decode
    rig.add("decode-new", "decode", revision="new")
    rig.scrape(full, running=3, kv_usage=0.9)

    assert rig.scheduler.place_migration(Job(60_000), source) == Placement(source, free)
    assert rig.scheduler.place_migration(Job(60_000), source) is None
