"""Measures each deployment once, and keeps what was found."""

from dataclasses import replace

from baton_lab.planner.candidate import Candidate, Deployment
from baton_lab.planner.judge import Judge
from baton_lab.planner.rough import rough_rate
from baton_lab.planner.workers import Measure
from baton_lab.progress import Progress


class Trials:
    def __init__(self, judge: Judge, measure: Measure, progress: Progress) -> None:
        self.judge = judge
        self._measure = measure
        self._progress = progress
        self._simulated: dict[tuple[Deployment, bool], Candidate] = {}  # large deployments may share a stand-in

    async def measured(self, deployment: Deployment, *, in_full: bool, at_least: float = 0) -> Candidate:
        stand_in = self.judge.stand_in(deployment, in_full)
        scale = deployment.times_the_size_of(stand_in)
        found = self._simulated.get((stand_in, in_full))
        if not found or (found.below and at_least / scale < found.below):
            guess = await self._guess(stand_in, in_full, at_least)
            self._progress.stage(f"{'Confirming' if in_full else 'Trying'} {deployment} ({deployment.details})")
            found = await self._measure(stand_in, in_full, guess, at_least / scale)
            self._simulated[stand_in, in_full] = found
        warnings = found.warnings
        if stand_in != deployment:
            warnings += (f"To save time, {stand_in} was simulated, and its rate multiplied by {scale:.3g}.",)
        below = found.below and found.below * scale
        return replace(found, deployment=deployment, rate=found.rate * scale, below=below, warnings=warnings)

    async def _guess(self, deployment: Deployment, in_full: bool, at_least: float) -> float:
        if in_full and not at_least:
            return (await self.measured(deployment, in_full=False)).rate
        return rough_rate(deployment, self.judge.shape, self.judge.objectives)
