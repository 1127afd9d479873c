"""The scheduler against more requests than its engines can serve, in the simulator."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from baton_core.pool.spec import InferencePool
from baton_lab.simulator import simulate
from baton_lab.timing import load_profile
from baton_lab.workloads import Request
from baton_lab.workloads.arrivals import closed_loop
from baton_router.scheduling import Overdue
from tests.router.scheduling.rig import Rig

PROFILE = load_profile("h100-llama-70b")
# Each runs out of something else first. The rate is about the most that it keeps on time.
POOLS = {
    "prefill": ({"prefill": {"replicas": 1}, "decode": {"replicas": 1}}, 4000, 20, 2.5),
    "decode speed": ({"prefill": {"replicas": 1}, "decode": {"replicas": 1}}, 600, 400, 5),
    "interference": ({"topology": "Aggregated", "decode": {"replicas": 2}}, 1500, 100, 6.5),
    "sequences": ({"topology": "Aggregated", "decode": {"replicas": 1, "maxSequences": 32}}, 300, 100, 6.5),
}
each_pool = pytest.mark.parametrize("name", POOLS)


def play(name, requests, **router):
    spec = {
        "model": {"name": "m"},
        "objectives": {"ttft": "2s", "tpot": "80ms"},
        "router": {"queueTimeout": "30s"} | router,
    }
    pool = InferencePool.model_validate({"metadata": {"name": "p"}, "spec": spec | POOLS[name][0]})
    return simulate(pool, requests, PROFILE).records, pool.spec.objectives


def arrivals(name, *phases):
    """Each phase is so many seconds at a multiple of the pool's rate."""
    _, input_tokens, output_tokens, rate = POOLS[name]
    rng, requests, start = random.Random(0), [], 0
    for seconds, load in phases:
        for number in range(round(seconds * load * rate)):
            at = start + (number + rng.random()) / (load * rate)
            requests.append(Request(at, input_tokens, round(output_tokens * rng.uniform(0.5, 1.5))))
        start += seconds
    return requests


def within(records, start, end):
    return [record for record in records if start <= record.arrived_at < end]


@each_pool
@pytest.mark.parametrize("load", [2, 5])
def test_goodput_holds_through_a_peak_and_the_pool_is_well_soon_after(name, load):
    records, objectives = play(name, arrivals(name, (20, 0.7), (60, load), (30, 0.7)))

    assert sum(record.meets(objectives) for record in within(records, 20, 80)) >= 0.8 * 60 * POOLS[name][3]
    after = within(records, 85, 110)
    assert sum(record.meets(objectives) for record in after) >= 0.9 * len(after)
    assert all(record.ok for record in after)


@each_pool
def test_a_router_that_starts_in_a_peak_finds_its_feet(name):
    records, objectives = play(name, arrivals(name, (70, 5)))

    assert sum(record.meets(objectives) for record in within(records, 40, 70)) >= 0.8 * 30 * POOLS[name][3]


@each_pool
@pytest.mark.parametrize("peak", [(20, 2), (5, 5), (60, 1.25)])
def test_nobody_is_refused_while_everybody_can_be_served_in_time(name, peak):
    records, _ = play(name, arrivals(name, (20, 0.7), peak, (30, 0.7)))

    assert Counter(record.error for record in records) == {None: len(records)}


@each_pool
def test_once_somebody_must_be_refused_refusals_come_early(name):
    records, objectives = play(name, arrivals(name, (20, 0.7), (60, 5)))

    refused = [record for record in within(records, 50, 80) if not record.ok]
    assert {record.error for record in refused} == {Overdue.OVERLOADED.value}
    assert max(record.e2e_seconds for record in refused) < objectives.ttft


@each_pool
@pytest.mark.parametrize("wait_share", [0.2, 0.8])
def test_a_closed_loop_of_a_thousand_clients_loses_nothing(name, wait_share):
    timeout = f"{1000 / POOLS[name][3] / wait_share:.0f}s"
    requests = closed_loop(arrivals(name, (2000 / POOLS[name][3], 1)), 1000)
    records, _ = play(name, requests, queueTimeout=timeout, scrapeInterval="2s")

    assert Counter(record.error for record in records) == {None: len(records)}


def batch_job(clients, output_tokens, *, engines=2, start_seconds=0, timeout="5m", **options):
    """On default objectives, within which this model's batches can be only half as efficient as they could be."""
    rng = random.Random(0)
    requests = [Request(0, 200, round(output_tokens * rng.uniform(0.5, 1.5))) for _ in range(3 * clients)]
    requests = closed_loop(requests, clients)
    requests[:clients] = [replace(first, at=start_seconds * n / clients) for n, first in enumerate(requests[:clients])]
    spec = {"model": {"name": "m"}, "topology": "Aggregated", "decode": {"replicas": engines}}
    pool = InferencePool.model_validate(
        {"metadata": {"name": "p"}, "spec": spec | {"router": {"queueTimeout": timeout}}}
    )
    return simulate(pool, requests, PROFILE, **options).records


class ScaleDown:
    interval_seconds = 1.0

    def __call__(self, now, demands, engines):
        return {"decode": 4 if now < 40 else 2}


@pytest.mark.parametrize(
    "job",
    [
        {"clients": 1000, "output_tokens": 1000, "start_seconds": 60},
        {"clients": 400, "output_tokens": 1000, "start_seconds": 20, "timeout": "30s"},
        {"clients": 1000, "output_tokens": 300, "routers": 2},
        {"clients": 600, "output_tokens": 300, "engines": 4, "timeout": "30s", "controller": ScaleDown()},
    ],
    ids=["gradual start", "gradual start and short timeout", "two routers", "drain"],
)
def test_a_batch_job_is_not_taken_for_an_overload(job):
    assert {record.error for record in batch_job(**job)} == {None}


def test_a_batch_job_fills_its_engines_past_the_tpot_objective():
    records = batch_job(256, 300, engines=1)

    # Within the objective the engine serves 3.5 requests a second, and with no limit nearly 7.
    assert len(records) / max(record.finished_at for record in records) > 5.5


def test_the_end_of_a_burst_that_is_far_too_large_is_refused_before_its_deadline():
    records, _ = play("prefill", arrivals("prefill", (20, 0.7), (0.1, 4000)))

    early = [record for record in records if record.error == Overdue.OVERLOADED.value and record.e2e_seconds < 20]
    assert len(early) > 700
    assert sum(record.ok for record in within(records, 20, 21)) >= 70


def test_a_full_queue_does_not_make_those_who_get_in_late():
    records, objectives = play("prefill", arrivals("prefill", (20, 0.7), (60, 5)), queueTimeout="5m", maxQueue=50)

    assert sum(record.meets(objectives) for record in within(records, 40, 80)) >= 0.8 * 40 * POOLS["prefill"][3]


class OneAtATime(Rig):
    """A pool with room for one job, which takes a tenth of a second."""

    def __init__(self):
        super().__init__(0, 1, capacity=1000, queue_timeout="30s")
        self.refusals = []

    def offer(self, seconds, *each_tenth):
        """Each of `each_tenth` has the fields of a job that comes that often."""
        for _ in range(round(seconds * 10)):
            for fields in each_tenth:
                self.submit(600, **fields)
            self.wait(0.1)
            for job in list(self.decode[0].jobs):
                self.scheduler.finish(job, True)
            for job, reason in self.scheduler.overdue():
                self.refusals.append((job, reason, self.scheduler.retry_after(job)))
                self.scheduler.finish(job, False)


def test_retry_after_spreads_the_refused_over_the_time_that_the_pool_needs_for_them():
    rig = OneAtATime()
    while not rig.refusals:
        rig.offer(0.1, {}, {}, {})

    waits = [seconds for _, _, seconds in rig.refusals]
    assert waits == sorted(waits)
    assert waits[0] == 1
    assert waits[99] == pytest.approx(10, abs=1)


@pytest.mark.parametrize(("queue_timeout", "longest"), [("4s", 4), ("5m", 60)])
def test_retry_after_keeps_to_its_limit_when_the_clock_loses_precision(queue_timeout, longest):
    rig = Rig(queue_timeout=queue_timeout)
    job = rig.submit()
    waits = []
    for hundredths in range(300):
        rig.now = 4093 + hundredths / 100  # floats are twice as far apart from 4,096 on
        waits.append(rig.scheduler.retry_after(job))
    assert max(waits) == longest


def test_an_overload_refuses_only_the_lowest_priority_and_never_a_retry():
    rig = OneAtATime()
    rig.offer(20, {"priority": 1}, {"priority": 1}, {"priority": 1})
    spared = [rig.submit(600, priority=0) for _ in range(40)] + [rig.submit(600, priority=1, arrived_at=rig.now - 9)]
    rig.offer(10, {"priority": 1}, {"priority": 1}, {"priority": 1})

    assert {reason for _, reason, _ in rig.refusals} == {Overdue.OVERLOADED}
    assert all(job.placement for job in spared)


def test_clients_that_retry_cannot_keep_an_overload_going():
    rig = OneAtATime()
    rig.offer(20, {}, {}, {})
    for _ in range(1200):
        rig.refusals.clear()
        rig.offer(0.1, *[{}] * (100 - rig.scheduler.queued))
    rig.offer(10, {})

    assert not rig.refusals
