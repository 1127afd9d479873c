"""A request's call to one engine, and what its end means."""

import time
from collections.abc import Callable

import msgspec

from baton_core.vllm.handoff import HEARTBEAT_SECONDS, Reply, read_reply
from baton_router.endpoints.endpoint import Rank, has_died
from baton_router.errors import JSON, Headers
from baton_router.http.client import Exchange, SilenceError, UpstreamError
from baton_router.scheduling.retries import AttemptError, Cause
from baton_router.streams.relay import ReportedError

LONGEST_SILENCE_SECONDS = 4 * 3600.0  # on an engine that is otherwise at work
_FROZEN_SECONDS = 10.0


class RejectedError(Exception):
    """An engine's 4xx, which goes to the client as it is."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        super().__init__(status)
        self.status, self.headers, self.body = status, headers, body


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
        self.sent_at = self.heard_at = time.monotonic()

    async def send(
        self, path: str, body: bytes | None, headers: bytes, on_stream: Callable[[bytes], None] | None = None
    ) -> Exchange:
        try:
            self.exchange = await self.rank.member.origin.send(path, body, headers + self.rank.header, on_stream)
        except UpstreamError as error:
            if not isinstance(error, SilenceError):  # which a full backlog causes too, so the probes decide
                self.rank.member.lose(error)
            raise AttemptError("unreachable", self.rank, str(error)) from None
        return self.exchange

    async def wait(self) -> bool:
        """True once a good reply has ended, and False if woken before that."""
        assert self.exchange
        try:
            done = await self.exchange.wait()
        except UpstreamError as error:
            raise await self.failure("disconnect", str(error)) from None
        except _LateError as error:
            raise AttemptError(error.cause, self.rank, str(error), source=self.source) from None
        except ReportedError as error:
            raise await self._refused(error.status, [JSON], error.body) from None
        if done and self.exchange.status != 200:
            raise await self._refused(self.exchange.status, self.headers, self.exchange.body)
        return done

    async def read(self) -> Reply:
        """The reply that was not streamed, once it has ended."""
        assert self.exchange
        try:
            reply = read_reply(self.exchange.body)
        except ValueError:
            raise await self.failure("error", "sent a reply that cannot be read") from None
        if reply.failed:
            raise await self.failure("error", "could not finish the reply")
        return reply

    @property
    def headers(self) -> Headers:
        """Those of the engine's that a client needs."""
        found = self.exchange.headers if self.exchange else {}
        return [(name, found[name]) for name in (b"content-type", b"retry-after") if name in found]

    def close(self) -> None:
        if self.exchange:
            self.exchange.close()

    def watch(self, now: float, stall_seconds: float, *, streamed: bool, flowing: bool, replaceable: bool) -> None:
        """End the call if it has stalled.

        Silence alone proves nothing, since a request may wait in the engine or write a long reply that is not
        streamed. It counts when the whole engine makes no progress, or when tokens had been `flowing` and the reply is
        `replaceable`, so that a false alarm loses nothing.
        """
        exchange, member = self.exchange, self.rank.member
        if not exchange or exchange.done:
            return
        if exchange.pauses:
            self.heard_at = now
        quiet = now - self.heard_at
        idle = min(quiet, now - member.progress_at[self.rank.index])
        if (
            idle > stall_seconds
            or (quiet > stall_seconds and flowing and (replaceable or not member.counts_progress))
            or (quiet > _FROZEN_SECONDS and member.health == "silent" and replaceable)
            or quiet > LONGEST_SILENCE_SECONDS
        ):
            if idle > stall_seconds or not member.counts_progress:
                member.suspend("has stalled")
            exchange.close(_LateError("stall", f"made no progress for {quiet:.0f} s"))
        # An engine that pulls after the lease has run out writes wrong text (docs/vllm.md, rule 2).
        elif self.source and (quiet if streamed and not exchange.status else idle) > HEARTBEAT_SECONDS:
            exchange.close(_LateError("lease", "did not take up the handoff in time"))

    async def failure(self, cause: Cause, problem: str, quote: str = "") -> AttemptError:
        answered = bool(self.exchange and self.exchange.status)
        if await has_died(self.rank.member):
            cause = "crash"
        # vLLM's error does not mention the transfer, and on a Responses stream it only breaks the connection.
        elif self.source and answered and cause != "busy":
            cause = "transfer"
            await has_died(self.source.member)
        elif cause == "disconnect":
            self.rank.member.origin.drop_idle()
        return AttemptError(cause, self.rank, problem, source=self.source, quote=quote)

    async def _refused(self, status: int, headers: Headers, body: bytes) -> Exception:
        if 400 <= status < 500:
            return RejectedError(status, headers, body)
        return await self.failure("busy" if status == 503 else "error", f"answered {status}", _message_of(body))


def _message_of(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return body[:300].decode(errors="replace")
