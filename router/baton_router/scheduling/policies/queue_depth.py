"""The engine with the fewest running and waiting requests."""

from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.scoring import ScoringPolicy, Step
from baton_router.scheduling.prefixes import PrefixMatch


class QueueDepth(ScoringPolicy):
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        return [_depth(engine) for engine in engines]


def _depth(engine: Engine) -> float:
    scraped = 0.0
    if engine.sample:
        scraped = (engine.sample.running or 0) + (engine.sample.waiting or 0) + engine.placed_since_sample
    return max(scraped, engine.in_flight) + len(engine.abandoned_leases)
