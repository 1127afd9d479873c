"""One request's way through the engines: queue, prefill and decode, and again elsewhere if it fails or must move.

A move is an attempt like any other, whose prefill engine is the one that has been writing the reply.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from baton_core import handoff
from baton_core.request import CHAT, COMPLETIONS, Request, without_transfer_fields
from baton_router.calls import Call, RejectedError
from baton_router.dispatch import Dispatcher
from baton_router.errands import Lease, detokenize, release
from baton_router.members import Rank, rank_of
from baton_router.prompts import describe
from baton_router.refusal import Headers, Refusal, as_refusal
from baton_router.retries import AttemptError, Failure, suspects
from baton_router.scheduling import Job, Placement
from baton_router.sink import Sink
from baton_router.streams.chunks import ChunkRelay, StopFound
from baton_router.streams.relay import Relay
from baton_router.streams.splice import NotResumedError, Splice
from baton_router.streams.transcript import DivergedError
from baton_router.trip import Trip

log = logging.getLogger(__name__)

EXPORT_SECONDS = 10.0  # after this, the target recomputes the KV cache instead


@dataclass(slots=True)
class _Attempt:
    job: Job
    splice: Splice | None = None
    leaving: "_Attempt | None" = None  # in a move, the attempt whose stream is paused but still open
    call: Call | None = None
    tokens_before: int = 0

    @property
    def resume(self) -> handoff.Continuation | None:
        return self.splice.resume if self.splice else None


class Journey:
    def __init__(
        self, dispatcher: Dispatcher, request: Request, headers: bytes, sink: Sink, trip: Trip, hint: Rank | None = None
    ) -> None:
        self._dispatcher, self._request, self._headers = dispatcher, request, headers
        self._sink, self._trip, self._hint = sink, trip, hint
        self._prompt = describe(request)
        self._failures: list[Failure] = []
        self._judged = 0  # how many of those have been held against their engines
        self._move: str | None = None  # why the reply should go to another engine
        self._relay: Relay | None = None
        if request.options.stream and request.path in (CHAT, COMPLETIONS):
            resumable = request.is_resumable(parsers=dispatcher.settings.parsers)
            self._relay = ChunkRelay(sink, self._start, request, resumable=resumable)
        elif request.options.stream:
            self._relay = Relay(sink, self._start)
        self._attempt = _Attempt(self._job())

    async def run(self) -> None:
        """Give the client its reply, or an error that names the cause."""
        relay, trip = self._relay, self._trip
        self._dispatcher.journeys.add(self)
        try:
            self._dispatcher.retries.admit(self._prompt.fingerprint, trip.arrived_at)
            await self._travel()
        except Exception as error:
            await self._refuse(error)
        finally:
            self._dispatcher.journeys.discard(self)
            self._attempt.job.owner = None  # a cycle would keep a large request until the next garbage collection
            if relay:
                relay.close()
                trip.output_tokens = (relay.usage and relay.usage.output) or relay.tokens
        if relay and relay.started:
            await self._sink.end()

    def watch(self, now: float) -> None:
        """Called several times a second."""
        attempt, relay = self._attempt, self._relay
        if not (call := attempt.call):
            return
        flowing = bool(relay and relay.started and relay.tokens > attempt.tokens_before)
        if relay and flowing and (generated := relay.tokens - attempt.tokens_before) != attempt.job.generated:
            attempt.job.generated = generated
            call.heard_at = call.rank.member.progress_at = now
        replaceable = not (relay and relay.started) or (isinstance(relay, ChunkRelay) and relay.resumable)
        stall_seconds = self._dispatcher.settings.stall_timeout
        call.watch(now, stall_seconds, streamed=bool(relay), flowing=flowing, replaceable=replaceable)
        if attempt.job.movable and not replaceable:
            attempt.job.movable = False
        if attempt.job.movable and flowing and call.rank.member.draining:
            self._ask_to_move("drain")

    def rebalance(self) -> None:
        self._ask_to_move("rebalance")

    async def _refuse(self, error: Exception) -> None:
        started = self._relay is not None and self._relay.started
        if isinstance(error, RejectedError) and not started:
            self._trip.conclude(error.status)
            await self._sink.reply(error.status, [*error.headers, *self._names()], error.body)
            return
        if isinstance(error, RejectedError):
            error = Refusal(502, "reply_interrupted", f"An engine refused to go on with this reply ({error}).")
        refusal = as_refusal(error, self._trip.id)
        self._trip.conclude(refusal.status, refusal.code)
        if started:
            self._sink.write(refusal.events(self._request.path))
        else:
            await self._sink.reply(refusal.status, refusal.headers, refusal.body)

    async def _travel(self) -> None:
        while True:
            attempt = self._attempt
            try:
                if not (following := await self._try(attempt)):
                    return
            except AttemptError as error:
                self._leave(attempt)
                following = await self._recover(attempt, error)
            except BaseException:
                self._leave(attempt)
                raise
            self._attempt = following

    async def _try(self, attempt: _Attempt) -> _Attempt | None:
        """Run an attempt to the end of the reply, or to a move, which it returns."""
        job, trip = attempt.job, self._trip
        placement = job.placement or await self._dispatcher.place(job)
        if trip.first_token_at is None:
            trip.placed_at, trip.prefilled_at, trip.fallback = time.monotonic(), None, placement.reason
            trip.prefill = placement.prefill.name if placement.prefill else None
        trip.decode = placement.decode.name
        lease = await self._export(attempt) if attempt.leaving else await self._prefill(attempt, placement)
        call = attempt.call = Call(rank_of(placement.decode), lease.source if lease else None)
        try:
            return await self._decode(attempt, call, lease)
        except BaseException as error:
            if lease and lease.may_be_unclaimed(call, cancelled=not isinstance(error, Exception)):
                self._dispatcher.send_off(release(self._dispatcher, self._request, self._headers, lease, call))
            raise

    async def _prefill(self, attempt: _Attempt, placement: Placement) -> Lease | None:
        if not placement.prefill:
            self._dispatcher.telemetry.count_fallback(placement.reason)
            return None
        call = attempt.call = Call(rank_of(placement.prefill))
        await call.send(*handoff.prefill_step(self._request, attempt.resume), self._headers)
        while not await call.wait():
            pass
        reply, trip = await call.read(), self._trip
        usage = reply.usage or handoff.Usage()
        call.rank.member.credit()
        self._dispatcher.scheduler.prefilled(attempt.job, usage.prompt, usage.cached)
        self._dispatcher.arm()
        if trip.first_token_at is None:
            trip.prefilled_at, trip.prompt_tokens, trip.cached_tokens = time.monotonic(), usage.prompt, usage.cached
        if not (params := reply.handoff):
            trip.fallback = "no-handoff"
            self._dispatcher.telemetry.count_fallback(trip.fallback)
            return None
        return Lease(params, call.rank, attempt.job.tokens)

    async def _export(self, attempt: _Attempt) -> Lease | None:
        """Lease the KV cache of the engine being left, while its stream is still open and so holds the blocks."""
        assert attempt.leaving and attempt.leaving.call
        source, lease = attempt.leaving.call.rank, None
        if attempt.splice:
            lease = await Lease.take(source, self._request, attempt.splice.resume, self._headers, EXPORT_SECONDS)
        self._leave(attempt.leaving)
        attempt.leaving = None
        return lease

    async def _decode(self, attempt: _Attempt, call: Call, lease: Lease | None) -> _Attempt | None:
        relay = self._relay
        chunks = relay if isinstance(relay, ChunkRelay) else None
        wants_ids = bool(chunks and chunks.wants_ids)
        body = handoff.decode_step(self._request, lease.params if lease else None, attempt.resume, token_ids=wants_ids)
        if chunks:
            chunks.cached_tokens = self._trip.cached_tokens
        exchange = await call.send(self._request.path, body, self._headers, relay.feed if relay else None)
        del body
        if relay:
            relay.source, attempt.job.movable = exchange, wants_ids
        if relay and await self._stream(attempt, call, relay):
            return self._attempt
        if not (relay and exchange.streamed):
            await self._answer(attempt, call)
        return None

    async def _stream(self, attempt: _Attempt, call: Call, relay: Relay) -> bool:
        """Wait while the relay does the work. True if the reply is to move, with `_attempt` set to the move."""
        assert call.exchange
        try:
            while not await call.wait():
                if await self._plan_move(attempt, call):
                    return True
            if not call.exchange.streamed:
                return False
            if not relay.finish(cleanly=True):
                raise await call.failure("error", "ended the stream too early")
        except AttemptError:
            if not relay.finish(cleanly=False):
                raise
        except StopFound:
            pass
        except DivergedError:
            message = "An engine failed in the middle of this reply, and another did not write the same beginning."
            raise Refusal(502, "reply_interrupted", message) from None
        except (NotResumedError, RejectedError) as error:
            if isinstance(error, RejectedError) and not attempt.splice:
                raise
            raise AttemptError("resume", call.rank, "would not carry the reply on") from None
        self._succeed(attempt, call, relay.usage, relay.tokens)
        return False

    async def _answer(self, attempt: _Attempt, call: Call) -> None:
        assert call.exchange
        while not await call.wait():
            pass
        reply = await call.read()
        if self._relay and self._relay.started:
            raise await call.failure("error", "did not stream its reply")
        self._succeed(attempt, call, reply.usage, None)
        await self._sink.reply(200, [*call.headers, *self._names()], without_transfer_fields(call.exchange.body))

    def _start(self, first: bool) -> None:
        """An attempt has produced its first token."""
        attempt = self._attempt
        assert attempt.call
        if first:
            self._trip.first_token_at = time.monotonic()
            self._sink.start([*attempt.call.headers, *self._names()])
        self._judge(attempt.call)
        self._dispatcher.scheduler.started(attempt.job)
        self._dispatcher.arm()

    def _succeed(self, attempt: _Attempt, call: Call, usage: handoff.Usage | None, tokens: int | None) -> None:
        trip = self._trip
        self._judge(call)
        trip.conclude(200)
        if usage:
            trip.prompt_tokens, trip.output_tokens = usage.prompt, usage.output
        self._dispatcher.finish(
            attempt.job, True, None if attempt.splice else trip.prompt_tokens, trip.output_tokens or tokens
        )

    def _judge(self, call: Call) -> None:
        """The request has proved good, so only now do its earlier failures count against the engines."""
        fleet = self._dispatcher.fleet
        for failure in self._failures[self._judged :]:
            if failure.cause == "transfer" and failure.source:
                fleet.blame_pair(failure.source, failure.rank)
            elif failure.cause == "error":
                failure.rank.member.blame()
        self._judged = len(self._failures)
        call.rank.member.credit()
        if call.source:
            fleet.credit_pair(call.source, call.rank)
            self._dispatcher.telemetry.count_handoff()
            call.source = None

    def _leave(self, attempt: _Attempt) -> None:
        if attempt.leaving:
            self._leave(attempt.leaving)
        if attempt.call:
            attempt.call.close()
            attempt.call = None
        self._dispatcher.finish(attempt.job)

    async def _recover(self, attempt: _Attempt, error: AttemptError) -> _Attempt:
        dispatcher, relay, fleet = self._dispatcher, self._relay, self._dispatcher.fleet
        tokens = relay.tokens - attempt.tokens_before if relay else 0
        self._failures.append(Failure(error.cause, error.rank, error.source, time.monotonic(), tokens))
        log.warning("request %s: %s", self._trip.id, error.summary)
        if relay and relay.started and not isinstance(relay, ChunkRelay):
            raise Refusal(502, "reply_interrupted", f"{error} in the middle of this reply.")
        dispatcher.retries.allow(self._failures, error, self._prompt.fingerprint, fleet.share_up)
        self._trip.failovers += 1
        dispatcher.telemetry.count_failover(error.cause)
        # Another revision may have other weights, so it may only replay the reply and be checked.
        revision, splice = error.rank.revision, None
        if isinstance(relay, ChunkRelay) and error.cause != "resume" and fleet.can_resume_on(revision):
            splice = await self._find_cut(relay, error.rank)
        return self._follow(self._job(splice, revision if splice else None), splice)

    def _ask_to_move(self, cause: str) -> None:
        call = self._attempt.call
        if call and call.exchange and self._dispatcher.fleet.has_target(call.rank):
            self._move = cause
            call.exchange.wake()

    async def _plan_move(self, attempt: _Attempt, call: Call) -> bool:
        relay, cause, self._move = self._relay, self._move, None
        if not cause or not call.exchange or not isinstance(relay, ChunkRelay) or relay.finished:
            return False
        call.exchange.pause()
        splice = await self._find_cut(relay, call.rank)
        attempt.job.movable = splice is not None or not relay.started
        # With an overlap the target must write the same tokens again, which is not worth the risk in a planned move.
        if attempt.job.movable and not (splice and splice.overlap) and not call.exchange.done:
            job = self._job(splice, call.rank.revision)
            if self._dispatcher.scheduler.receive(job, call.rank):
                self._attempt = self._follow(job, splice)
                self._attempt.leaving = attempt
                self._trip.migrations += 1
                self._dispatcher.telemetry.count_migration(cause)
                return True
        call.exchange.resume()
        return False

    async def _find_cut(self, relay: ChunkRelay, rank: Rank) -> Splice | None:
        async def read(ids: Sequence[int]) -> str | None:
            return await detokenize(self._dispatcher.fleet, rank, self._request, self._headers, ids)

        return await relay.find_cut(read) if relay.started and relay.resumable else None

    def _follow(self, job: Job, splice: Splice | None) -> _Attempt:
        relay = self._relay
        if splice and isinstance(relay, ChunkRelay):
            relay.resume(splice)
        elif relay:
            relay.restart()
        job.arrived_at = self._trip.arrived_at
        return _Attempt(job, splice, tokens_before=relay.tokens if relay else 0)

    def _job(self, splice: Splice | None = None, revision: str | None = None) -> Job:
        request, failures = self._request, self._failures
        generated = len(splice.resume.output_ids) if splice else 0
        transfer_failed = any(failure.cause in ("transfer", "lease") for failure in failures[self._judged :])
        return Job(
            len(splice.resume.prompt_ids) + generated if splice else self._prompt.tokens,
            blocks=self._prompt.blocks,
            max_tokens=request.max_tokens and request.max_tokens - generated,
            priority=self._trip.priority,
            streamed=self._relay is not None,
            whole=request.whole or ("transfer-failed" if transfer_failed else None),
            avoid=suspects(failures),
            revision=revision,
            prefill_hint=None if failures else self._hint,
            owner=self,
        )

    def _names(self) -> Headers:
        names = ((b"x-baton-prefill", self._trip.prefill), (b"x-baton-decode", self._trip.decode))
        return [(header, name.encode()) for header, name in names if name]
