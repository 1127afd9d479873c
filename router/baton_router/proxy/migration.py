"""Moves a streaming reply off a live engine, with its KV cache.

A migration is an attempt like any other, whose prefill engine is the one that has been writing the reply.
"""

import time

from baton_core.vllm import handoff
from baton_router.endpoints.registry import Endpoints
from baton_router.http.client import TransportError
from baton_router.proxy.attempt import Attempt
from baton_router.proxy.leases import Lease
from baton_router.proxy.splicing import find_splice
from baton_router.scheduling import Scheduler
from baton_router.telemetry.metrics import Metrics

EXPORT_SECONDS = 10.0  # after this, the target recomputes the KV cache instead
_FIRST_PAUSE_SECONDS = 0.1  # after a move that was not possible; it doubles with each
_LONGEST_PAUSE_SECONDS = 5.0


def ask_to_migrate(attempt: Attempt, cause: str) -> None:
    """Wake the request's task, which then calls `Migration.begin`."""
    if attempt.call and attempt.call.exchange and time.monotonic() >= attempt.next_migration_at:
        attempt.migration_cause = cause
        attempt.call.exchange.wake()


def _back_off(attempt: Attempt) -> None:
    """Each try pauses the stream, and may have an engine tokenize all of it."""
    seconds = min(2 * attempt.migration_pause_seconds or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
    attempt.migration_pause_seconds = seconds
    attempt.next_migration_at = time.monotonic() + seconds


class Migration:
    def __init__(self, scheduler: Scheduler, endpoints: Endpoints, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._endpoints = endpoints
        self._metrics = metrics

    async def begin(self, attempt: Attempt) -> Attempt | None:
        """Pause the stream and find it an engine. None if it stays where it is."""
        context = attempt.context
        call = attempt.call
        cause = attempt.migration_cause
        attempt.migration_cause = None
        if not (cause and call and call.exchange) or context.relay.last_token_seen:
            return None
        if not context.relay.is_at_good_point(draining=cause == "drain"):
            return None
        call.exchange.pause()
        splice = await find_splice(context, call.rank, self._endpoints)
        attempt.job.migratable = splice is not None or not context.relay.started
        # With an overlap the target must write the same tokens again, which is not worth the risk in a planned move.
        is_safe = attempt.job.migratable and not (splice and splice.overlap)
        job = attempt.next_job(splice, call.rank.revision)
        if not is_safe or call.exchange.done or not self._scheduler.place_migration(job, call.rank):
            call.exchange.resume()
            _back_off(attempt)
            return None
        context.record.migrations += 1
        self._metrics.count_migration(cause)
        following = attempt.hand_over(job, splice)
        following.leaving = attempt
        return following

    @staticmethod
    async def export(attempt: Attempt) -> Lease | None:
        """Lease the KV cache of the engine being left, while its stream is still open and so holds the blocks.

        None if there is nothing to move yet, or if the engine has no connector or does not answer.
        """
        assert attempt.leaving and attempt.leaving.call
        if not attempt.continuation:
            return None
        source = attempt.leaving.call.rank
        path, body = handoff.prefill_step(attempt.context.request, attempt.continuation)
        headers = attempt.context.headers + source.header
        try:
            answer = await source.endpoint.connections.fetch(path, body, headers, seconds=EXPORT_SECONDS)
            params = handoff.read_reply(answer.body).handoff
        except (TransportError, ValueError):
            return None
        return Lease(params, source, attempt.continuation.tokens) if params else None
