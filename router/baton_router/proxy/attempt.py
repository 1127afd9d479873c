"""One attempt at a request: its wait in the queue, its prefill step and its decode step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.vllm import handoff
from baton_core.vllm.request import EMBEDDINGS, Request, without_transfer_fields
from baton_router.endpoints.endpoint import rank_of
from baton_router.errors import Headers, HttpError
from baton_router.http.sink import Sink
from baton_router.proxy.calls import Call, RejectedError
from baton_router.proxy.leases import Lease, release
from baton_router.proxy.queue import Dispatcher
from baton_router.scheduling import Job, Placement
from baton_router.scheduling.retries import AttemptError, Failure
from baton_router.streams.chunks import ChunkRelay, StopFound
from baton_router.streams.relay import Relay
from baton_router.streams.splice import NotResumedError
from baton_router.streams.transcript import DivergedError
from baton_router.telemetry.record import RequestRecord

EXPORT_SECONDS = 10.0  # after this, the target of a move recomputes the KV cache instead
_BYTES = (b"content-type", b"application/octet-stream")


@dataclass(slots=True)
class Order:
    """What all attempts at one request share."""

    dispatcher: Dispatcher
    request: Request
    headers: bytes  # for the engines
    sink: Sink
    trip: RequestRecord
    relay: Relay | None  # None unless the reply is streamed

    @property
    def engine_headers(self) -> Headers:
        names = ((b"x-baton-prefill", self.trip.prefill), (b"x-baton-decode", self.trip.decode))
        return [(header, name.encode()) for header, name in names if name]


class Attempt:
    def __init__(
        self, order: Order, job: Job, resume: handoff.Continuation | None = None, unjudged: Sequence[Failure] = ()
    ) -> None:
        """`unjudged` are earlier failures, which count against their engines if this attempt shows the request good."""
        self.job = job
        self.unjudged = list(unjudged)
        self.call: Call | None = None
        self.leaving: Attempt | None = None  # in a move, the attempt whose stream is paused but still open
        self._order, self._resume = order, resume
        self._lease: Lease | None = None

    @property
    def tokens(self) -> int:
        """How many its engine has streamed."""
        relay = self._order.relay
        return relay.tokens - (len(self._resume.output_ids) if self._resume else 0) if relay else 0

    async def begin(self) -> None:
        """Go as far as sending the decode step."""
        order, trip, relay = self._order, self._order.trip, self._order.relay
        placement = self.job.placement or await order.dispatcher.place(self.job)
        if trip.first_token_at is None:
            trip.placed_at, trip.prefilled_at, trip.fallback = time.monotonic(), None, placement.reason
            trip.prefill = placement.prefill.name if placement.prefill else None
        trip.decode = placement.decode.name
        lease = self._lease = await (self._export(self.leaving) if self.leaving else self._prefill(placement))
        if isinstance(relay, ChunkRelay):
            relay.cached_tokens, self.job.movable = trip.cached_tokens, relay.wants_ids
        body = handoff.decode_step(
            order.request, lease.params if lease else None, self._resume, token_ids=self.job.movable
        )
        self.call = Call(rank_of(placement.decode), lease.source if lease else None)
        exchange = await self.call.send(order.request.path, body, order.headers, relay.feed if relay else None)
        if relay:
            relay.source, relay.on_start = exchange, self._start

    async def complete(self) -> bool:
        """True once the client has been given the whole reply, and False if the call was woken before that."""
        call, order = self.call, self._order
        assert call and call.exchange
        if not await (self._stream(call, order.relay) if order.relay else call.wait()):
            return False
        if order.relay and call.exchange.streamed:
            self._succeed(call, order.relay.usage)
            return True
        if order.request.path == EMBEDDINGS and _BYTES in call.headers:
            self._succeed(call, None)
            layout = [(name, value) for name, value in call.exchange.headers.items() if name == b"metadata"]
            order.sink.reply(200, [_BYTES, *layout, *order.engine_headers], call.exchange.body)
            return True
        reply = await call.read()
        if order.relay and order.relay.started:
            raise await call.failure("error", "did not stream its reply")
        self._succeed(call, reply.usage)
        order.sink.reply(200, call.headers + order.engine_headers, without_transfer_fields(call.exchange.body))
        return True

    def close(self, *, abandoned: bool) -> None:
        """Free whatever the attempt still holds. It is `abandoned` if nothing was wrong with its engine."""
        order, call, lease = self._order, self.call, self._lease
        if self.leaving:
            self.leaving.close(abandoned=True)
        if call:
            call.close()
            if lease and lease.may_be_unclaimed(call, abandoned=abandoned):
                order.dispatcher.send_off(release(order.dispatcher, order.request, order.headers, lease, call))
        self.call = self.leaving = None
        order.dispatcher.finish(self.job)

    def watch(self, now: float) -> None:
        """Note the progress of the call under way, and end it if it has stalled."""
        call, relay, job = self.call, self._order.relay, self.job
        if not call:
            return
        if (tokens := self.tokens) != job.generated:
            job.generated = tokens
            call.heard_at = call.rank.member.progress_at[call.rank.index] = now
        replaceable = not (relay and relay.started) or (isinstance(relay, ChunkRelay) and relay.resumable)
        job.movable &= replaceable
        stall_seconds = self._order.dispatcher.settings.stall_timeout
        call.watch(now, stall_seconds, streamed=bool(relay), flowing=tokens > 0, replaceable=replaceable)

    async def _prefill(self, placement: Placement) -> Lease | None:
        order, trip, dispatcher = self._order, self._order.trip, self._order.dispatcher
        if not placement.prefill:
            dispatcher.telemetry.count_fallback(placement.reason)
            return None
        call = self.call = Call(rank_of(placement.prefill))
        await call.send(*handoff.prefill_step(order.request, self._resume), order.headers)
        await call.wait()
        reply = await call.read()
        usage = reply.usage or handoff.Usage()
        call.rank.member.credit(call.rank.index)
        dispatcher.scheduler.prefilled(self.job, usage.prompt, usage.cached)
        dispatcher.arm()
        if trip.first_token_at is None:
            trip.prefilled_at, trip.prompt_tokens, trip.cached_tokens = time.monotonic(), usage.prompt, usage.cached
        if not (params := reply.handoff):
            trip.fallback = "no-handoff"
            dispatcher.telemetry.count_fallback(trip.fallback)
            return None
        return Lease(params, call.rank, self.job.tokens)

    async def _export(self, leaving: "Attempt") -> Lease | None:
        """Lease the KV cache of the engine being left, while its stream is still open and so holds the blocks."""
        assert leaving.call
        order, lease = self._order, None
        if self._resume:
            lease = await Lease.take(leaving.call.rank, order.request, self._resume, order.headers, EXPORT_SECONDS)
        leaving.close(abandoned=True)
        self.leaving = None
        return lease

    async def _stream(self, call: Call, relay: Relay) -> bool:
        """Wait while the relay does the work."""
        assert call.exchange
        try:
            if not await call.wait():
                return False
            if call.exchange.streamed and not relay.finish(cleanly=True):
                raise await call.failure("error", "ended the stream too early")
        except AttemptError:
            if not relay.finish(cleanly=False):
                raise
        except StopFound:
            pass
        except DivergedError:
            message = "An engine failed in the middle of this reply, and another did not write the same beginning."
            raise HttpError(502, "reply_interrupted", message) from None
        except (NotResumedError, RejectedError):
            if not self._resume:
                raise
            raise AttemptError("resume", call.rank, "would not carry the reply on") from None
        return True

    def _start(self, first: bool) -> None:
        """The engine has streamed a token."""
        order = self._order
        assert self.call
        if first:
            order.trip.first_token_at = time.monotonic()
            order.sink.start(self.call.headers + order.engine_headers)
        self._judge(self.call, finished=False)
        order.dispatcher.scheduler.started(self.job)
        order.dispatcher.arm()

    def _succeed(self, call: Call, usage: handoff.Usage | None) -> None:
        order, trip = self._order, self._order.trip
        self._judge(call, finished=True)
        trip.conclude(200)
        if usage:
            trip.prompt_tokens, trip.output_tokens = usage.prompt, usage.output
        output_tokens = trip.output_tokens or (order.relay.tokens if order.relay else None)
        order.dispatcher.finish(self.job, True, None if self._resume else trip.prompt_tokens, output_tokens)

    def _judge(self, call: Call, *, finished: bool) -> None:
        """A first token clears the request of failures at the start, and only its end of those in mid-reply."""
        dispatcher, failures, self.unjudged = self._order.dispatcher, self.unjudged, []
        for failure in failures:
            if failure.cause == "error" and failure.tokens and not finished:
                self.unjudged.append(failure)
            elif failure.cause == "transfer" and failure.source:
                dispatcher.fleet.blame_pair(failure.source, failure.rank)
            elif failure.cause == "error":
                failure.rank.member.blame()
        call.rank.member.credit(call.rank.index)
        if call.source:
            dispatcher.fleet.credit_pair(call.source, call.rank)
            dispatcher.telemetry.count_handoff()
            call.source = None
