"""What the policies of other routers share: they place a request at once, on the engines with the lowest scores."""

import math
from abc import abstractmethod
from typing import Literal

from baton_core.pool.names import Role
from baton_router.scheduling.job import Job, Placement
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.policy import Figures, Policy
from baton_router.scheduling.prefixes import PrefixMatch

Step = Role | Literal["whole"]


class ScoringPolicy(Policy):
    @abstractmethod
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        """One score per engine. The lowest wins, and infinity rules an engine out."""

    def pick(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> Engine:
        scores = self.scores(job, match, engines, step)
        lowest = min(scores)
        tied = [engine for engine, score in zip(engines, scores, strict=True) if score == lowest]
        return self.rng.choice(tied)

    def whole_instead(self, job: Job, match: PrefixMatch, split: Placement) -> Placement | None:
        """With `disaggregate: auto`, a way to serve the job whole that the policy prefers to `split`."""
        return None

    def place(self, job: Job, now: float) -> Placement | None:
        engines = self.candidates.for_decode(job)
        if not engines:
            return None
        engines = [engine for engine in engines if engine.local] or engines
        match = self.prefixes.match(job)
        disaggregate = self.settings.disaggregate
        can_split = any(self.candidates.why_whole(job, engine, disaggregate) is None for engine in engines)
        decode = self.pick(job, match, engines, "decode" if can_split else "whole")
        reason = self.candidates.why_whole(job, decode, disaggregate)
        if reason:
            return Placement(None, decode, reason)
        prefill = self.pick(job, match, self.candidates.for_prefill(job, decode), "prefill")
        split = Placement(prefill, decode)
        if disaggregate == "auto" and not job.prefill_hint:
            return self.whole_instead(job, match, split) or split
        return split

    def explain(self, job: Job, now: float) -> dict[Engine, Figures]:
        match = self.prefixes.match(job)
        figures: dict[Engine, Figures] = {}
        for role, engines in self.candidates.usable.items():
            if not engines:
                continue
            for engine, score in zip(engines, self.scores(job, match, engines, role), strict=True):
                figures[engine] = {"score": score if score < math.inf else None}
        return figures
