"""The router's queue."""

import bisect
import itertools
from collections.abc import Iterator

from baton_core.errors import BatonError
from baton_router.scheduling.ledger import Job

_TURNS_PER_OLDEST = 16

_Entry = tuple[float, float, int, Job]


class QueueFull(BatonError):
    """The router already holds `maxQueue` waiting requests."""


class Queue:
    """Waiting jobs by priority, then by the rank that the policy gave them, then by arrival."""

    def __init__(self) -> None:
        self.ordered: list[_Entry] = []
        self._entries: dict[Job, _Entry] = {}  # in order of arrival
        self._numbers = itertools.count()
        self._turns = 0
        self.prefill_seconds = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Job]:
        return (entry[3] for entry in self.ordered)

    def __contains__(self, job: Job) -> bool:
        return job in self._entries

    def put(self, job: Job, rank: float) -> None:
        """Adds a job, or gives a waiting one a new rank."""
        if not (entry := self._entries.get(job)):
            self.prefill_seconds += job.prefill_seconds
        self._insert(job, entry[0] if entry else job.priority, rank)

    def remove(self, job: Job) -> None:
        del self.ordered[bisect.bisect_left(self.ordered, self._entries.pop(job))]
        self._turns += 1
        self.prefill_seconds = self.prefill_seconds - job.prefill_seconds if self._entries else 0

    def promote_oldest(self, arrived_before: float) -> None:
        """Gives the oldest job an occasional turn, so that a stream of higher priorities cannot starve it."""
        if self._turns >= _TURNS_PER_OLDEST and self._entries:
            self._turns = 0
            priority, rank, _, oldest = next(iter(self._entries.values()))
            if priority > self.ordered[0][0] and oldest.waiting_since < arrived_before:
                self._insert(oldest, self.ordered[0][0], rank)

    def _insert(self, job: Job, priority: float, rank: float) -> None:
        if old := self._entries.get(job):
            del self.ordered[bisect.bisect_left(self.ordered, old)]
        entry = self._entries[job] = (priority, rank, next(self._numbers), job)
        bisect.insort(self.ordered, entry)
