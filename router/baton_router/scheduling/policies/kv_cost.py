"""After Dynamo's description: the fewest tokens to compute for prefill, and the least KV cache in use for decode."""

from baton_router.scheduling.candidates import SHORT
from baton_router.scheduling.job import Job, Placement
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.scoring import ScoringPolicy, Step
from baton_router.scheduling.prefixes import PrefixMatch

# A prompt stays on the decode engine if the part that is not cached there is below both of these.
_SHORT_TOKENS = 2048
_SHORT_SHARE = 0.7


class KvCost(ScoringPolicy):
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        return [_load_tokens(engine, step) + (job.tokens - match.tokens_on(engine)) for engine in engines]

    def whole_instead(self, job: Job, match: PrefixMatch, split: Placement) -> Placement | None:
        uncached_tokens = job.tokens - match.tokens_on(split.decode)
        if uncached_tokens < min(_SHORT_TOKENS, _SHORT_SHARE * job.tokens):
            return Placement(None, split.decode, SHORT)
        return None


def _load_tokens(engine: Engine, step: Step) -> float:
    if step == "prefill":
        return engine.uncached_tokens
    if step == "decode":
        return engine.kv_tokens
    return engine.uncached_tokens + engine.kv_tokens
