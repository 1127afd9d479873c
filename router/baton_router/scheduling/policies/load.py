"""After Llumnix's description: the least loaded engine, or one of the other role when all of one role are busy."""

from baton_core.pool.scheduling import LoadMeasure
from baton_router.scheduling.candidates import LENT
from baton_router.scheduling.job import Job, Placement
from baton_router.scheduling.ledger import ASSUMED_KV_TOKENS, Engine
from baton_router.scheduling.policies.scoring import ScoringPolicy, Step
from baton_router.scheduling.prefixes import PrefixMatch

_BLOCK_TOKENS = 16
_MIN_REQUESTS = 0.5  # so that an idle engine beats one with a single request

# An engine is busy when its KV cache is full, or has too few free blocks for each request.
_BUSY_KV_SHARE = 1
_BUSY_REMAINING_STEPS = 10


class Load(ScoringPolicy):
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        if self._measure(step) == "kv-blocks-ratio":
            return [engine.kv_share for engine in engines]
        return [-_remaining_steps(engine) for engine in engines]

    def pick(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> Engine:
        scores = dict(zip(engines, self.scores(job, match, engines, step), strict=True))
        ranked = sorted(engines, key=lambda engine: (scores[engine], self.rng.random()))
        return self.rng.choice(ranked[: self.settings.load.top_k])

    def whole_instead(self, job: Job, match: PrefixMatch, split: Placement) -> Placement | None:
        assert split.prefill
        prefill_is_busy = self._all_busy(self.candidates.for_prefill(job, split.decode), "prefill")
        decode_is_busy = self._all_busy(self.candidates.for_decode(job), "decode")
        if prefill_is_busy == decode_is_busy:
            return None
        return Placement(None, split.decode if prefill_is_busy else split.prefill, LENT)

    def _measure(self, step: Step) -> LoadMeasure:
        return self.settings.load.prefill if step == "prefill" else self.settings.load.decode

    def _all_busy(self, engines: list[Engine], step: Step) -> bool:
        if self._measure(step) == "kv-blocks-ratio":
            return all(engine.kv_share >= _BUSY_KV_SHARE for engine in engines)
        return all(_remaining_steps(engine) < _BUSY_REMAINING_STEPS for engine in engines)


def _remaining_steps(engine: Engine) -> float:
    free_tokens = (engine.capacity_tokens or ASSUMED_KV_TOKENS) - engine.kv_tokens
    return free_tokens / _BLOCK_TOKENS / max(engine.requests, _MIN_REQUESTS)
