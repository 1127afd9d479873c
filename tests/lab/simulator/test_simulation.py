from typing import get_args

import pytest

from baton_core.errors import InputError
from baton_core.pool.scheduling import PolicyName
from baton_core.pool.spec import InferencePool
from baton_lab.results import summarize
from baton_lab.simulator import simulate
from baton_lab.timing import load_profile
from baton_lab.workloads import Request, Workload, timed_loop
from baton_router.scheduling import Scheduler
from benchmarks.scenarios import BASELINES, CONDITIONAL_BASELINES

H200 = load_profile()


def pool(prefill=1, decode=1, objectives=None, model=None, **router):
    spec = {"model": {"name": "m", **(model or {})}, "decode": {"replicas": decode}, "router": router}
    spec |= {"prefill": {"replicas": prefill}} if prefill is not None else {"topology": "Aggregated"}
    return InferencePool.model_validate({"metadata": {"name": "p"}, "spec": spec | {"objectives": objectives or {}}})


def workload(**fields):
    return Workload().changed(**fields).build()


class Script:
    """A controller that asks for given sizes at given times."""

    interval_seconds = 1.0

    def __init__(self, sizes):
        self.sizes, self.seen = sizes, {}

    def __call__(self, now, demands, engines):
        self.seen[now] = {engine.id: engine.state for engine in engines}
        return self.sizes.get(now)


def test_a_lone_request_takes_the_profiles_times():
    (record,) = simulate(pool(), [Request(5.0, 8000, 101)], H200).records

    handoff = H200.request_ms / 1000 + H200.transfer_seconds(8000) + H200.step.seconds(1, 8000)
    assert record.ttft_seconds == pytest.approx(H200.prefill_seconds(8000) + handoff, rel=0.01)
    assert record.tpot_seconds == pytest.approx(H200.step.seconds(0, 0, 1, 8050), rel=0.01)
    assert (record.arrived_at, record.prefill, record.decode) == (5.0, "prefill-0", "decode-0")


def test_a_timed_loop_records_the_requests_that_started_and_repeats_none_from_the_cache():
    session = workload(input_tokens=2048, prefix_tokens=512, output_tokens=100, requests=1)
    records = simulate(pool(None), timed_loop(session, 1, 3), H200).records

    assert all(record.ok for record in records)
    assert records[-1].arrived_at < 3 <= records[-1].finished_at
    assert {record.cached_tokens for record in records[1:]} == {512}


def test_a_timed_loop_ends_when_every_request_is_refused():
    records = simulate(pool(model={"maxLength": 100}), workload(concurrency=2, duration="3s"), H200).records
    assert [record.ok for record in records] == [False] * 6


def test_a_seed_gives_the_same_run_and_every_token_is_generated_once():
    requests = workload(preset="agent", requests=150, rate=40)
    first, again, other = (simulate(pool(2, 2, replicas=2), requests, H200, seed=seed) for seed in (1, 1, 2))

    assert first == again != other
    handoffs = len(requests) - first.served_whole.total()
    assert sum(e.generated_tokens for e in first.engines) == sum(r.output_tokens for r in requests) + handoffs


def test_the_scheduler_is_told_neither_the_true_prompt_length_nor_the_output_length(monkeypatch):
    jobs, submit = [], Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda self, job: (jobs.append(job), submit(self, job)))
    simulate(pool(), workload(requests=50), H200)

    assert {job.max_tokens for job in jobs} == {None}
    assert len({job.prompt_tokens for job in jobs}) > 30


def test_a_turn_follows_the_last_and_finds_its_reply_cached():
    requests = workload(turns=2, requests=2, input_tokens=2048, output_tokens=1025, pause="2s")
    first, second = simulate(pool(None, 1), requests, H200).records

    assert second.arrived_at == pytest.approx(first.finished_at + requests[1].at)
    assert second.cached_tokens == 3072


def test_a_closed_loop_keeps_its_users_busy():
    records = simulate(pool(), workload(concurrency=3, requests=30), H200).records

    assert {sum(o.arrived_at <= r.arrived_at < o.finished_at for o in records) for r in records} == {3}


def test_requests_that_the_pool_would_refuse_are_failures():
    flood = [Request(n / 1000 + 1, 60_000, 5) for n in range(8)]
    limits = pool(model={"maxLength": 70_000}, maxQueue=4, queueTimeout="4s", disaggregate="always")
    run = simulate(limits, [Request(0, 1000, 1), Request(0, 80_000, 1), *flood], H200)

    errors = " ".join(summarize(run.records, limits.spec.objectives).errors)
    assert all(cause in errors for cause in ("70,000 tokens", "maxQueue", "queueTimeout"))


def test_a_pool_with_no_engines_is_refused():
    with pytest.raises(InputError, match="no engines"):
        simulate(pool(0, 0), workload(), H200)


def test_added_engines_start_late_and_a_drained_one_moves_its_streams():
    script = Script({1.0: {"decode": 2}, 12.0: {"decode": 1}})
    requests = [Request(7.0 + n / 10, 2000, 3000) for n in range(10)]
    run = simulate(pool(), requests, H200, controller=script, startup_seconds=5)

    assert (script.seen[5.0]["decode-1"], script.seen[7.0]["decode-1"]) == ("starting", "ready")
    assert run.migrations == 5
    assert {(record.ok, record.decode) for record in run.records} == {(True, "decode-0")}
    assert [size["decode"] for _, size in run.sizes] == [1, 2, 1]
    gone_at, ended_at = run.sizes[-1][0], max(record.finished_at for record in run.records)
    assert 12 < gone_at < 15
    assert run.gpu_hours * 3600 == pytest.approx(2 * ended_at + gone_at - 1)


@pytest.mark.parametrize("order", ["shortest", "longest", "latest"])
def test_rebalancing_spares_preemptions_when_the_long_replies_land_together(order):
    requests = [Request(n / 10, 2000, 50 if n % 2 else 4000) for n in range(8)]
    small = H200.model_copy(update={"kv_tokens": 20_000})
    off, on = (
        simulate(pool(1, 2, policy="round-robin", rebalance={"enabled": enabled, "order": order}), requests, small)
        for enabled in (False, True)
    )

    assert sum(engine.preemptions for engine in off.engines) > 0 == off.migrations
    assert sum(engine.preemptions for engine in on.engines) == 0 < on.migrations
    assert all(record.ok for record in on.records)


def test_requests_that_wait_in_a_full_engine_can_move():
    requests = [Request(n / 10, 100, 5) if n % 2 else Request(n / 10, 8000, 1000) for n in range(6)]
    moving = pool(1, 2, policy="round-robin", rebalance={"enabled": True, "order": "waiting"})
    run = simulate(moving, requests, H200.model_copy(update={"kv_tokens": 20_000}))

    assert run.migrations == 1
    assert all(record.ok for record in run.records)


def attainment(requests, prefill, decode, **router):
    tested = pool(prefill, decode, {"ttft": "500ms"}, **router)
    return summarize(simulate(tested, requests, H200).records, tested.spec.objectives).attainment


def attainment_at_best_split(requests, engines, policy):
    modes = ("auto", "always") if policy in CONDITIONAL_BASELINES else ("auto",)
    return max(
        attainment(requests, prefill, engines - prefill, policy=policy, disaggregate=mode)
        for prefill in range(1, engines)
        for mode in modes
    )


def test_every_other_policy_is_a_baseline():
    assert {"latency", *BASELINES} == set(get_args(PolicyName))


@pytest.mark.parametrize(
    ("traffic", "engines", "allowed_shortfall"),
    [
        # The best baseline is aggregated in both. It is a point ahead of `latency` in the first, and 7 in the second.
        pytest.param({"preset": "agent", "turns": "3-6", "rate": 320}, 3, 0.03, id="agent conversations"),
        pytest.param({"input_tokens": "1000-9000", "rate": 40}, 4, 0.10, id="unshared prompts past capacity"),
    ],
)
def test_latency_leads_on_split_pools_and_stays_near_the_best_aggregated_baseline(traffic, engines, allowed_shortfall):
    requests = workload(requests=300, **traffic)
    split = {policy: attainment_at_best_split(requests, engines, policy) for policy in ("latency", *BASELINES)}
    aggregated = {policy: attainment(requests, None, engines, policy=policy) for policy in split}
    best_split_baseline = max(split[policy] for policy in BASELINES)
    best_baseline = max(best_split_baseline, *(aggregated[policy] for policy in BASELINES))

    assert best_baseline < 1, "the load is too light to tell the policies apart"
    assert split["latency"] > best_split_baseline
    assert max(split["latency"], aggregated["latency"]) >= best_baseline - allowed_shortfall


def test_on_an_even_split_under_light_agent_load_no_baseline_meets_more_objectives_than_latency():
    requests = workload(preset="agent", requests=300, rate=80, turns="3-6")
    met = {policy: attainment(requests, 2, 2, policy=policy) for policy in ("latency", *BASELINES)}

    assert met["latency"] == max(met.values())
    assert met["latency"] > max(met["kv-cost"], met["queue-depth"])
