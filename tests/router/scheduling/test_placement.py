"""What holds under every policy."""

import pytest

from baton_core.pool.scheduling import Objectives, Scheduling
from baton_router.scheduling import Job, Placement, QueueFull
from tests.router.scheduling.rig import POLICIES, Rig

every_policy = pytest.mark.parametrize("policy", POLICIES)


@every_policy
def test_a_missing_role_means_serving_whole(policy):
    without_prefill, without_decode = Rig(0, 1, policy=policy), Rig(1, 0, policy=policy)

    assert without_prefill.serve() == Placement(None, without_prefill.decode[0], "no-prefill")
    assert without_decode.serve() == Placement(None, without_decode.prefill[0], "no-decode")


@every_policy
def test_disaggregate_and_a_jobs_own_reason_are_honoured(policy):
    never, always = Rig(1, 1, policy=policy, disaggregate="never"), Rig(1, 1, policy=policy, disaggregate="always")

    assert never.serve() == Placement(None, never.decode[0], "disabled")
    assert {always.serve(prefix="same", seconds=0.1) for _ in range(3)} == {Placement(*always.scheduler.engines)}
    assert always.serve(whole_reason="several-choices") == Placement(None, always.decode[0], "several-choices")


@every_policy
def test_engines_pair_only_within_a_revision(policy):
    rig = Rig(1, 1, policy=policy, disaggregate="always")
    new = rig.add("decode-new", "decode", revision="new")
    assert {rig.serve() for _ in range(20)} == {
        Placement(rig.prefill[0], rig.decode[0]),
        Placement(None, new, "no-prefill"),
    }

    new_prefill = rig.add("prefill-new", "prefill", revision="new")
    assert {rig.serve(revision="new") for _ in range(5)} == {Placement(new_prefill, new)}


@every_policy
def test_an_avoided_engine_is_used_only_when_there_is_no_other(policy):
    rig = Rig(policy=policy, disaggregate="always")
    avoid = {rig.prefill[0], rig.decode[0]}

    assert {rig.serve(avoid=avoid) for _ in range(8)} == {Placement(rig.prefill[1], rig.decode[1])}
    assert rig.serve(avoid=set(rig.scheduler.engines)).decode in rig.decode


@every_policy
def test_a_failing_pair_is_avoided_for_a_while(policy):
    rig = Rig(1, 1, policy=policy, disaggregate="always")
    rig.scheduler.avoid_pair(rig.prefill[0], rig.decode[0], 10)
    assert rig.serve().reason == "failing-pair"

    rig.wait(11)
    assert rig.serve().prefill is rig.prefill[0]


@every_policy
def test_a_sidecar_keeps_to_its_own_decode_engine_and_the_hinted_prefill_engine(policy):
    rig = Rig(policy=policy)
    own = rig.add("decode-own", "decode", local=True)
    jobs = [rig.start(rig.submit(100, prefill_hint=rig.prefill[1])) for _ in range(10)]

    assert {job.placement for job in jobs} == {Placement(rig.prefill[1], own)}


@every_policy
def test_jobs_wait_for_an_engine_in_a_bounded_queue_ordered_by_priority(policy):
    rig, order = Rig(0, 0, policy=policy, max_queue=4), []
    jobs = [rig.submit(priority=n, on_placed=lambda _, n=n: order.append(n)) for n in (5, -1, 0, 2)]
    with pytest.raises(QueueFull, match="maxQueue"):
        rig.submit()
    retry = rig.submit(arrived_at=rig.now - 1)
    for job in (jobs[2], retry):
        rig.scheduler.finish(job, False)

    rig.add("decode-0", "decode")
    assert (order, rig.scheduler.queued) == ([-1, 2, 5], 0)


@every_policy
def test_jobs_for_a_revision_that_has_gone_do_not_block_the_rest(policy):
    rig = Rig(policy=policy)
    stuck = [rig.submit(100, revision="gone") for _ in range(100)]

    assert rig.submit().placement
    assert rig.scheduler.queued == len(stuck)


@every_policy
def test_explaining_names_the_candidates_and_changes_nothing(policy):
    rig, twin = Rig(policy=policy), Rig(policy=policy)
    explanation = rig.scheduler.explain(Job(4096))

    assert [each["name"] for each in explanation["candidates"]] == ["prefill-0", "prefill-1", "decode-0", "decode-1"]
    assert all(each["score"] is not None and each["in_flight"] == 0 for each in explanation["candidates"])
    for placement in (rig.submit().placement, twin.submit().placement):
        assert (placement.prefill.name, placement.decode.name) == (explanation["prefill"], explanation["decode"])


def test_a_callback_may_call_the_scheduler_again():
    rig = Rig(0, 0)
    second = Job(100, on_placed=lambda _: pytest.fail("a finished job was told to start"))
    first = rig.submit(50, on_placed=lambda _: rig.scheduler.finish(second, False))
    rig.scheduler.submit(second)
    engine = rig.add("decode-0", "decode")

    assert list(engine.jobs) == [first]


def test_the_policy_can_change_while_jobs_run():
    rig = Rig()
    job = rig.submit()
    rig.scheduler.configure(Scheduling(policy="round-robin", disaggregate="never"), Objectives())

    assert rig.serve().reason == "disabled"
    rig.scheduler.finish(job, True)
    assert not any(engine.in_flight for engine in rig.scheduler.engines)
