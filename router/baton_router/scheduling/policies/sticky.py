"""After llm-d's description: stay with an engine that holds most of the prompt, until it is far behind a cold one."""

import math

from baton_router.scheduling.candidates import SHORT
from baton_router.scheduling.job import Job, Placement
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.scoring import ScoringPolicy, Step
from baton_router.scheduling.prefixes import PrefixMatch

_WARM_SHARE = 0.8  # of the prompt
_MAX_LAG_SECONDS = 18


class Sticky(ScoringPolicy):
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        if step == "decode":
            return [engine.in_flight for engine in engines]
        eligible = self._eligible(job, match, engines)
        return [
            engine.uncached_tokens + job.tokens - match.tokens_on(engine) if engine in eligible else math.inf
            for engine in engines
        ]

    def whole_instead(self, job: Job, match: PrefixMatch, split: Placement) -> Placement | None:
        cached_tokens = match.tokens_on(split.decode)
        if not cached_tokens:
            return None
        block_tokens = job.tokens / len(job.blocks)
        if job.tokens - cached_tokens < block_tokens:
            return Placement(None, split.decode, SHORT)
        return None

    def _eligible(self, job: Job, match: PrefixMatch, engines: list[Engine]) -> set[Engine]:
        warm = {engine for engine in engines if match.tokens_on(engine) >= _WARM_SHARE * job.tokens}
        if not warm or len(warm) == len(engines):
            return set(engines)
        warm_backlog_tokens = min(engine.uncached_tokens for engine in warm)
        cold_backlog_tokens = min(engine.uncached_tokens for engine in engines if engine not in warm)
        lag_seconds = (warm_backlog_tokens - cold_backlog_tokens) * self.speeds.prefill_seconds(1)
        return set(engines) if lag_seconds > _MAX_LAG_SECONDS else warm
