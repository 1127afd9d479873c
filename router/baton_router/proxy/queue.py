"""What the requests in one router share: the settings, the fleet, the queue and the limits on retries."""

import asyncio
import logging
import random
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from baton_core.pool.routing import RouterSettings
from baton_router.endpoints.registry import Endpoints
from baton_router.errors import HttpError
from baton_router.scheduling import Job, Placement, QueueFull, Scheduler
from baton_router.scheduling.retries import Retries
from baton_router.telemetry.metrics import Telemetry

log = logging.getLogger(__name__)

NO_ENGINE_SECONDS = 5.0  # that a request already under way waits for an engine to come back
_ROUND_SECONDS = 0.25


class RevisionGoneError(Exception):
    """A queued job needs one revision, and now only others have engines."""


class Watched(Protocol):
    def watch(self, now: float) -> None: ...
    def rebalance(self) -> None: ...


@dataclass(slots=True)
class _Wait:
    placed: asyncio.Future[None]
    since: float
    engines: bool  # whether there has been one for the job since then


class Dispatcher:
    def __init__(self, settings: RouterSettings) -> None:
        self.settings = settings
        self.scheduler = Scheduler(settings, settings, time.monotonic, random.Random())
        self.fleet = Endpoints(self.scheduler, settings.scrape_interval)
        self.retries = Retries()
        self.telemetry = Telemetry(self.scheduler, self.fleet, settings)
        self.journeys: set[Watched] = set()
        self._waits: dict[Job, _Wait] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._errands: set[asyncio.Task[None]] = set()

    def configure(self, settings: RouterSettings) -> None:
        self.settings = self.telemetry.settings = settings
        self.fleet.scrape_seconds = settings.scrape_interval
        self.scheduler.configure(settings, settings)

    def no_engine(self) -> HttpError:
        return HttpError(503, "no_engine", self.fleet.why_none(), retry_seconds=5)

    async def place(self, job: Job) -> Placement:
        """Queue a job until it has its engines. The caller must `finish` it, whatever happens."""
        if job.arrived_at is None and not self.settings.wake_timeout and not self.fleet.can_serve():
            raise self.no_engine()
        try:
            self.scheduler.submit(job)
        except QueueFull as error:
            raise HttpError(429, "queue_full", f"The queue is full: {error}.", retry_seconds=1) from None
        if not job.placement:
            placed = asyncio.get_running_loop().create_future()
            job.on_placed = lambda _: None if placed.done() else placed.set_result(None)
            self._waits[job] = _Wait(placed, time.monotonic(), self.fleet.can_serve(job.revision))
            self.arm()
            try:
                await placed
            finally:
                del self._waits[job]
        assert job.placement
        return job.placement

    def finish(
        self, job: Job, ok: bool = False, prompt_tokens: int | None = None, output_tokens: int | None = None
    ) -> None:
        self.scheduler.finish(job, ok, prompt_tokens, output_tokens)
        self.arm()

    def arm(self) -> None:
        """Call after telling the scheduler anything, since that may change when it next wants to run."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (at := self.scheduler.next_tick) is not None:
            self._timer = asyncio.get_running_loop().call_later(max(at - time.monotonic(), 0.001), self._tick)

    def send_off(self, errand: Coroutine[Any, Any, None]) -> None:
        """Run something that must outlive the request that needs it."""
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def run(self) -> None:
        """Keep the deadlines. One round for all costs far less than a timer for each request and token."""
        while True:
            await asyncio.sleep(min(_ROUND_SECONDS, self.settings.scrape_interval))
            try:
                self._round(time.monotonic())
            except Exception:  # without these rounds a request could hang for ever
                log.exception("could not check the requests under way")

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await asyncio.gather(*self._errands, return_exceptions=True)
        await self.fleet.close()
        self.telemetry.close()

    def _round(self, now: float) -> None:
        self._tick()
        serving = {revision: self.fleet.can_serve(revision) for revision in {job.revision for job in self._waits}}
        for job, wait in self._waits.items():
            if wait.engines != serving[job.revision]:
                wait.since, wait.engines = now, not wait.engines
            if not wait.placed.done() and (error := self._why_stop_waiting(job, wait, now)):
                wait.placed.set_exception(error)
        for journey in self.journeys:
            journey.watch(now)
        for job in self.scheduler.rebalance():
            job.owner.rebalance()

    def _why_stop_waiting(self, job: Job, wait: _Wait, now: float) -> Exception | None:
        settings, waited = self.settings, now - wait.since
        if wait.engines and waited > settings.queue_timeout:
            message = f"No engine had room within {settings.queue_timeout:g} s (queueTimeout)."
            return HttpError(503, "queue_timeout", message, retry_seconds=5)
        if job.revision is not None and not self.fleet.can_resume_on(job.revision):
            return RevisionGoneError()
        if not wait.engines and waited > (settings.wake_timeout or NO_ENGINE_SECONDS):
            return self.no_engine()
        return None

    def _tick(self) -> None:
        self.scheduler.tick()
        self.arm()
