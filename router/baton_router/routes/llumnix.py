"""Llumnix's `/generate` and `/generate_benchmark`.

Each becomes a `/v1/completions` request, whose reply a sink turns into Llumnix's. So they are scheduled, failed over
and migrated like any other request, and nothing else in the router knows of them. The request is streamed whenever
tokens are relayed or timed. Otherwise it is not, since a whole reply can start again however it was sampled.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from baton_core.errors import InputError
from baton_core.pool.routing import RouterSettings
from baton_core.vllm.request import Fields, Request
from baton_router.http.sink import BACKLOG_BYTES, JSON, Headers, Sink, Source
from baton_router.http.sse import KEEP_ALIVE, Framer, data_of
from baton_router.routes.completions import CompletionRequest, Completions
from baton_router.telemetry.record import RequestRecord

_MAX_SAMPLES = 16384  # vLLM's default limit
_MAX_REPEATED_BYTES = 8 * 2**20
_FRAMINGS = {"newline": (b"\n", b"application/x-ndjson"), "nul": (b"\0", b"application/octet-stream")}


class _Request(msgspec.Struct):
    prompt: str
    stream: bool | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=_MAX_SAMPLES)] | None = None
    best_of: int | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str = ""
    token_ids: list[int] | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: Any = None


class LlumnixRequest(CompletionRequest):
    """The completions request that one of Llumnix's becomes."""

    def __init__(self, fields: Fields, size_bytes: int) -> None:
        _check_reply_size(len(fields.get("prompt", b"")), samples=1)
        given = {name: fields[name] for name in _Request.__struct_fields__ if name in fields}
        try:
            asked = msgspec.json.decode(msgspec.json.encode(given), type=_Request)
        except msgspec.ValidationError as error:
            raise InputError(f"the body is not a Llumnix request: {error}") from None
        if asked.best_of not in (None, 1, asked.n):
            raise InputError("best_of must be 1 or equal to n: vLLM no longer picks the best of several samples")
        self.client_streams = bool(asked.stream)
        self.samples = asked.n or 1
        self.escaped_prompt = _escaped(asked.prompt)
        _check_reply_size(len(self.escaped_prompt), self.samples)
        for name in ("best_of", "echo", "stream", "stream_options"):
            fields.pop(name, None)
        super().__init__(fields | {"n": self.samples}, size_bytes)

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + len(self.escaped_prompt) * (1 + self.samples)

    def stream_tokens(self) -> None:
        """Have the engine stream its reply, with the ids that tell how many tokens a chunk has."""
        self.fields |= {"stream": True, "return_token_ids": True}
        self.options.stream = True
        self.options.return_token_ids = True


class Generate(Completions):
    request_type = LlumnixRequest

    def translate(
        self, request: Request, headers: dict[bytes, bytes], sink: Sink, record: RequestRecord, settings: RouterSettings
    ) -> Sink:
        assert isinstance(request, LlumnixRequest)
        transcript = _Transcript(request, record, headers)
        if request.client_streams or transcript.traced:
            request.stream_tokens()
        if request.client_streams:
            return _StreamedReply(sink, transcript, *_FRAMINGS[settings.generate_delimiter])
        return _WholeReply(sink, transcript, transcript.generated)

    def keep_alive_event(self, request: Request) -> bytes | None:
        assert isinstance(request, LlumnixRequest)
        return KEEP_ALIVE if request.client_streams else None


class GenerateBenchmark(Completions):
    request_type = LlumnixRequest

    def translate(
        self, request: Request, headers: dict[bytes, bytes], sink: Sink, record: RequestRecord, settings: RouterSettings
    ) -> Sink:
        assert isinstance(request, LlumnixRequest)
        request.stream_tokens()
        transcript = _Transcript(request, record, headers)
        return _WholeReply(sink, transcript, transcript.benchmarked)

    def keep_alive_event(self, request: Request) -> bytes | None:
        return None


def _check_reply_size(prompt_bytes: int, samples: int) -> None:
    if prompt_bytes * samples > _MAX_REPEATED_BYTES:
        limit = f"{_MAX_REPEATED_BYTES // 2**20} MiB"
        raise InputError(f"the reply repeats the prompt n times, so n times the prompt's size must be within {limit}")


class _Transcript:
    """What the engines have written so far, and when, in each of the forms that Llumnix gives it.

    Text is kept already escaped, since a stream repeats all of it, prompt included, for every token.
    """

    def __init__(self, request: LlumnixRequest, record: RequestRecord, headers: dict[bytes, bytes]) -> None:
        self._prompt = request.escaped_prompt
        self._samples = request.samples
        self._record = record
        self.traced = headers.get(b"x-llumnix-trace", b"").lower() in (b"true", b"1")
        self._texts: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._times = [record.arrived_at]  # the arrival, then each token of the first sample
        self._unix_offset = time.time() - time.monotonic()

    def add(self, chunk: _Chunk) -> None:
        for choice in chunk.choices:
            self._texts[choice.index] += _escaped(choice.text)
            if choice.index == 0:
                self._times += [time.monotonic()] * len(choice.token_ids or ())

    def streamed(self) -> dict[str, Any]:
        trace = {"llumnix_trace_info": self._trace(len(self._times) - 1)} if self.traced else {}
        return {"text": self._continuations(), **trace}

    def generated(self) -> dict[str, Any]:
        trace = {"llumnix_trace_info": [self._trace(token) for token in self._tokens]} if self.traced else {}
        return {"text": self._continuations(), **trace}

    def benchmarked(self) -> dict[str, Any]:
        reply = {
            "request_id": self._record.id,
            "generated_text": msgspec.Raw(b'"%b"' % bytes(self._texts[0])),
            "num_output_tokens_cf": len(self._tokens),
            "per_token_latency": [
                [self._times[token] + self._unix_offset, self._gap_ms(token)] for token in self._tokens
            ],
        }
        if self.traced:
            reply["per_token_latency_breakdown_list"] = [self._trace(token)["latencys"] for token in self._tokens]
        return reply

    @property
    def _tokens(self) -> range:
        return range(1, len(self._times))

    def _continuations(self) -> list[msgspec.Raw]:
        return [msgspec.Raw(b'"%b%b"' % (self._prompt, bytes(self._texts[index]))) for index in range(self._samples)]

    def _gap_ms(self, token: int) -> float:
        return (self._times[token] - self._times[max(token - 1, 0)]) * 1000

    def _trace(self, token: int) -> dict[str, Any]:
        """The outer keys are Llumnix's, spelling included. Served whole, a request prefills until its first token."""
        record = self._record
        placed_at = record.placed_at or record.arrived_at
        prefilled_at = record.prefilled_at or record.first_token_at or time.monotonic()
        times = {
            "arrival": record.arrived_at,
            "dispatch": placed_at,
            "prefill": prefilled_at,
            "token": self._times[token],
        }
        return {
            "latencys": {
                "queue_latency": (placed_at - record.arrived_at) * 1000,
                "prefill_latency": (prefilled_at - placed_at) * 1000,
                "token_latency": self._gap_ms(token),
            },
            "token_timestamps": {f"{name}_timestamp": at + self._unix_offset for name, at in times.items()},
        }


class _StreamedReply:
    def __init__(self, client: Sink, transcript: _Transcript, delimiter: bytes, content_type: bytes) -> None:
        self._client = client
        self._transcript = transcript
        self._delimiter = delimiter
        self._content_type = content_type

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self._client.reply(status, headers, body)

    def start(self, headers: Headers) -> None:
        self._client.start([*_untyped(headers), (b"content-type", self._content_type)])

    def write(self, events: bytes, source: Source | None = None) -> None:
        if events == KEEP_ALIVE:
            self._client.write(b" ")  # it becomes white space before the next object
            return
        chunks = _chunks(events)
        objects = bytearray()
        for chunk in chunks:
            self._transcript.add(chunk)
            if chunk.error:
                objects += msgspec.json.encode({"error": chunk.error}) + self._delimiter
            # Each object holds all before it, so a burst of them on a long prompt can be skipped to bound memory.
            elif len(objects) < BACKLOG_BYTES or chunk is chunks[-1]:
                objects += msgspec.json.encode(self._transcript.streamed()) + self._delimiter
        self._client.write(bytes(objects), source)

    def end(self) -> None:
        self._client.end()


class _WholeReply:
    """Sends nothing until the end, so that a failure part-way can still be an error status."""

    def __init__(self, client: Sink, transcript: _Transcript, render: Callable[[], dict[str, Any]]) -> None:
        self._client = client
        self._transcript = transcript
        self._render = render
        self._headers: Headers = []
        self._error: Any = None

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        if status == 200:
            self._transcript.add(msgspec.json.decode(body, type=_Chunk))
            body = msgspec.json.encode(self._render())
        self._client.reply(status, headers, body)

    def start(self, headers: Headers) -> None:
        self._headers = [*_untyped(headers), JSON]

    def write(self, events: bytes, source: Source | None = None) -> None:
        for chunk in _chunks(events):
            self._transcript.add(chunk)
            self._error = self._error or chunk.error

    def end(self) -> None:
        if self._error:
            self._client.reply(502, self._headers, msgspec.json.encode({"error": self._error}))
        else:
            self._client.reply(200, self._headers, msgspec.json.encode(self._render()))


def _chunks(events: bytes) -> list[_Chunk]:
    """Those that have text or an error."""
    payloads = (data for data in map(data_of, Framer().feed(events)) if data.startswith(b"{"))
    chunks = [msgspec.json.decode(data, type=_Chunk) for data in payloads]
    return [chunk for chunk in chunks if chunk.choices or chunk.error]


def _escaped(text: str) -> bytes:
    """ASCII, as Llumnix writes it, so that no client's idea of a line's end can be inside an object."""
    return json.dumps(text)[1:-1].encode()


def _untyped(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.lower() != b"content-type"]
