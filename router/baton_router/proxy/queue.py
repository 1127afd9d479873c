"""The scheduler's queue on the event loop: a request awaits its placement, and a timer wakes the scheduler."""

import asyncio
import time

from baton_router.endpoints.registry import Endpoints
from baton_router.errors import HttpError
from baton_router.scheduling import Job, Overdue, Placement, QueueFull, Scheduler

_SHORTEST_TIMER_SECONDS = 0.001


class RevisionGoneError(Exception):
    """A queued job needs one revision, and now only others have engines."""


class RequestQueue:
    def __init__(self, scheduler: Scheduler, endpoints: Endpoints) -> None:
        self._scheduler = scheduler
        self._endpoints = endpoints
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def place(self, job: Job) -> Placement:
        """Queue a job until it has its engines. The caller must `finish` it, whatever happens."""
        if job.arrived_at is None and not self._scheduler.accepts_requests:
            raise self._endpoints.no_engine_error()
        try:
            self._scheduler.submit(job)
        except QueueFull as error:
            raise HttpError(429, "queue_full", f"The queue is full: {error}.", retry_seconds=1) from None
        if not job.placement:
            await self._wait(job)
        assert job.placement
        return job.placement

    def prefilled(self, job: Job, prompt_tokens: int | None, cached_tokens: int | None) -> None:
        self._scheduler.prefilled(job, prompt_tokens, cached_tokens)
        self._set_timer()

    def started(self, job: Job) -> None:
        self._scheduler.started(job)
        self._set_timer()

    def finish(
        self, job: Job, *, ok: bool = False, prompt_tokens: int | None = None, output_tokens: int | None = None
    ) -> None:
        self._scheduler.finish(job, ok, prompt_tokens, output_tokens)
        self._set_timer()

    def tick(self) -> None:
        self._scheduler.tick()
        self._set_timer()

    def expire(self, queue_seconds: float) -> None:
        """End the wait of each job that is past its deadline."""
        for job, reason in self._scheduler.overdue():
            placed = self._waiting.get(job)
            if placed and not placed.done():
                placed.set_exception(self._error_for(reason, queue_seconds))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def _wait(self, job: Job) -> None:
        placed = asyncio.get_running_loop().create_future()
        job.on_placed = lambda _: None if placed.done() else placed.set_result(None)
        self._waiting[job] = placed
        self._set_timer()
        try:
            await placed
        finally:
            del self._waiting[job]

    def _error_for(self, reason: Overdue, queue_seconds: float) -> Exception:
        if reason is Overdue.REVISION_GONE:
            return RevisionGoneError()
        if reason is Overdue.NO_ENGINE:
            return self._endpoints.no_engine_error()
        message = f"No engine had room within {queue_seconds:g} s (queueTimeout)."
        return HttpError(503, "queue_timeout", message, retry_seconds=5)

    def _set_timer(self) -> None:
        """Whatever the scheduler is told may change when it next wants to run."""
        self.close()
        at = self._scheduler.next_tick
        if at is not None:
            seconds = max(at - time.monotonic(), _SHORTEST_TIMER_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(seconds, self.tick)
