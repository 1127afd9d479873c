"""The policies of other routers, written from their published descriptions. None of them holds a request back."""

import math
from abc import abstractmethod
from typing import Literal

from baton_core.pool.names import Role
from baton_router.scheduling.candidates import LENT, SHORT
from baton_router.scheduling.ledger import ASSUMED_KV_TOKENS, Engine, Job, Placement
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.prefixes import Match

Step = Role | Literal["whole"]


class Baseline(Policy):
    """Gives each step to the engine with the lowest score, breaking ties at random."""

    @abstractmethod
    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        """One score per engine. Infinity rules an engine out."""

    def shortcut(self, job: Job, match: Match, split: Placement) -> Placement | None:
        """With `disaggregate: auto`, a way to serve the job whole that the policy prefers to `split`."""
        return None

    def place(self, job: Job, now: float) -> Placement | None:
        if not (decoders := self.roster.decoders(job)):
            return None
        decoders = [engine for engine in decoders if engine.local] or decoders
        match, mode = self.prefixes.match(job), self.settings.disaggregate
        splits = any(self.roster.why_whole(job, engine, mode) is None for engine in decoders)
        decode = self.choose(job, match, decoders, "decode" if splits else "whole")
        if reason := self.roster.why_whole(job, decode, mode):
            return Placement(None, decode, reason)
        split = Placement(self.choose(job, match, self.roster.prefillers(job, decode), "prefill"), decode)
        return (mode == "auto" and not job.prefill_hint and self.shortcut(job, match, split)) or split

    def choose(self, job: Job, match: Match, engines: list[Engine], step: Step) -> Engine:
        scores = self.scores(job, match, engines, step)
        lowest = min(scores)
        return self.rng.choice([engine for engine, score in zip(engines, scores, strict=True) if score == lowest])

    def costs(self, job: Job, now: float) -> dict[str, dict[str, float | None]]:
        match = self.prefixes.match(job)
        return {
            engine.name: {"score": score if score < math.inf else None}
            for role, engines in self.roster.usable.items()
            if engines
            for engine, score in zip(engines, self.scores(job, match, engines, role), strict=True)
        }


class RoundRobin(Baseline):
    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        return [engine.turn for engine in engines]


class QueueDepth(Baseline):
    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        return [max(self._scraped(engine), engine.in_flight) + len(engine.stranded) for engine in engines]

    @staticmethod
    def _scraped(engine: Engine) -> float:
        if not engine.sample:
            return 0
        return (engine.sample.running or 0) + (engine.sample.waiting or 0) + engine.placed_since_sample


class CacheAware(Baseline):
    """vllm-router's: the best prefix match, unless it is poor or the load is far out of balance."""

    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        loads: list[float] = [engine.in_flight for engine in engines]
        hits = [match.on(engine) for engine in engines]
        unbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
        return loads if unbalanced or max(hits) <= 0.3 * job.tokens else [-hit for hit in hits]


class Sticky(Baseline):
    """llm-d's: stay with an engine that holds most of the prompt, until its backlog is far above a cold one's."""

    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        if step == "decode":
            return [engine.in_flight for engine in engines]
        warm = {engine for engine in engines if match.on(engine) >= 0.8 * job.tokens}
        if 0 < len(warm) < len(engines):
            gap = min(e.uncached_tokens for e in warm) - min(e.uncached_tokens for e in engines if e not in warm)
            if gap * self.speeds.prefill_seconds(1) > 18:
                warm.clear()
        return [e.uncached_tokens + job.tokens - match.on(e) if e in warm or not warm else math.inf for e in engines]

    def shortcut(self, job: Job, match: Match, split: Placement) -> Placement | None:
        cached = match.on(split.decode)
        lacks_no_block = cached and job.tokens - cached < job.tokens / len(job.blocks)
        return Placement(None, split.decode, SHORT) if lacks_no_block else None


class KvCost(Baseline):
    """Dynamo's: the fewest tokens to compute for prefill, and the least KV cache in use for decode."""

    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        return [
            (engine.uncached_tokens if step != "decode" else 0)
            + (engine.kv_tokens if step != "prefill" else 0)
            + (job.tokens - match.on(engine))
            for engine in engines
        ]

    def shortcut(self, job: Job, match: Match, split: Placement) -> Placement | None:
        uncached = job.tokens - match.on(split.decode)
        return Placement(None, split.decode, SHORT) if uncached < min(2048, 0.7 * job.tokens) else None


class Load(Baseline):
    """Llumnix's: the least loaded engine, or one of the other role when all of the wanted role are busy."""

    def scores(self, job: Job, match: Match, engines: list[Engine], step: Step) -> list[float]:
        return [self._measure(engine, step)[0] for engine in engines]

    def choose(self, job: Job, match: Match, engines: list[Engine], step: Step) -> Engine:
        ranked = sorted(engines, key=lambda engine: (self._measure(engine, step)[0], self.rng.random()))
        return self.rng.choice(ranked[: self.settings.load.top_k])

    def shortcut(self, job: Job, match: Match, split: Placement) -> Placement | None:
        assert split.prefill
        prefill_busy = all(self._measure(e, "prefill")[1] for e in self.roster.prefillers(job, split.decode))
        decode_busy = all(self._measure(e, "decode")[1] for e in self.roster.decoders(job))
        if prefill_busy == decode_busy:
            return None
        return Placement(None, split.decode if prefill_busy else split.prefill, LENT)

    def _measure(self, engine: Engine, step: Step) -> tuple[float, bool]:
        """An engine's score, and whether it counts as busy."""
        if (self.settings.load.prefill if step == "prefill" else self.settings.load.decode) == "kv-blocks-ratio":
            return engine.kv_share, engine.kv_share >= 1
        free_blocks = ((engine.capacity_tokens or ASSUMED_KV_TOKENS) - engine.kv_tokens) / 16
        remaining_steps = free_blocks / max(engine.requests, 0.5)  # an idle engine beats one with a single request
        return -remaining_steps, remaining_steps < 10
