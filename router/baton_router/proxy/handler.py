"""One request's attempts: the first, one after each failure, and one for each move.

A move is an attempt like any other, whose prefill engine is the one that has been writing the reply.
"""

import logging
import time
from collections.abc import Sequence

from baton_core.vllm.request import CHAT, COMPLETIONS, Request
from baton_router.endpoints.endpoint import Rank
from baton_router.errors import HttpError, as_http_error
from baton_router.http.sink import Sink
from baton_router.proxy.attempt import Attempt, Order
from baton_router.proxy.calls import RejectedError
from baton_router.proxy.leases import detokenize
from baton_router.proxy.prompts import describe
from baton_router.proxy.queue import Dispatcher, RevisionGoneError
from baton_router.scheduling import Job
from baton_router.scheduling.retries import AttemptError, Failure, suspects
from baton_router.streams.chunks import ChunkRelay
from baton_router.streams.relay import Relay
from baton_router.streams.splice import Splice
from baton_router.telemetry.record import RequestRecord

log = logging.getLogger(__name__)


class Journey:
    def __init__(
        self,
        dispatcher: Dispatcher,
        request: Request,
        headers: bytes,
        sink: Sink,
        trip: RequestRecord,
        hint: Rank | None = None,
    ) -> None:
        """`hint` is the prefill engine that the client's gateway chose."""
        relay: Relay | None = None
        if request.options.stream and request.path in (CHAT, COMPLETIONS):
            relay = ChunkRelay(sink, request, resumable=request.is_resumable(parsers=dispatcher.settings.parsers))
        elif request.options.stream:
            relay = Relay(sink)
        self._dispatcher, self._relay, self._trip = dispatcher, relay, trip
        self._order = Order(dispatcher, request, headers, sink, trip, relay)
        self._prompt = describe(request)
        self._failures: list[Failure] = []
        self._move: str | None = None  # why the reply should go to another engine
        self._attempt = Attempt(self._order, self._job())
        self._attempt.job.prefill_hint = hint

    async def run(self) -> None:
        """Give the client its reply, or an error that names the cause."""
        relay, trip = self._relay, self._trip
        self._dispatcher.journeys.add(self)
        try:
            self._dispatcher.retries.admit(self._prompt.fingerprint, trip.arrived_at)
            while following := await self._try(self._attempt):
                self._attempt = following
        except Exception as error:
            self._refuse(error)
        finally:
            self._dispatcher.journeys.discard(self)
            # Either reference would make a cycle, and keep a large request until the next garbage collection.
            self._attempt.job.owner = None
            if relay:
                relay.on_start = None
                trip.output_tokens = trip.output_tokens or relay.tokens
                if relay.over and not trip.status:  # a client may hang up as soon as it has read the last event
                    trip.conclude(200)
        if relay and relay.started:
            self._order.sink.end()

    def watch(self, now: float) -> None:
        """Called several times a second."""
        attempt = self._attempt
        attempt.watch(now)
        if attempt.job.generated and attempt.call and attempt.call.rank.member.draining:
            self._ask_to_move("drain")

    def rebalance(self) -> None:
        self._ask_to_move("rebalance")

    async def _try(self, attempt: Attempt) -> Attempt | None:
        """Run an attempt, and return the next if there is to be one."""
        try:
            await attempt.begin()
            while not await attempt.complete():
                if move := await self._plan_move(attempt):
                    return move
        except AttemptError as error:
            attempt.close(abandoned=False)
            return await self._recover(attempt, error)
        except RevisionGoneError:
            attempt.close(abandoned=True)
            return self._retry(attempt.unjudged)
        except BaseException as error:
            attempt.close(abandoned=not isinstance(error, Exception))
            raise
        return None

    def _refuse(self, error: Exception) -> None:
        order, started = self._order, self._relay is not None and self._relay.started
        if isinstance(error, RejectedError) and not started:
            self._trip.conclude(error.status)
            order.sink.reply(error.status, error.headers + order.engine_headers, error.body)
            return
        if isinstance(error, RejectedError):
            error = HttpError(502, "reply_interrupted", f"An engine refused to go on with this reply ({error}).")
        refusal = as_http_error(error, self._trip.id)
        self._trip.conclude(refusal.status, refusal.code)
        if started:
            order.sink.write(refusal.events(order.request.path))
        else:
            order.sink.reply(refusal.status, refusal.headers, refusal.body)

    async def _recover(self, attempt: Attempt, error: AttemptError) -> Attempt:
        dispatcher, relay = self._dispatcher, self._relay
        failure = Failure(error.cause, error.rank, error.source, time.monotonic(), attempt.tokens)
        self._failures.append(failure)
        log.warning("request %s: %s", self._trip.id, error.summary)
        if relay and relay.started and not isinstance(relay, ChunkRelay):
            raise HttpError(502, "reply_interrupted", f"{error} in the middle of this reply.")
        dispatcher.retries.allow(self._failures, error, self._prompt.fingerprint, dispatcher.fleet.share_up)
        self._trip.failovers += 1
        dispatcher.telemetry.count_failover(error.cause)
        # Another revision may have other weights, so it may only replay the reply and be checked.
        resumes = error.cause != "resume" and dispatcher.fleet.can_resume_on(error.rank.revision)
        splice = await self._find_cut(error.rank) if resumes else None
        return self._retry([*attempt.unjudged, failure], splice, error.rank.revision if splice else None)

    def _retry(self, unjudged: Sequence[Failure], splice: Splice | None = None, revision: str | None = None) -> Attempt:
        job = self._job(splice, revision)
        if any(earlier.cause in ("transfer", "lease") for earlier in unjudged):
            job.whole = job.whole or "transfer-failed"
        return self._follow(job, splice, unjudged)

    def _ask_to_move(self, cause: str) -> None:
        call = self._attempt.call
        if self._attempt.job.movable and call and call.exchange and self._dispatcher.fleet.has_target(call.rank):
            self._move = cause
            call.exchange.wake()

    async def _plan_move(self, attempt: Attempt) -> Attempt | None:
        relay, call, cause, self._move = self._relay, attempt.call, self._move, None
        if not (cause and call and call.exchange and isinstance(relay, ChunkRelay)) or relay.finished:
            return None
        call.exchange.pause()
        splice = await self._find_cut(call.rank)
        attempt.job.movable = splice is not None or not relay.started
        # With an overlap the target must write the same tokens again, which is not worth the risk in a planned move.
        if attempt.job.movable and not (splice and splice.overlap) and not call.exchange.done:
            job = self._job(splice, call.rank.revision)
            if self._dispatcher.scheduler.receive(job, call.rank):
                self._trip.migrations += 1
                self._dispatcher.telemetry.count_migration(cause)
                move = self._follow(job, splice, attempt.unjudged)
                move.leaving = attempt
                return move
        call.exchange.resume()
        return None

    async def _find_cut(self, rank: Rank) -> Splice | None:
        async def read(ids: Sequence[int]) -> str | None:
            return await detokenize(self._dispatcher.fleet, rank, self._order.request, self._order.headers, ids)

        relay = self._relay
        return (
            await relay.find_cut(read) if isinstance(relay, ChunkRelay) and relay.started and relay.resumable else None
        )

    def _follow(self, job: Job, splice: Splice | None, unjudged: Sequence[Failure]) -> Attempt:
        if splice and isinstance(self._relay, ChunkRelay):
            self._relay.resume(splice)
        elif self._relay:
            self._relay.restart()
        job.arrived_at = self._trip.arrived_at
        return Attempt(self._order, job, splice.resume if splice else None, unjudged)

    def _job(self, splice: Splice | None = None, revision: str | None = None) -> Job:
        request = self._order.request
        generated, limit = len(splice.resume.output_ids) if splice else 0, request.max_tokens
        return Job(
            splice.resume.tokens if splice else self._prompt.tokens,
            blocks=self._prompt.blocks,
            max_tokens=limit and limit - generated,
            priority=self._trip.priority,
            streamed=self._relay is not None,
            whole=request.whole,
            avoid=suspects(self._failures),
            revision=revision,
            owner=self,
        )
