"""Searches the simulator for the deployment that serves a workload best."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from baton_core.errors import BatonError, InputError
from baton_core.pool.scheduling import Objectives
from baton_lab.planner.candidate import TOPOLOGIES, Candidate, Topology
from baton_lab.planner.closed_loop import ClosedLoopSearch
from baton_lab.planner.open_loop import OpenLoopSearch
from baton_lab.planner.search import MOST_ENGINES, Search, fewest_engines
from baton_lab.progress import Progress
from baton_lab.timing import Profile
from baton_lab.workloads import Workload

__all__ = ["MOST_ENGINES", "TOPOLOGIES", "Candidate", "Plan", "Topology", "plan"]

WORTHWHILE_GAIN = 1.05  # any less is within the search's error, and no reason to run a more complex pool


@dataclass(frozen=True)
class Plan:
    best: Candidate
    rival: Candidate | None  # the best of the other topology
    candidates: list[Candidate]
    users: int | None = None  # if so, the candidates' rates are their goodput with so many


def plan(
    workload: Workload,
    objectives: Objectives,
    profiles: Sequence[Profile],
    *,
    gpus: int | None = None,
    rate: float | None = None,
    users: int | None = None,
    topologies: Sequence[Topology] = TOPOLOGIES,
    kv_offload: str | None = None,
    progress: Progress | None = None,
) -> Plan:
    """The most traffic that `gpus` can serve, or else the fewest GPUs that serve `rate` or `users`.

    With both `gpus` and `users`, it is the most goodput that those GPUs give those users.
    """
    if gpus:
        _check_budget(gpus, profiles, topologies)
    if users:
        workload = workload.changed(concurrency=users)
    kind = ClosedLoopSearch if users else OpenLoopSearch
    searches: list[Search] = [
        kind(workload, objectives, profile, kv_offload, progress or Progress()) for profile in profiles
    ]
    merit: Callable[[Candidate], Any] = _discounted_rate if gpus else _fewest_gpus_then_rate
    finalists: dict[Topology, Candidate] = {}
    for topology in topologies:
        if gpus:
            found = [search.best_of(gpus // search.profile.gpus, topology) for search in searches]
        else:
            found = [search.smallest(topology, rate or 0) for search in searches]
        serving = [candidate for candidate in found if candidate and candidate.rate]
        if serving:
            finalists[topology] = max(serving, key=merit)
    if not finalists:
        raise BatonError(f"no deployment meets the objectives. {searches[0].obstacle()}")
    best, *others = sorted(finalists.values(), key=merit, reverse=True)
    tried = [candidate for search in searches for _, candidate in sorted(search.tried.items())]
    return Plan(best, others[0] if others else None, tried, users)


def _discounted_rate(candidate: Candidate) -> float:
    return candidate.rate / WORTHWHILE_GAIN if candidate.prefill else candidate.rate


def _fewest_gpus_then_rate(candidate: Candidate) -> tuple[int, float]:
    return -candidate.gpus, _discounted_rate(candidate)


def _check_budget(gpus: int, profiles: Sequence[Profile], topologies: Iterable[Topology]) -> None:
    smallest = min(profile.gpus for profile in profiles)
    needed = smallest * min(map(fewest_engines, topologies))
    if gpus < needed:
        raise InputError(f"--gpus: the smallest deployment of this kind needs {needed} GPUs")
    if gpus // smallest > MOST_ENGINES:
        raise InputError(f"--gpus: a plan has at most {MOST_ENGINES} engines. Plan a part of the pool, and repeat it.")
