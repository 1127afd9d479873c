"""How fast requests enter the router and leave its queue."""

import bisect
from collections import deque
from dataclasses import dataclass, replace

from baton_router.scheduling.job import Job

# Work is in prompt tokens and not in seconds, so that what is learnt of the engines' speed does not change its unit.
_REPLY_TOKENS = 500  # what a reply costs
_CACHED_TOKEN = 0.1  # a cached token is not computed, but takes KV room and slows each step
_CHANCE_REQUESTS = 4  # so few more or fewer are no trend
_MARKS = 120  # over the time that is remembered


def work_of(job: Job) -> float:
    return job.uncached_tokens + _CACHED_TOKEN * (job.tokens - job.uncached_tokens) + _REPLY_TOKENS


@dataclass(slots=True)
class Totals:
    at: float
    placed: int = 0
    placed_work: float = 0
    turned_away: int = 0  # by a full queue
    active: int = 0  # jobs that are queued or being served
    records: int = 0  # how often `active` has passed its peak


class Flow:
    def __init__(self, now: float) -> None:
        self.totals = Totals(now)
        self._marks = deque([Totals(now)], maxlen=_MARKS + 1)
        self._peak = 0

    def advance(self, now: float, memory_seconds: float) -> None:
        """To be called often, and before the totals change."""
        self.totals.at = now
        if now >= self._marks[-1].at + memory_seconds / _MARKS:
            self._marks.append(replace(self.totals))

    def add_active(self) -> None:
        self.totals.active += 1
        if self.totals.active > self._peak:
            self._peak = self.totals.active
            self.totals.records += 1

    def forget_peak(self) -> None:
        self._peak = self.totals.active

    def before(self, seconds: float) -> Totals:
        """The last mark that is at least so old, or the oldest."""
        index = bisect.bisect_right(self._marks, self.totals.at - seconds, key=lambda mark: mark.at)
        return self._marks[max(index - 1, 0)]

    def work_per_second(self, seconds: float) -> float:
        start = self.before(seconds)
        elapsed_seconds = self.totals.at - start.at
        return (self.totals.placed_work - start.placed_work) / elapsed_seconds if elapsed_seconds else 0

    def gained(self, seconds: float) -> int:
        """How many more requests have come than have ended. It is 0 in a closed loop."""
        start = self.before(seconds)
        return self.totals.active - start.active + self.totals.turned_away - start.turned_away

    def excess(self, seconds: float) -> float:
        """The same, for each request that was placed."""
        gained = self.gained(seconds)
        if abs(gained) <= _CHANCE_REQUESTS:
            return 0
        return gained / max(self.totals.placed - self.before(seconds).placed, 1)
