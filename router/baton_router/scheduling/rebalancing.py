"""Chooses requests to move off a decode engine that is short of KV room."""

from collections.abc import Callable

from baton_core.pool.scheduling import Rebalance
from baton_router.scheduling.candidates import Candidates
from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import Engine

_MOVE_SECONDS = 10  # a move that the caller gave up stops counting against the limit after this long

_ORDERS: dict[str, Callable[[Job], float]] = {
    "shortest": lambda job: job.tokens + job.generated,
    "longest": lambda job: -job.tokens - job.generated,
    "latest": lambda job: -job.placed_at,
    "waiting": lambda job: job.placed_at,
}


class Rebalancer:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self._chosen_at: dict[Job, float] = {}

    def choose(self, settings: Rebalance, wanted_tokens: float, now: float) -> list[Job]:
        """The jobs to move now. `wanted_tokens` is the size of a waiting request that fits nowhere, or zero."""
        self._chosen_at = {job: at for job, at in self._chosen_at.items() if not job.finished}
        moving = [job for job, at in self._chosen_at.items() if now - at < _MOVE_SECONDS]
        engines = self._candidates.usable["decode"]
        shares = {engine: engine.kv_share for engine in engines if engine.capacity_tokens}
        if not shares:
            return []
        # Room for a waiting request is made where the least has to move.
        emptiest = min(shares, key=shares.__getitem__)
        shares[emptiest] += wanted_tokens / (emptiest.capacity_tokens or 1)
        for job in moving:
            if job.placement and job.placement.decode in shares:
                source = job.placement.decode
                shares[source] -= _share(job, source)
        chosen: list[Job] = []
        for source in sorted(shares, key=shares.__getitem__, reverse=True):
            if shares[source] > settings.threshold:
                limit = settings.concurrency - len(moving) - len(chosen)
                chosen += self._relieve(source, shares, settings, limit)
        self._chosen_at.update(dict.fromkeys(chosen, now))
        return chosen

    def _relieve(self, source: Engine, shares: dict[Engine, float], settings: Rebalance, limit: int) -> list[Job]:
        targets = [engine for engine in self._candidates.for_migration(source) if engine in shares]
        if not targets or limit <= 0:
            return []
        jobs = [
            job for job in source.jobs if job.migratable and job not in self._chosen_at and job not in source.reserved
        ]
        if settings.order == "waiting":
            jobs = [job for job in jobs if not job.generated]
        else:
            jobs = [job for job in jobs if job.generated]
        chosen: list[Job] = []
        for job in sorted(jobs, key=_ORDERS[settings.order]):
            if len(chosen) == limit or shares[source] <= settings.threshold:
                break
            target = min(targets, key=shares.__getitem__)
            # The target stays under the threshold, so the job has no cause to move back.
            if shares[target] + _share(job, target) < settings.threshold:
                shares[source] -= _share(job, source)
                shares[target] += _share(job, target)
                chosen.append(job)
        return chosen


def _share(job: Job, engine: Engine) -> float:
    return (job.tokens + job.generated) / (engine.capacity_tokens or 1)
