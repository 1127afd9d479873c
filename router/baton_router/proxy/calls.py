"""A request's call to one engine, and what its end means."""

import asyncio
import time
from collections.abc import Callable

from baton_core.vllm.handoff import BUSY_STATUSES, HEARTBEAT_SECONDS, Reply, read_reply
from baton_core.vllm.ranks import obeys_rank_header
from baton_core.vllm.request import error_message, is_refusal
from baton_router.endpoints.endpoint import Rank
from baton_router.errors import HttpError
from baton_router.http.client import Body, Exchange, LocalError, NoAnswerError, TransportError
from baton_router.http.sink import JSON, Headers
from baton_router.scheduling.retries import Cause
from baton_router.streams.relay import ReportedError

LONGEST_SILENCE_SECONDS = 4 * 3600.0  # on an engine that is otherwise at work
_FROZEN_SECONDS = 10.0
_ARRIVAL_SECONDS = 2.0  # by when a request that was sent has been tokenized, and shows in the engine's metrics
_SHORTAGE_PAUSES_SECONDS = (0.05, 0.15, 0.3, 0.5)  # in which other requests may end, and free what the router lacks


class RejectedError(Exception):
    """An engine's 4xx or 501, which goes to the client as it is unless another engine accepts the request."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        super().__init__(status)
        self.status = status
        self.headers = headers
        self.body = body


class AttemptError(Exception):
    """One attempt at a request has failed, through no mistake of the client's that an engine could name."""

    def __init__(
        self,
        cause: Cause,
        rank: Rank,
        problem: str,
        *,
        source: Rank | None = None,
        quote: str = "",
        refusal: RejectedError | None = None,
    ) -> None:
        self.summary = f"Engine {rank.name} {problem}"  # for the log, since the engine's own words may quote the prompt
        super().__init__(f"{self.summary} ({quote})" if quote else self.summary)
        self.cause = cause
        self.rank = rank
        self.source = source  # the engine that it was to pull from
        self.refusal = refusal  # for the client, if the request is not tried again


class _LateError(Exception):
    def __init__(self, cause: Cause, problem: str) -> None:
        super().__init__(problem)
        self.cause = cause


class Call:
    """`source` is the engine whose KV cache this one is to pull, until it has shown that it did."""

    def __init__(self, rank: Rank, source: Rank | None = None) -> None:
        self.rank = rank
        self.source = source
        self.exchange: Exchange | None = None
        self.roams = False  # the server may run it on any of its ranks
        self._sent_at = time.monotonic()
        self._heard_at = self._sent_at
        self._expired_leases = source.expired_leases if source else None

    async def send(
        self, path: str, body: Body | None, headers: bytes, on_stream: Callable[[bytes], None] | None = None
    ) -> Exchange:
        endpoint = self.rank.endpoint
        if endpoint.paused_at:  # since it was chosen, as during the prefill step
            raise AttemptError("paused", self.rank, "was paused")
        self.roams = bool(self.rank.header) and not obeys_rank_header(path, endpoint.version.text)
        pauses = iter(_SHORTAGE_PAUSES_SECONDS)
        while not self.exchange:
            try:
                self.exchange = await endpoint.connections.send(path, body, headers + self.rank.header, on_stream)
            except LocalError as error:
                seconds = next(pauses, None)
                if seconds is None:
                    raise router_overloaded(self.rank.name, error) from None
                await asyncio.sleep(seconds)
            except TransportError as error:
                if not isinstance(error, NoAnswerError):  # which a full backlog causes too, so the probes decide
                    endpoint.record_unreachable(error)
                raise AttemptError("unreachable", self.rank, str(error)) from None
        return self.exchange

    async def wait(self) -> bool:
        """True once a good reply has ended, and False if woken before that."""
        assert self.exchange
        try:
            done = await self.exchange.wait()
        except TransportError as error:
            raise await self.diagnose("disconnect", str(error)) from None
        except _LateError as error:
            raise AttemptError(error.cause, self.rank, str(error), source=self.source) from None
        except ReportedError as error:
            raise await self._refused(error.status, [JSON], error.body) from None
        if done and self.exchange.status != 200:
            raise await self._refused(self.exchange.status, self.headers, self.exchange.body)
        return done

    async def parse_reply(self) -> Reply:
        """The reply that was not streamed, once it has ended."""
        assert self.exchange
        try:
            reply = read_reply(self.exchange.body)
        except (ValueError, RecursionError):
            raise await self.diagnose("error", "sent a reply that cannot be read") from None
        if reply.failed:
            raise await self.diagnose("error", "could not finish the reply")
        return reply

    @property
    def headers(self) -> Headers:
        return headers_for_client(self.exchange) if self.exchange else []

    def close(self) -> None:
        if self.exchange:
            self.exchange.close()

    def note_progress(self, now: float) -> None:
        self._heard_at = now
        if not self.roams:
            self.rank.endpoint.progress_at[self.rank.index] = now

    @property
    def _possible_ranks(self) -> list[Rank]:
        return [self.rank, *self.rank.endpoint.ranks.values()] if self.roams else [self.rank]

    @property
    def _loading_seconds(self) -> float:
        return max(rank.loading_seconds for rank in self._possible_ranks)

    def end(self, cause: Cause, problem: str) -> None:
        if self.exchange and not self.exchange.done:
            self.exchange.close(_LateError(cause, problem))

    def wait_out_pause(self, now: float, paused_at: float, *, streamed: bool, has_tokens: bool) -> None:
        """A reply that has begun is the trainer's to keep. Any other goes back to the queue.

        A paused engine renews no lease, and would write wrong text from one that ran out (docs/vllm.md, rule 2).
        """
        self._heard_at = now
        caught_up_at = min(rank.caught_up_at for rank in self._possible_ranks)
        may_have_lost_lease = self.source is not None and self.source.expired_leases != self._expired_leases
        has_begun_unseen = not streamed and caught_up_at > self._sent_at + _ARRIVAL_SECONDS and not may_have_lost_lease
        if not (has_tokens or has_begun_unseen):
            self.end("paused", "was paused")
        elif now > paused_at + LONGEST_SILENCE_SECONDS:
            self.end("stall", f"has been paused for {now - paused_at:.0f} s")

    def end_if_stalled(
        self, now: float, stall_seconds: float, *, streamed: bool, flowing: bool, replaceable: bool
    ) -> None:
        """Silence alone proves nothing, since a request may wait in the engine or write a long unstreamed reply.

        It counts when the whole engine makes no progress, or when tokens had been `flowing` and the reply is
        `replaceable`, so that a false alarm loses nothing.
        """
        exchange = self.exchange
        endpoint = self.rank.endpoint
        if not exchange or exchange.done:
            return
        if endpoint.health == "asleep" and replaceable:
            exchange.close(_LateError("asleep", "fell asleep"))
            return
        if exchange.pauses:
            self._heard_at = now
        quiet_seconds = now - self._heard_at
        progress_at = max(endpoint.progress_at[rank.index] for rank in self._possible_ranks)
        idle_seconds = min(quiet_seconds, now - progress_at)
        engine_stalled = idle_seconds > stall_seconds + self._loading_seconds
        is_pulling = self._is_pulling()
        if engine_stalled and is_pulling:
            exchange.close(_LateError("transfer", f"did not finish pulling the KV cache in {quiet_seconds:.0f} s"))
            return
        # A scrape may show the stream's own last tokens, so only later progress shows that the engine works on others.
        is_left_behind = replaceable and idle_seconds < quiet_seconds / 2
        stream_stalled = quiet_seconds > stall_seconds and flowing and (is_left_behind or not endpoint.counts_progress)
        engine_frozen = quiet_seconds > _FROZEN_SECONDS and endpoint.health == "silent" and replaceable
        if engine_stalled or stream_stalled or engine_frozen or quiet_seconds > LONGEST_SILENCE_SECONDS:
            if engine_stalled or not endpoint.counts_progress:
                endpoint.eject("suspended", "has stalled")
            exchange.close(_LateError("stall", f"made no progress for {quiet_seconds:.0f} s"))
            return
        # An engine that pulls after the lease has run out writes wrong text (docs/vllm.md, rule 2).
        is_unanswered = streamed and not exchange.status
        unclaimed_seconds = quiet_seconds if is_unanswered else idle_seconds
        if self.source and unclaimed_seconds > HEARTBEAT_SECONDS and (is_unanswered or not is_pulling):
            exchange.close(_LateError("lease", "did not take up the handoff in time"))

    def _is_pulling(self) -> bool:
        """An engine that froze in a pull looks the same as one that waits for it, but lets the lease expire."""
        if not (self.source and self._loading_seconds):
            return False
        return self._expired_leases is not None and self.source.expired_leases == self._expired_leases

    async def diagnose(self, cause: Cause, problem: str, quote: str = "") -> AttemptError:
        """Find out whether a failure was a crash, a failed transfer, or just what it seemed."""
        self.rank.endpoint.failed_at = time.monotonic()
        answered = bool(self.exchange and self.exchange.status)
        if await self.rank.endpoint.has_died():
            cause = "crash"
        elif await self.rank.endpoint.has_been_paused():
            cause = "paused"
        # vLLM's error does not mention the transfer, and on a Responses stream it only breaks the connection.
        elif self.source and answered and cause != "busy":
            cause = "transfer"
            await self.source.endpoint.has_died()
        elif cause == "disconnect":
            self.rank.endpoint.connections.drop_idle()
        return AttemptError(cause, self.rank, problem, source=self.source, quote=quote)

    async def _refused(self, status: int, headers: Headers, body: bytes) -> Exception:
        if status in BUSY_STATUSES or status == 401:
            self.rank.endpoint.failed_at = time.monotonic()
        if is_refusal(status):
            return RejectedError(status, headers, body)
        return await self.diagnose("busy" if status == 503 else "error", f"answered {status}", error_message(body))


def headers_for_client(exchange: Exchange) -> Headers:
    """Those of an engine's that a client needs."""
    return [(name, exchange.headers[name]) for name in (b"content-type", b"retry-after") if name in exchange.headers]


def router_overloaded(engine: str, error: LocalError) -> HttpError:
    return HttpError(503, "router_overloaded", f"Engine {engine} {error}.", retry_seconds=1)
