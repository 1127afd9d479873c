"""One simulated run of the benchmark's pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton_core.demand import Demand, add_up
from baton_core.pool.names import Role
from baton_core.pool.scheduling import Objectives
from baton_core.pool.spec import InferencePool
from baton_lab.autoscaled import AutoscalingController
from baton_lab.results import Record, summarize
from baton_lab.simulator import SimulatedRun, simulate
from baton_lab.timing import load_profile
from baton_lab.workloads import Request
from baton_operator.autoscaling.snapshot import EngineView
from benchmarks.scenarios import pool_of

OBJECTIVES = Objectives.model_validate({"ttft": "2s", "tpot": "80ms"})
_PROFILE = "h100-llama-70b"
_STARTUP_SECONDS = 120


@dataclass(frozen=True)
class Trial:
    attainment: float  # zero if the run was given up
    run: SimulatedRun


def fixed(requests: Sequence[Request], prefill: int, decode: int, give_up_below: float = 0) -> Trial:
    return _run(requests, {"prefill": {"replicas": prefill}, "decode": {"replicas": decode}}, give_up_below)


def autoscaled(requests: Sequence[Request], settings: Mapping[str, Any], give_up_below: float = 0) -> Trial:
    """Starts from one engine of each role."""
    return _run(requests, {"autoscaling": {"maxReplicas": 16, **settings}}, give_up_below)


def prefill_demand(requests: Sequence[Request], prefill: int, routers: int) -> float:
    """The seconds of prompt work that this many routers report in all, in front of a fixed pool."""
    meter = _Meter()
    pool = _pool({"prefill": {"replicas": prefill}, "decode": {"replicas": 2}})
    simulate(pool, requests, load_profile(_PROFILE), routers=routers, controller=meter)
    return meter.demand.prefill_seconds


class _Meter:
    """A controller that only reads."""

    interval_seconds = 10.0
    demand = Demand()

    def __call__(self, now: float, demands: list[Demand], engines: list[EngineView]) -> Mapping[Role, int]:
        self.demand = add_up(demands)
        return {}


def _pool(spec: Mapping[str, Any]) -> InferencePool:
    return pool_of({"model": {"name": "llama-70b"}, "objectives": OBJECTIVES, **spec})


def _run(requests: Sequence[Request], spec: Mapping[str, Any], give_up_below: float) -> Trial:
    pool = _pool(spec)
    controller = AutoscalingController(pool.spec) if pool.spec.autoscaling else None
    misses = 0

    def hopeless(record: Record) -> bool:
        nonlocal misses
        if not record.meets(OBJECTIVES):
            misses += 1
        return misses > (1 - give_up_below) * len(requests)

    run = simulate(
        pool,
        requests,
        load_profile(_PROFILE),
        controller=controller,
        startup_seconds=_STARTUP_SECONDS,
        give_up=hopeless,
    )
    attainment = 0 if run.gave_up else summarize(run.records, OBJECTIVES).attainment
    return Trial(attainment, run)
