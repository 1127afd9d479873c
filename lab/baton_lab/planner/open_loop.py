"""Judges each deployment by its capacity."""

import math
from dataclasses import replace

from baton_core.errors import InputError
from baton_lab.planner.candidate import Candidate, Topology
from baton_lab.planner.search import MOST_ENGINES, TOLERANCE, Search, fewest_engines
from baton_lab.simulator import Capacity, capacity
from baton_lab.simulator.sustained import SUSTAINED_SECONDS
from baton_lab.workloads import Request, Workload, arrival_rate

_FEWEST_GENERATED_REQUESTS = 500
_MOST_GENERATED_REQUESTS = 30_000
_MOST_REQUESTS_IN_A_RUN = 100_000  # a pool that would need more is simulated as a smaller one of the same proportions
_FEWEST_ENGINES_TO_SCALE_FROM = 8
_MOST_SIZES_THAT_SERVE_NOTHING = 3


class OpenLoopSearch(Search):
    def __post_init__(self) -> None:
        super().__post_init__()
        requests_per_engine = self._work.likely_rate_per_engine * SUSTAINED_SECONDS
        self._most_simulated = max(_FEWEST_ENGINES_TO_SCALE_FROM, int(_MOST_REQUESTS_IN_A_RUN / requests_per_engine))
        self._found: dict[Candidate, Capacity] = {}
        self._failed_at: dict[Candidate, float] = {}  # zero where no rate will do

    def smallest(self, topology: Topology, rate: float) -> Candidate | None:
        """Narrows the gap between a size that is too small and one that is enough, guessing from each result."""
        too_few = fewest_engines(topology) - 1
        enough = MOST_ENGINES + 1
        found = None
        served_nothing = 0
        engines = math.ceil(rate / self._rate_per_engine())
        while too_few + 1 < enough and served_nothing < _MOST_SIZES_THAT_SERVE_NOTHING:
            engines = min(max(engines, too_few + 1), enough - 1)
            best = self.best_of(engines, topology)
            if best and best.rate >= rate:
                enough = engines
                found = best
            else:
                too_few = engines
            if best and best.rate:
                engines = math.ceil(engines * rate / best.rate)
            else:
                served_nothing += 1
                engines *= 2
        return found

    def _build_requests(self) -> list[Request]:
        return _requests(self.workload)

    def _rate_per_engine(self) -> float:
        rates = [each.rate / each.engines for each in self.tried.values() if each.rate]
        return max(rates, default=self._work.likely_rate_per_engine)

    def _requests_for(self, engines: int) -> list[Request]:
        """As the workload says. If it is generated and gives no size, enough that a run repeats it about once."""
        if self.workload.trace or self.workload.requests or self.workload.duration:
            return self._requests
        count = round(engines * self._work.likely_rate_per_engine * SUSTAINED_SECONDS / 2)
        count = min(max(count, _FEWEST_GENERATED_REQUESTS), _MOST_GENERATED_REQUESTS)
        return _requests(self.workload.changed(requests=count))

    def _measured(self, candidate: Candidate, to_beat: float) -> Candidate:
        simulated = candidate.shrunk_to(self._most_simulated)
        scale = candidate.times_the_size_of(simulated)
        found = self._capacity(simulated, to_beat / scale)
        if not found:
            return replace(candidate, below=to_beat or None)
        warnings = list(found.run.warnings)
        if simulated != candidate:
            warnings.append(f"To save time, {simulated} was simulated, and its rate multiplied by {scale:.3g}.")
        return replace(
            candidate,
            rate=found.rate * scale,
            summary=found.summary,
            handoff_share=found.run.handoff_share,
            warnings=tuple(warnings),
        )

    def _capacity(self, candidate: Candidate, at_least: float) -> Capacity | None:
        """Large deployments that shrink to the same one share its runs."""
        if candidate in self._found or at_least >= self._failed_at.get(candidate, math.inf):
            return self._found.get(candidate)
        self.progress.stage(f"Simulating {candidate} ({self.profile.name})")
        guess = None
        if any(each.rate for each in self.tried.values()):
            guess = candidate.engines * self._rate_per_engine()
        found = capacity(
            candidate.pool(self.objectives),
            self._requests_for(candidate.engines),
            self.profile,
            seed=self.workload.seed,
            guess=guess,
            at_least=at_least or None,
            tolerance=TOLERANCE,
        )
        if found:
            self._found[candidate] = found
        else:
            self._failed_at[candidate] = at_least
        return found


def _requests(workload: Workload) -> list[Request]:
    """With arrival times, which the search compresses."""
    if workload.concurrency:
        # A timed loop's duration says how long to go round, not how much of the traffic to take.
        workload = workload.changed(concurrency=None, duration=None)
    requests = workload.build()
    if arrival_rate(requests) is None:
        requests = workload.changed(rate=1).build()
    if arrival_rate(requests) is None:
        raise InputError("the workload is too small to plan for: it needs hundreds of requests")
    return requests
