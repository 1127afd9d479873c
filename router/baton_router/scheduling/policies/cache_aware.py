"""After vllm-router's description: the best prefix match, unless it is poor or the load is far out of balance."""

from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.scoring import ScoringPolicy, Step
from baton_router.scheduling.prefixes import PrefixMatch

_POOR_MATCH_SHARE = 0.3  # of the prompt
# The load is out of balance when the most and the least loaded engine differ by both of these.
_IMBALANCE_REQUESTS = 64
_IMBALANCE_RATIO = 1.5


class CacheAware(ScoringPolicy):
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        loads: list[float] = [engine.in_flight for engine in engines]
        cached_tokens = [match.tokens_on(engine) for engine in engines]
        most = max(loads)
        least = min(loads)
        is_unbalanced = most - least > _IMBALANCE_REQUESTS and most > _IMBALANCE_RATIO * least
        if is_unbalanced or max(cached_tokens) <= _POOR_MATCH_SHARE * job.tokens:
            return loads
        return [-tokens for tokens in cached_tokens]
