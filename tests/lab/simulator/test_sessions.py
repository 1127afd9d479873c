"""The production scheduler under simulated users whose sessions come back, on two engines with small caches."""

from functools import cache
from typing import NamedTuple

import pytest

from baton_core.demand import Demand, add_up
from baton_core.pool.spec import InferencePool
from baton_lab.autoscaled import AutoscalingController
from baton_lab.results import Summary, summarize
from baton_lab.simulator import simulate
from baton_lab.timing import load_profile
from baton_lab.workloads import Workload
from benchmarks.scenarios import SMALL_SESSIONS, served_within

FULL_SIZE = load_profile("h200-llama-8b")
# Prompts are slow for their length, so that a lost history costs as much as a long one's.
STEP = FULL_SIZE.step.model_copy(update={"base_ms": 10.0, "prefill_token_ms": 0.11})
PROFILE = FULL_SIZE.model_copy(update={"kv_tokens": 60_000, "step": STEP})
SECONDS = 120
QUEUE_TIMEOUT_SECONDS = 60
FEW_USERS = 6
USERS_THAT_FILL_THE_CACHES = 14
MANY_USERS = 32
SESSIONS = SMALL_SESSIONS.changed(duration=f"{SECONDS}s")


class Outcome(NamedTuple):
    turns: int  # that ended before the time was up
    summary: Summary
    demands: list[Demand]  # one for each second

    @property
    def most_paused(self):
        return max(demand.paused_sessions for demand in self.demands)


class Onlooker:
    interval_seconds = 1

    def __init__(self):
        self.demands = []

    def __call__(self, now, demands, engines):
        self.demands.append(add_up(demands))


def pool(router=None, **spec):
    spec = {
        "model": {"name": "m"},
        "topology": "Aggregated",
        "decode": {"replicas": 2},
        "objectives": {"ttft": "1s", "tpot": "50ms"},
        "router": {"queueTimeout": f"{QUEUE_TIMEOUT_SECONDS}s", **(router or {})},
        **spec,
    }
    return InferencePool.model_validate({"metadata": {"name": "x"}, "spec": spec})


@cache
def play(users, *, policy="latency", routers=1, offload=None, **workload):
    engine = {"kvOffload": {"memory": offload}} if offload else {}
    played = pool({"policy": policy, "replicas": routers}, engine=engine)
    onlooker = Onlooker()
    run = simulate(played, SESSIONS.changed(concurrency=users, **workload).build(), PROFILE, controller=onlooker)
    turns = len(served_within(run, SECONDS))
    return Outcome(turns, summarize(run.records, played.spec.objectives), onlooker.demands)


def test_nothing_is_paused_while_the_caches_hold_every_session():
    assert play(FEW_USERS).most_paused == 0


def test_nothing_is_paused_when_requests_do_not_come_back():
    outcome = play(MANY_USERS, turns=1)

    assert outcome.most_paused == 0
    assert max(demand.session_engines for demand in outcome.demands) == 0


def test_throughput_stays_level_where_sticky_collapses():
    full = play(USERS_THAT_FILL_THE_CACHES).turns

    assert play(MANY_USERS).turns > 0.9 * full
    assert play(MANY_USERS, policy="sticky").turns < 0.5 * full


def test_throughput_stays_level_with_sessions_of_a_coding_agents_shape():
    def turns(policy):
        played = pool({"policy": policy, "queueTimeout": "30m"}, objectives={"ttft": "10s", "tpot": "50ms"})
        requests = Workload().changed(preset="coding-agent", concurrency=48, duration="15m").build()
        return len(served_within(simulate(played, requests, FULL_SIZE), 900))

    assert turns("latency") > 1.4 * turns("sticky")


@pytest.mark.parametrize("routers", [1, 2])
def test_every_turn_is_served_soon_after_half_of_the_queue_timeout_at_the_latest(routers):
    """Each user always has a turn coming, so nobody can have been left out."""
    outcome = play(MANY_USERS, routers=routers)

    assert outcome.most_paused > MANY_USERS / 3
    assert outcome.summary.failed == 0
    assert outcome.summary.ttft_seconds.max < 0.6 * QUEUE_TIMEOUT_SECONDS


def test_two_routers_that_share_nothing_also_avoid_the_collapse():
    sticky = play(MANY_USERS, policy="sticky", routers=2)
    latency = play(MANY_USERS, routers=2)

    assert latency.turns > 1.2 * sticky.turns
    assert latency.summary.attainment > sticky.summary.attainment + 0.2


def test_more_sessions_fit_with_a_tier_in_cpu_memory():
    outcome = play(MANY_USERS, offload="32Gi")

    assert outcome.most_paused == 0
    assert outcome.turns > 1.5 * play(MANY_USERS).turns


def test_demand_shows_the_engines_with_which_no_session_would_be_paused():
    demand = play(MANY_USERS).demands[SECONDS // 2]

    assert demand.paused_sessions > 0
    assert demand.active_requests > demand.paused_sessions
    assert 4 < demand.session_engines < 7  # 32 histories of 7,500 tokens, and room for 45,000 on each engine


@pytest.mark.parametrize("policy", ["demand", "queue", "thresholds"])
def test_the_autoscaler_adds_engines_for_paused_sessions(policy):
    scaled = pool(autoscaling={"policy": policy, "interval": "2s", "minReplicas": 2, "maxReplicas": 8})
    requests = SESSIONS.changed(concurrency=MANY_USERS, duration="60s").build()
    run = simulate(scaled, requests, PROFILE, controller=AutoscalingController(scaled.spec), startup_seconds=5)
    settled = [record for record in run.records if record.arrived_at > 45]

    assert max(size["decode"] for _, size in run.sizes) >= 5
    assert summarize(settled, scaled.spec.objectives).attainment > 0.9


def over_a_link(gigabytes_per_second, disaggregate):
    split = pool({"disaggregate": disaggregate}, topology="Disaggregated", prefill={"replicas": 2})
    requests = Workload().changed(input_tokens="2000-14000", output_tokens=200, rate=2, requests=120).build()
    profile = FULL_SIZE.model_copy(update={"transfer_gigabytes_per_second": gigabytes_per_second})
    return simulate(split, requests, profile)


def test_a_slow_link_leads_to_serving_whole():
    assert over_a_link(1, "auto").served_whole["slow-link"] > 90
    assert over_a_link(25, "auto").served_whole["slow-link"] == 0


def test_a_slow_link_is_still_used_when_the_pool_must_always_split():
    assert over_a_link(1, "always").handoff_share == 1
