"""Judges each deployment by its capacity."""

import math
from typing import NamedTuple

from baton_core.errors import InputError
from baton_core.pool.scheduling import Objectives
from baton_core.quantities import parse_bytes
from baton_lab.planner.candidate import Candidate, Deployment
from baton_lab.planner.judge import SHORT_RUN_REQUESTS, Judge
from baton_lab.planner.rough import whole_load
from baton_lab.simulator import Capacity, capacity
from baton_lab.simulator.sustained import SUSTAINED_SECONDS
from baton_lab.workloads import Request, Workload, arrival_rate

TOLERANCE = 0.025
_SHORT_RUN_TOLERANCE = 0.04
_ROUGH_RATE_ERROR = 0.165  # two halvings bring it within the tolerance
_SHORT_RUN_ERROR = 0.05
_LEAST_WEIGHT_TO_REHEARSE = 4  # at full length with heavier tokens, which then costs about one full run
_LOWEST_LIKELY_RATE = 2.0  # arithmetic can be far too harsh, which would make a short run long
_MOST_GENERATED_REQUESTS = 30_000
_MOST_REQUESTS_IN_A_RUN = 100_000  # a pool that would need more is simulated as a smaller one of the same proportions
_FEWEST_ENGINES_TO_SCALE_FROM = 16


class _Effort(NamedTuple):
    """By default, a run in full."""

    token_weight: int = 1
    cut_at: float = math.inf
    tolerance: float = TOLERANCE


class CapacityJudge(Judge):
    most_layouts = 3

    def __init__(self, workload: Workload, objectives: Objectives, rate: float | None) -> None:
        requests = _requests(workload)
        self._is_sized = bool(workload.trace or workload.requests or workload.duration)
        if not self._is_sized:
            requests = _requests(workload.changed(requests=SHORT_RUN_REQUESTS))
        super().__init__(workload, objectives, requests)
        self._rate = rate or 0

    @property
    def wanted_rate(self) -> float:
        return self._rate

    def is_enough(self, candidate: Candidate) -> bool:
        return candidate.rate >= self._rate

    def growth(self, candidate: Candidate) -> float | None:
        return self._rate / candidate.rate if candidate.rate else None

    def stand_in(self, deployment: Deployment, in_full: bool) -> Deployment:
        rate = self._likely_rate(deployment)
        if in_full:
            share = _MOST_REQUESTS_IN_A_RUN / (rate * SUSTAINED_SECONDS)
        else:
            share = SHORT_RUN_REQUESTS * self._token_weight(deployment, rate) / (rate * self._shortest_run_seconds)
        return deployment.shrunk_to(max(_FEWEST_ENGINES_TO_SCALE_FROM, int(share * deployment.engines)))

    def measured(self, deployment: Deployment, in_full: bool, guess: float, at_least: float) -> Candidate:
        likely_rate = self._likely_rate(deployment)
        weight = self._token_weight(deployment, likely_rate)
        if not in_full:
            effort = _Effort(weight, self._short_run_seconds(likely_rate / weight), _SHORT_RUN_TOLERANCE)
            found = self._capacity(deployment, effort, guess, _ROUGH_RATE_ERROR, at_least)
        else:
            guess_error = _SHORT_RUN_ERROR
            if weight >= _LEAST_WEIGHT_TO_REHEARSE and not at_least:
                # Short runs flatter a load that builds up slowly, and each full run that they mislead takes a minute.
                rehearsed = self._capacity(deployment, _Effort(weight), guess, _ROUGH_RATE_ERROR / 2, 0)
                guess = rehearsed.rate if rehearsed else guess
                guess_error = TOLERANCE
            found = self._capacity(deployment, _Effort(), guess, guess_error, at_least)
        if not found:
            return Candidate(deployment, in_full, below=at_least or None)
        return Candidate(
            deployment,
            in_full,
            rate=found.rate,
            summary=found.summary,
            handoff_share=found.run.handoff_share,
            warnings=tuple(found.run.warnings),
        )

    def _capacity(
        self, deployment: Deployment, effort: _Effort, guess: float, guess_error: float, at_least: float
    ) -> Capacity | None:
        weight = effort.token_weight
        heavy = deployment.with_profiles(lambda profile: profile.with_heavier_tokens(weight))
        is_cut = effort.cut_at < math.inf
        found = capacity(
            heavy.pool(self.objectives),
            self.requests if is_cut else self._requests_at(self._likely_rate(deployment) / weight),
            heavy.layout.decode,
            prefill_profile=heavy.layout.prefill,
            seed=self.workload.seed,
            guess=guess / weight or None,
            guess_error=None if at_least else guess_error,
            at_least=at_least / weight or None,
            tolerance=effort.tolerance,
            cut_at=effort.cut_at,
        )
        return found and found._replace(rate=found.rate * weight)

    def _likely_rate(self, deployment: Deployment) -> float:
        """The same for every split of one layout, so that their runs are alike."""
        decode = deployment.layout.decode
        tier_bytes = parse_bytes(deployment.kv_offload or "0")
        rate_per_gpu = whole_load(decode, self.shape, self.objectives, tier_bytes).rate / decode.gpus
        return max(deployment.gpus * rate_per_gpu, _LOWEST_LIKELY_RATE)

    def _requests_at(self, rate: float) -> list[Request]:
        """As the workload says. If it is generated and gives no size, enough that a run repeats it about once."""
        if self._is_sized:
            return list(self.requests)
        count = round(rate * SUSTAINED_SECONDS / 2)
        count = min(max(count, SHORT_RUN_REQUESTS), _MOST_GENERATED_REQUESTS)
        return _requests(self.workload.changed(requests=count))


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
