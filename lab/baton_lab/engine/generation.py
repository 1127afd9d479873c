"""One request's way through a simulated rank, from claiming its KV cache to its last event."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator

import msgspec
import xxhash
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_lab.engine.rank import Rank, Watcher
from baton_lab.engine.replies import Reply
from baton_lab.engine.requests import ApiError, Json
from baton_lab.engine.sequence import Sequence
from baton_lab.engine.settings import Faults, Settings
from baton_lab.engine.side_channel import Claim, MisuseError, SideChannel, TransferError
from baton_lab.engine.tokens import block_hashes, pack
from baton_lab.engine.weights import Weights
from baton_router.http.sse import DONE

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


def json_response(document: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")


class _EndedEarlyError(Exception):
    """A fault has ended the stream."""


class _EventStream:
    """The body of a streamed reply. It uses up the faults that are set for the next stream."""

    def __init__(self, send: Send, faults: Faults) -> None:
        self._send = send
        self._events_sent = 0
        self._malformed_after_events = faults.malformed_after_events
        self._malformed_event = b"data: %b\n\n" % faults.malformed_data
        self._done_after_events = faults.done_after_events
        faults.malformed_after_events = None
        faults.done_after_events = None

    async def write(self, events: Iterable[bytes]) -> None:
        for event in events:
            if self._events_sent == self._done_after_events:
                await self._write_chunk(DONE)
                raise _EndedEarlyError
            malformed = self._events_sent == self._malformed_after_events
            await self._write_chunk(self._malformed_event if malformed else event)
            self._events_sent += 1

    async def _write_chunk(self, chunk: bytes) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})


class Generation:
    def __init__(
        self,
        reply: Reply,
        rank: Rank,
        channel: SideChannel,
        settings: Settings,
        faults: Faults,
        on_misuse: Callable[[str], None],
        weights: Weights,
    ) -> None:
        self._reply = reply
        self._rank = rank
        self._channel = channel
        self._settings = settings
        self._faults = faults
        self._on_misuse = on_misuse
        self._transfer_params: Json = {}  # an engine with no KV connector ignores them
        if settings.role:
            self._transfer_params = reply.body.kv_transfer_params or {}
        self._unpaused = weights.unpaused
        self._checkpoint = weights.checkpoint
        # As in vLLM, the cache knows an adapter by its name and path, and knows nothing of a checkpoint.
        adapter = weights.adapter_for(reply.model)
        self._cache_seed = xxhash.xxh3_64_intdigest(repr((adapter, reply.body.cache_salt)).encode())
        self._sequences: list[Sequence] = []
        self._claim: Claim | None = None
        self._leased: Json | None = None
        self._error: ApiError | None = None
        self._woken = asyncio.Event()

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises ApiError if the request fails before any of the reply has been sent."""
        try:
            if self._reply.body.stream:
                await self._stream(send)
            else:
                response = json_response(await self._whole())
                await response(scope, receive, send)
        finally:
            if self._claim:
                self._claim.close(notify=not self._rank.dead)
            for sequence in self._sequences:
                if not self._finished(sequence):
                    self._rank.remove(sequence)

    def abort(self) -> None:
        """End the reply where it is, as vLLM does when it is told to stop."""
        for sequence, output in zip(self._sequences, self._reply.outputs, strict=False):
            self._rank.remove(sequence)
            if not self._finished(sequence):
                generated = self._rank.model.generated(sequence)
                del output.tokens[generated:]
                del output.texts[generated:]
                output.finish_reason = "abort"
                output.stop_reason = None
        self._woken.set()

    async def _whole(self) -> Json:
        await self._start()
        while not self._over:
            await self._wait()
        self._count_cached_tokens()
        first = self._sequences[0]
        if first.lease and self._finished(first):
            self._leased = self._channel.lease(first, self._digest, self._reply.id)
        return self._reply.whole() | {"kv_transfer_params": self._leased}

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        with contextlib.suppress(_EndedEarlyError):
            await self._write_events(_EventStream(send, self._faults))
        await send({"type": "http.response.body"})

    async def _write_events(self, stream: _EventStream) -> None:
        reply = self._reply
        await stream.write(reply.after_headers())
        opening = reply.begin()  # an iterator, so its events are sent only once
        try:
            await self._start()
            sent = [0] * len(self._sequences)
            ended: set[int] = set()
            while len(ended) < len(sent):
                await self._wait()
                await stream.write(opening)
                await stream.write(self._new_events(sent, ended))
        except ApiError as error:
            await stream.write(opening)
            await stream.write(reply.fail(error))
        else:
            self._count_cached_tokens()
            await stream.write(reply.end())

    def _new_events(self, sent: list[int], ended: set[int]) -> Iterator[bytes]:
        size = self._faults.tokens_per_event * self._settings.tokens_per_step
        for index, (sequence, output) in enumerate(zip(self._sequences, self._reply.outputs, strict=True)):
            while index not in ended:
                start = sent[index]
                end = min(start + size, len(output.tokens))
                if end > self._rank.model.generated(sequence):
                    break
                sent[index] = end
                if end == len(output.tokens):
                    ended.add(index)
                yield from self._reply.tokens(index, start, end)

    async def _wait(self) -> None:
        await self._woken.wait()
        self._woken.clear()
        if self._error:
            raise self._error

    async def _start(self) -> None:
        await self._unpaused.wait()
        try:
            self._check_handoff()
            if self._transfer_params.get("do_remote_prefill"):
                self._claim = await Claim.open(
                    self._transfer_params, self._digest, self._settings.revision, self._faults
                )
                self._claim.keep_renewing(self._rank, self._settings.lease_seconds)
        except MisuseError as error:
            self._on_misuse(str(error))
            raise ApiError(500, f"Misuse of the handoff (docs/vllm.md, section 1), {error}") from None
        except TransferError as error:
            failure = self._transfer_failed(str(error))
            if failure:
                raise failure from None

        settings = self._settings
        for output in self._reply.outputs:
            tokens = output.prompt + output.tokens if settings.prefix_caching else []
            sequence = Sequence(
                len(output.prompt),
                len(output.tokens),
                block_hashes(tokens, settings.block_tokens, self._cache_seed),
                lease=bool(self._transfer_params.get("do_remote_decode")),
                pull=self._claim is not None,
            )
            self._sequences.append(sequence)
            watcher = Watcher(
                self._woken,
                every_token=bool(self._reply.body.stream),
                finish_reason=output.finish_reason,
                on_pulled=self._pulled,
                on_expired=self._expired,
            )
            self._rank.add(sequence, watcher)

    def _check_handoff(self) -> None:
        body = self._reply.body
        params = self._transfer_params
        if "kv_transfer_params" in (body.vllm_xargs or {}):
            raise MisuseError("rule 1: vllm_xargs holds kv_transfer_params")
        if not (params.get("do_remote_prefill") or params.get("do_remote_decode")):
            return
        if (body.n or 1) > 1:
            raise MisuseError("rule 4: a handoff with n > 1")
        if len(self._reply.outputs) > 1:
            raise MisuseError("rule 3: a handoff with a list of prompts")
        if params.get("do_remote_prefill") and self._settings.role == "prefill":
            raise MisuseError("rule 7: a kv_producer was asked to pull")
        media = msgspec.json.encode(body.media).lower()
        if b'"http://' in media or b'"https://' in media:
            raise MisuseError("rule 8: a handoff with a remote media URL")

    def _pulled(self) -> None:
        if not self._claim:
            return
        if self._claim.broken:
            self._error = self._transfer_failed("the source went away during the transfer")
            if self._error:
                self._woken.set()
        else:
            self._rank.metrics.pulled(self._sequences[0], self._transfer_params["tp_size"])
        self._claim.close(notify=True)

    def _expired(self) -> None:
        if self._leased:
            self._channel.forget(self._leased)

    def _transfer_failed(self, cause: str) -> ApiError | None:
        """As in vLLM, only the log has the cause."""
        logger.warning("KV transfer for %r failed: %s", self._reply.id, cause)
        self._rank.metrics.failed_transfers += 1
        if self._settings.recompute:
            return None
        self._rank.metrics.outcomes["error"] += 1
        return ApiError(500, "Internal server error")

    def _count_cached_tokens(self) -> None:
        if not self._settings.report_cached_tokens:
            return
        first = self._sequences[0]
        if first.pull:
            self._reply.cached_tokens = self._transfer_params.get("remote_prefill_cached_tokens")
        else:
            self._reply.cached_tokens = first.cached_tokens

    def _finished(self, sequence: Sequence) -> bool:
        return self._rank.model.generated(sequence) == sequence.output_tokens

    @property
    def _over(self) -> bool:
        """Whether every output is complete, or has been cut short by `abort`."""
        generated = [self._rank.model.generated(sequence) for sequence in self._sequences]
        return not self._error and generated == [len(output.tokens) for output in self._reply.outputs]

    @property
    def _digest(self) -> int:
        prompt = pack(self._reply.outputs[0].prompt)
        return xxhash.xxh3_64_intdigest(prompt + self._checkpoint.encode(), self._cache_seed)
