"""Keeps the deadlines of all requests, and starts migrations.

One round for all of them costs far less than a timer for each request and token.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from baton_core.pool.routing import RouterSettings
from baton_router.proxy.attempt import Attempt
from baton_router.proxy.context import RequestContext
from baton_router.proxy.migration import ask_to_migrate
from baton_router.proxy.queue import RequestQueue
from baton_router.scheduling import Scheduler

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25


class Watchdog:
    def __init__(
        self,
        attempts: Mapping[RequestContext, Attempt],
        queue: RequestQueue,
        scheduler: Scheduler,
        settings: Callable[[], RouterSettings],
    ) -> None:
        self._attempts = attempts
        self._queue = queue
        self._scheduler = scheduler
        self._settings = settings

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(_ROUND_SECONDS, self._settings().scrape_interval))
            try:
                self._round(self._settings(), time.monotonic())
            except Exception:  # without these rounds a request could hang for ever
                log.exception("could not check the requests under way")

    def _round(self, settings: RouterSettings, now: float) -> None:
        self._queue.tick()
        self._queue.expire(settings.queue_timeout)
        for attempt in self._attempts.values():
            _check_progress(attempt, now, settings.stall_timeout)
            if self._scheduler.must_leave(attempt.job):
                ask_to_migrate(attempt, "drain")
        chosen = self._scheduler.rebalance()
        for attempt in self._attempts.values() if chosen else ():
            if attempt.job in chosen:
                ask_to_migrate(attempt, "rebalance")


def _check_progress(attempt: Attempt, now: float, stall_seconds: float) -> None:
    call = attempt.call
    if not call:
        return
    job = attempt.job
    relay = attempt.context.relay
    tokens = attempt.tokens
    if tokens != job.generated:
        job.generated = tokens
        call.note_progress(now)
    replaceable = not relay.started or relay.resumable
    if not replaceable:
        job.movable = False
    call.end_if_stalled(now, stall_seconds, streamed=job.streamed, flowing=tokens > 0, replaceable=replaceable)
