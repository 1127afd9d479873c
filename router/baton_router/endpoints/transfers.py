"""Keeps the scheduler off pairs of engines between which KV transfers keep failing."""

import logging
from collections import Counter

from baton_router.scheduling import Engine, Scheduler

log = logging.getLogger(__name__)

_CONSECUTIVE_FAILURES = 2
_FIRST_AVOIDANCE_SECONDS = 10.0  # it doubles with each further failure
_LONGEST_AVOIDANCE_SECONDS = 300.0


class TransferHealth:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._failures: Counter[tuple[Engine, Engine]] = Counter()

    def record_failure(self, source: Engine, target: Engine) -> None:
        """A transfer failed although both engines are alive and the request was good."""
        for pair in list(self._failures):
            if not all(engine.usable for engine in pair):
                del self._failures[pair]
        self._failures[source, target] += 1
        excess = self._failures[source, target] - _CONSECUTIVE_FAILURES
        if excess >= 0:
            seconds = min(_FIRST_AVOIDANCE_SECONDS * 2 ** min(excess, 8), _LONGEST_AVOIDANCE_SECONDS)
            log.warning("transfers from %s to %s fail; avoiding the pair for %g s", source.name, target.name, seconds)
            self._scheduler.avoid_pair(source, target, seconds)

    def record_success(self, source: Engine, target: Engine) -> None:
        self._failures.pop((source, target), None)
