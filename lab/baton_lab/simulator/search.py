"""Finds a pool's capacity by playing its workload faster and slower."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton_core.pool.scheduling import Objectives
from baton_core.pool.spec import InferencePool
from baton_lab.results import CAPACITY_ATTAINMENT, CAPACITY_TAIL_FACTOR, Record, Summary, summarize
from baton_lab.simulator.run import SimulatedRun
from baton_lab.simulator.simulation import simulate
from baton_lab.timing import Profile
from baton_lab.workloads import Request, at_rate

_WIDEST_RATIO = 200  # how far from its first guess the search goes
_MAX_STEP_RATIO = 4  # between one rate and the next
_MIN_SERVED_SHARE = 0.6  # below this share of the offered rate, most of a run comes after its last arrival


class Capacity(NamedTuple):
    rate: float
    """Requests per second."""
    run: SimulatedRun
    summary: Summary


def capacity(
    pool: InferencePool,
    requests: Sequence[Request],
    profile: Profile,
    *,
    seed: int = 0,
    routers: int | None = None,
    at_least: float | None = None,
    guess: float | None = None,
    tolerance: float = 0.02,
    on_attempt: Callable[[float], object] = lambda rate: None,
) -> Capacity | None:
    """The highest rate that is `Summary.within_capacity`, to within `tolerance`, and the run at that rate.

    None means that no rate is. When choosing among pools, pass the best rate so far as `at_least`: a pool that cannot
    reach it then costs one short run, and gives None.
    """

    def attempt(rate: float) -> Capacity | None:
        on_attempt(rate)
        run = simulate(
            pool,
            at_rate(requests, rate),
            profile,
            seed=seed,
            routers=routers,
            give_up=_EarlyStop(pool.spec.objectives, len(requests)),
        )
        if run.gave_up:
            return None
        summary = summarize(run.records, pool.spec.objectives, run.gaps)
        return Capacity(rate, run, summary) if summary.within_capacity else None

    start = at_least or guess or _rough_rate(pool, requests, profile)
    step = 1 + 2 * tolerance if at_least or guess else 1.3
    # Go down until a rate holds, then up until one fails, and bisect between the two.
    best = attempt(start)
    high = start
    while not best:
        if at_least or high < start / _WIDEST_RATIO:
            return None
        best = attempt(high / step)
        if not best:
            high /= step
            step = min(_MAX_STEP_RATIO, step * step)
    while high == best.rate:
        high *= step
        if high > start * _WIDEST_RATIO:
            best.run.warnings.append("The workload is too short to fill the pool, even when it all arrives at once.")
            return best
        best = attempt(high) or best
        step = min(_MAX_STEP_RATIO, step * step)
    while high > best.rate * (1 + tolerance) + 1e-9:
        middle = math.sqrt(best.rate * high)
        found = attempt(middle)
        if found:
            best = found
        else:
            high = middle
    if best.summary.requests_per_second < _MIN_SERVED_SHARE * best.rate:
        best.run.warnings.append(
            f"The run served only {best.summary.requests_per_second:.3g} requests/s on average, so it is too short to "
            "show that the pool can keep up this rate. Give it more requests."
        )
    return best


class _EarlyStop:
    """Tells, from the requests that have ended, when a run can no longer be within capacity."""

    def __init__(self, objectives: Objectives, requests: int) -> None:
        self._objectives = objectives
        self._requests = requests
        self._missed = 0
        self._far_too_late = 0

    def __call__(self, record: Record) -> bool:
        if record.meets(self._objectives):
            return False
        self._missed += 1
        if (record.ttft_seconds or 0) > CAPACITY_TAIL_FACTOR * self._objectives.ttft:
            self._far_too_late += 1
        best_attainment = (self._requests - self._missed) / self._requests
        return not record.ok or best_attainment < CAPACITY_ATTAINMENT or self._far_too_late > self._requests / 100


def _rough_rate(pool: InferencePool, requests: Sequence[Request], profile: Profile) -> float:
    """The rate at which uncached requests would use 60% of the engines' time."""
    seconds = 0.0
    for request in requests:
        prompt = request.input_tokens
        output = request.output_tokens
        seconds += profile.step.seconds(prompt, prompt * prompt / 2, output, output * (prompt + output / 2))
    ranks = sum(count * pool.spec.role(role).data_parallel for role, count in pool.spec.counts().items())
    return 0.6 * ranks * len(requests) / seconds if seconds and ranks else 1.0
