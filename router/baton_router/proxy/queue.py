"""The scheduler's queue on the event loop: a request awaits its placement, and a timer wakes the scheduler."""

import asyncio
import time
from collections.abc import Callable

from baton_core.pool.routing import RouterSettings
from baton_router.endpoints.endpoint import Rank, as_rank
from baton_router.endpoints.registry import Endpoints
from baton_router.errors import HttpError, response_not_found, response_unavailable
from baton_router.scheduling import Job, Overdue, Placement, QueueFull, Scheduler

_SHORTEST_TIMER_SECONDS = 0.001


class RevisionGoneError(Exception):
    """A queued job needs one revision, and now only others have engines."""


class RequestQueue:
    def __init__(self, scheduler: Scheduler, endpoints: Endpoints, settings: Callable[[], RouterSettings]) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._endpoints = endpoints
        self._waiting: dict[Job, asyncio.Future[Overdue | None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def place(self, job: Job) -> Placement:
        """Queue a job until it has its engines. The caller must `finish` it, whatever happens."""
        if not job.is_retry and not self._scheduler.accepts_requests:
            raise self._endpoints.no_engine_error()
        try:
            self._scheduler.submit(job)
        except QueueFull as error:
            retry_seconds = self._scheduler.retry_after(job)
            raise HttpError(429, "queue_full", f"The queue is full: {error}.", retry_seconds=retry_seconds) from None
        overdue = None if job.placement else await self._wait(job)
        if overdue:
            raise self._error_for(job, overdue)
        assert job.placement
        return job.placement

    def prefilled(self, job: Job, prompt_tokens: int | None, cached_tokens: int | None) -> None:
        self._scheduler.prefilled(job, prompt_tokens, cached_tokens)
        self._set_timer()

    def started(self, job: Job) -> None:
        self._scheduler.started(job)
        self._set_timer()

    def finish(
        self,
        job: Job,
        *,
        ok: bool = False,
        prompt_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
    ) -> None:
        self._scheduler.finish(job, ok, prompt_tokens, output_tokens, cached_tokens)
        self._set_timer()

    def withdraw(self, job: Job) -> None:
        self._scheduler.withdraw(job)

    def tick(self) -> None:
        self._scheduler.tick()
        self._set_timer()

    def expire(self) -> None:
        """End the wait of each job that the scheduler has given up on."""
        for job, reason in self._scheduler.overdue():
            self._end_wait(job, reason)

    def close(self) -> None:
        self._cancel_timer()

    async def _wait(self, job: Job) -> Overdue | None:
        """An exception in the future would make a cycle, and keep a large request until the next garbage collection."""
        self._waiting[job] = asyncio.get_running_loop().create_future()
        job.on_placed = lambda _: self._end_wait(job, None)
        self._set_timer()
        try:
            return await self._waiting[job]
        finally:
            job.on_placed = None
            del self._waiting[job]

    def _end_wait(self, job: Job, overdue: Overdue | None) -> None:
        waiting = self._waiting.get(job)
        if waiting and not waiting.done():
            waiting.set_result(overdue)

    def _error_for(self, job: Job, reason: Overdue) -> Exception:
        if reason is Overdue.REVISION_GONE:
            return RevisionGoneError()
        if reason is Overdue.NO_ENGINE:
            return self._endpoints.no_engine_error()
        if reason is Overdue.PINNED_ENGINE_GONE:
            return _why_unavailable(as_rank(job.pinned[0]))
        if reason is Overdue.FAILED:
            return HttpError(500, "internal_error", "The router could not place this request. Its log has the cause.")
        retry_seconds = self._scheduler.retry_after(job)
        if reason is Overdue.DISPLACED:
            message = "The queue is full (maxQueue), and this tenant has more than its share of it."
            return HttpError(429, "queue_full", message, retry_seconds=retry_seconds)
        if reason is Overdue.OVERLOADED:
            message = "The pool has more requests than it can serve, and this one would have been late."
            return HttpError(503, "overloaded", message, retry_seconds=retry_seconds)
        message = f"No engine had room within {self._settings().queue_timeout:g} s (queueTimeout)."
        return HttpError(503, "queue_timeout", message, retry_seconds=retry_seconds)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self) -> None:
        """Whatever the scheduler is told may change when it next wants to run."""
        self._cancel_timer()
        at = self._scheduler.next_tick
        if at is not None:
            seconds = max(at - time.monotonic(), _SHORTEST_TIMER_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(seconds, self.tick)


def _why_unavailable(rank: Rank) -> HttpError:
    """Only a stored response pins a job."""
    endpoint = rank.endpoint
    if endpoint.health == "down" or not rank.is_current:
        return response_not_found()
    state = endpoint.state if endpoint.health == "ready" else endpoint.health
    return response_unavailable(f"engine {endpoint.info.name} is {state}")
