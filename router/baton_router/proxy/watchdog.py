"""Keeps the deadlines of all requests, sends keep-alives, and starts migrations.

One round for all of them costs far less than a timer for each request and token.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping

from baton_core.pool.routing import RouterSettings
from baton_router.background import BackgroundTask
from baton_router.endpoints.endpoint import as_rank
from baton_router.errors import HttpError
from baton_router.proxy.attempt import Attempt
from baton_router.proxy.context import RequestContext
from baton_router.proxy.migration import ask_to_migrate
from baton_router.proxy.queue import RequestQueue
from baton_router.scheduling import Scheduler

_ROUND_SECONDS = 0.25
# About five seconds. Rounds are counted, not timed, so that a loop that is only busy never looks broken.
_FAILED_ROUNDS = 10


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
        self._rounds: BackgroundTask | None = None

    def start(self) -> BackgroundTask:
        self._rounds = BackgroundTask("the watchdog", self._round)
        return self._rounds

    def liveness_error(self) -> HttpError | None:
        """Without these rounds, a request could wait or hang for ever."""
        rounds = self._rounds
        if rounds and (rounds.failures >= _FAILED_ROUNDS or rounds.task.done()):
            return HttpError(503, "cannot_schedule", "The router cannot schedule. See its log.", retry_seconds=5)
        return None

    async def _round(self) -> None:
        await asyncio.sleep(min(_ROUND_SECONDS, self._settings().scrape_interval))
        settings = self._settings()
        with contextlib.ExitStack() as steps:  # they run from last to first, and each even if another has raised
            steps.callback(self._rebalance)
            steps.callback(self._check_attempts, settings)
            steps.callback(self._queue.expire)
            steps.callback(self._queue.tick)

    def _check_attempts(self, settings: RouterSettings) -> None:
        now = time.monotonic()
        for attempt in self._attempts.values():
            try:
                _keep_alive(attempt.context, now, while_queued=settings.keep_alive_while_queued)
                _check_progress(attempt, now, settings.stall_timeout)
                if self._scheduler.must_migrate(attempt.job):
                    ask_to_migrate(attempt, "drain")
            except Exception as error:
                if not (attempt.call and attempt.call.exchange):
                    raise
                attempt.call.exchange.close(error)  # this request fails, and the others are still checked

    def _rebalance(self) -> None:
        chosen = self._scheduler.rebalance()
        if not chosen:
            return
        for attempt in self._attempts.values():
            if attempt.job in chosen:
                ask_to_migrate(attempt, "rebalance")


def _keep_alive(context: RequestContext, now: float, *, while_queued: bool) -> None:
    keep_alive = context.keep_alive
    if not (keep_alive and keep_alive.is_due(now)) or context.relay.end_sent:
        return
    if while_queued or keep_alive.started or context.record.placed_at is not None:
        keep_alive.send(context.engine_name_headers)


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
        job.migratable = False
    endpoint = call.rank.endpoint
    writer = as_rank(job.placement.decode).endpoint if job.placement else endpoint  # another one, in the prefill step
    if endpoint.is_overdue_for_update or writer.is_overdue_for_update:
        call.end("updating", "had to be left for an update of the weights, after drainTimeout")
        return
    if endpoint.paused_at and endpoint.health == "ready":
        call.wait_out_pause(now, endpoint.paused_at, streamed=job.streamed, has_tokens=tokens > 0)
        return
    # Only token ids show that tokens flow while a parser holds their text back.
    flowing = tokens > 0 and (relay.wants_ids or not endpoint.counts_progress)
    call.end_if_stalled(now, stall_seconds, streamed=job.streamed, flowing=flowing, replaceable=replaceable)
