"""A workload as users describe it, in a file or with flags, and the requests that it stands for."""

import itertools
import math
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, model_validator
from pydantic.alias_generators import to_camel

from baton_core.documents import parse
from baton_core.errors import InputError
from baton_core.schema import Duration, Schema
from baton_lab.workloads import coding_agent
from baton_lab.workloads.arrivals import (
    arrival_rate,
    arrival_times,
    at_rate,
    between,
    closed_loop,
    first_turns,
    linked,
    retimed,
    timed_loop,
)
from baton_lab.workloads.request import MAX_REQUESTS, MAX_TOKENS, Part, Request
from baton_lab.workloads.traces import read_trace

DEFAULT_RATE = 1.0
_DEFAULT_REQUESTS = 100
_DEFAULT_REQUESTS_PER_USER = 20  # users start all at once, and that burst should not decide the 90th percentile
_DEFAULT_SESSIONS = 20
_DEFAULT_SESSIONS_PER_USER = 2
_SHAPE = ("preset", "input_tokens", "output_tokens", "prefix_tokens", "prefixes", "turns", "turn_tokens", "pause")
_PRESETS: dict[str, dict[str, object]] = {
    "chat": {
        "input_tokens": "300-1500",
        "output_tokens": "100-700",
        "prefix_tokens": 256,
        "turns": "1-5",
        "turn_tokens": "20-200",
        "pause": "10s",
    },
    "agent": {
        "input_tokens": "4500-8000",
        "output_tokens": "50-400",
        "prefix_tokens": 4096,
        "prefixes": 4,
        "turns": "5-25",
        "turn_tokens": "200-3000",
        "pause": "2s",
    },
    "coding-agent": coding_agent.DEFAULTS,
}


class Span(NamedTuple):
    """Whole numbers from `low` to `high`, all as likely."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


def _span(value: object) -> Span:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[-\u2013]\s*([0-9]{1,9})\s*)?", str(value))
    if match:
        span = Span(int(match[1]), int(match[2] or match[1]))
        if 1 <= span.low <= span.high <= MAX_TOKENS:
            return span
    raise ValueError(f"give a whole number from 1 to {MAX_TOKENS}, or a range such as 200-800, not {value!r}")


def _dump_span(span: Span) -> int | str:
    return span.low if span.low == span.high else str(span)


_Length = Annotated[Span, PlainValidator(_span), PlainSerializer(_dump_span)]


class Workload(Schema):
    model_config = ConfigDict(allow_inf_nan=False)

    trace: Path | None = None
    """A file of recorded requests, or a folder of coding-agent sessions. Without one, requests are generated."""
    preset: Literal["chat", "agent", "coding-agent"] | None = None
    """Defaults for the lengths, prefixes and turns."""

    rate: float | None = Field(None, gt=0)
    """Requests per second. A trace's time is compressed to reach it."""
    cv: float = Field(1.0, ge=0, le=100)
    """The coefficient of variation of the gaps between arrivals: 0 is even, 1 is Poisson, more is burstier."""
    concurrency: int | None = Field(None, ge=1, le=100_000)
    """Instead of a rate: this many users, who each send a request when their last has finished."""
    requests: int | None = Field(None, ge=1, le=MAX_REQUESTS)
    """Stop after this many requests."""
    duration: Duration | None = None
    """Start no conversation after this long. With a concurrency, start no request, and repeat the load until then."""

    input_tokens: _Length = Span(1024, 1024)
    """The length of a conversation's first prompt, its shared prefix included."""
    output_tokens: _Length = Span(128, 128)
    """The length of each answer."""
    prefix_tokens: int = Field(0, ge=0)
    """How much of each prompt is a shared prefix."""
    prefixes: int = Field(1, ge=1)
    """How many different shared prefixes there are."""
    turns: _Length = Span(1, 1)
    """The requests in a conversation. Each prompt holds the last one, its answer and something new."""
    turn_tokens: _Length = Span(256, 256)
    """The new tokens in each later turn."""
    pause: Duration | None = None
    """The mean time from an answer to the next turn."""

    max_length: int | None = Field(None, ge=2)
    """Cut requests so that prompt and answer fit in this many tokens."""
    seed: int = 0
    """The same seed gives the same requests."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        defaults = _PRESETS.get(str(data.get("preset")), {})
        return {to_camel(name): value for name, value in defaults.items() if name not in data} | data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rate and self.concurrency:
            raise ValueError("give a rate or a concurrency, not both")
        if self.prefix_tokens > self.input_tokens.low:
            raise ValueError(f"inputTokens includes the prefix, so must be at least prefixTokens, {self.prefix_tokens}")
        shaped = [to_camel(name) for name in _SHAPE if getattr(self, name) != type(self).model_fields[name].default]
        if self.trace and shaped:
            raise ValueError(f"{shaped[0]} is for generated requests; a trace has lengths and turns of its own")
        return self

    def changed(self, **fields: object) -> "Workload":
        """A checked copy with other values. A rate replaces a concurrency, and the reverse."""
        load = {"rate": None, "concurrency": None} if fields.keys() & {"rate", "concurrency"} else {}
        changes = {to_camel(name): value for name, value in (load | fields).items()}
        return parse(Workload, self.model_dump(exclude_unset=True) | changes, "the workload")

    def beside(self, file: Path) -> "Workload":
        """This workload as written in `file`, whose folder a relative trace path starts from."""
        return self.changed(trace=file.parent / self.trace.expanduser()) if self.trace else self

    def build(self) -> list[Request]:
        if not (self.trace or self.requests or self.concurrency) and self._requests_in_duration() > MAX_REQUESTS:
            raise InputError(f"this rate and duration make over {MAX_REQUESTS:,} requests")
        if self.trace:
            requests = self._recorded(self.trace)
        elif self.preset == "coding-agent":
            requests = self._timed(self._generated_sessions(), has_times=False)
        else:
            requests = self._generated()
        if self.concurrency and self.duration and not self.requests:
            requests = timed_loop(requests, self.concurrency, self.duration)
        elif self.concurrency:
            requests = [replace(each, until=self.duration) for each in closed_loop(requests, self.concurrency)]
        if self.max_length:
            requests = [request.shortened(self.max_length) for request in requests]
        return requests

    def _recorded(self, trace: Path) -> list[Request]:
        found = read_trace(
            trace, self.requests, max_length=self.max_length, users=self.concurrency or 1, seed=self.seed
        )
        return self._timed(found.requests, found.has_times)

    def _timed(self, requests: list[Request], has_times: bool) -> list[Request]:
        if self.concurrency:
            return requests
        if not has_times or (self.rate and arrival_rate(requests) is None):
            requests = retimed(requests, self.rate or DEFAULT_RATE, self.cv, random.Random(self.seed))
        elif self.rate:
            requests = at_rate(requests, self.rate)
        return between(requests, 0, self.duration) if self.duration else requests

    def _generated_sessions(self) -> list[Request]:
        max_length = self.max_length or MAX_TOKENS
        if max_length < self.input_tokens.low:
            raise InputError(f"no session starts within maxLength: lower inputTokens, which is {self.input_tokens}")
        agent = coding_agent.CodingAgent(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            turn_tokens=self.turn_tokens,
            turns=self.turns,
            prefix_tokens=self.prefix_tokens,
            prefixes=self.prefixes,
            pause_seconds=self.pause or 0,
            max_length=max_length,
        )
        sessions = agent.sessions(self.seed)
        users = self.concurrency or 1
        if self.requests or (self.duration and not self.concurrency):
            return linked(first_turns(sessions, self.requests or self._requests_in_duration(), users))
        return linked(itertools.islice(sessions, max(_DEFAULT_SESSIONS, _DEFAULT_SESSIONS_PER_USER * users)))

    def _requests_in_duration(self) -> int:
        return math.ceil(min((self.rate or DEFAULT_RATE) * (self.duration or 0), MAX_REQUESTS + 1))

    def _generated(self) -> list[Request]:
        rate = self.rate or DEFAULT_RATE
        count = self.requests or max(_DEFAULT_REQUESTS, _DEFAULT_REQUESTS_PER_USER * (self.concurrency or 0))
        duration = None if self.concurrency else self.duration
        if duration and not self.requests:
            count = MAX_REQUESTS
        # Times have a generator of their own, so that every rate sends the same requests.
        mean_turns = (self.turns.low + self.turns.high) / 2
        times = arrival_times(rate / mean_turns, self.cv, random.Random(f"times {self.seed}"))
        starts = itertools.takewhile(lambda at: at < (duration or math.inf), times)
        return list(itertools.islice(self._conversations(starts), count))

    def _conversations(self, starts: Iterator[float]) -> Iterator[Request]:
        rng = random.Random(self.seed)
        index = 0
        for at in starts:
            prefix = (Part(rng.randrange(self.prefixes), self.prefix_tokens),) if self.prefix_tokens else ()
            own_id = rng.getrandbits(60)
            input_tokens = rng.randint(*self.input_tokens)
            after = None
            for _ in range(rng.randint(*self.turns)):
                if input_tokens > MAX_TOKENS:
                    raise InputError(f"with so many turns a prompt grows past {MAX_TOKENS:,} tokens")
                output_tokens = rng.randint(*self.output_tokens)
                parts = (*prefix, Part(own_id, input_tokens - self.prefix_tokens))
                yield Request(at, input_tokens, output_tokens, parts, after, system_parts=len(prefix))
                input_tokens += output_tokens + rng.randint(*self.turn_tokens)
                at = rng.expovariate(1 / self.pause) if self.pause else 0.0
                after = index
                index += 1
