"""The engine that has gone longest without a request."""

from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.scoring import ScoringPolicy, Step
from baton_router.scheduling.prefixes import PrefixMatch


class RoundRobin(ScoringPolicy):
    def scores(self, job: Job, match: PrefixMatch, engines: list[Engine], step: Step) -> list[float]:
        return [engine.last_placement for engine in engines]
