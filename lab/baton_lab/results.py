"""What happened to each request of a run, and the figures drawn from that. Real and simulated runs share both."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from baton_core.pool.scheduling import Objectives
from baton_core.schema import Schema

CAPACITY_ATTAINMENT = 0.9
CAPACITY_TAIL_FACTOR = 10


@dataclass(slots=True)
class Record:
    """One request as its client saw it. Times are seconds from the start of the run."""

    arrived_at: float
    input_tokens: int
    output_tokens: int = 0
    first_token_at: float | None = None
    """Unknown for a reply that was not streamed."""
    finished_at: float | None = None
    cached_tokens: int | None = None
    error: str | None = None
    """Why the request failed or was refused."""
    prefill: str | None = None
    decode: str | None = None

    @property
    def ok(self) -> bool:
        return self.error is None and self.finished_at is not None

    @property
    def ttft_seconds(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def tpot_seconds(self) -> float | None:
        if self.first_token_at is None or self.finished_at is None or self.output_tokens < 2:
            return None
        return (self.finished_at - self.first_token_at) / (self.output_tokens - 1)

    @property
    def e2e_seconds(self) -> float | None:
        return None if self.finished_at is None else self.finished_at - self.arrived_at

    def meets(self, objectives: Objectives) -> bool:
        """A reply that was not streamed must end by the time that the objectives allow for its last token."""
        if not self.ok:
            return False
        if self.ttft_seconds is None:
            return (self.e2e_seconds or 0) <= objectives.ttft + objectives.tpot * max(0, self.output_tokens - 1)
        return self.ttft_seconds <= objectives.ttft and (self.tpot_seconds or 0) <= objectives.tpot


class Percentiles(Schema):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


def percentiles(values: Iterable[float | None], counts: Sequence[int] | None = None) -> Percentiles | None:
    """By nearest rank, so each percentile is a value that occurred. Unknown values are left out."""
    known = np.array([value for value in values if value is not None])
    if not known.size:
        return None
    p50, p90, p99 = np.percentile(known, [50, 90, 99], method="inverted_cdf", weights=counts)
    return Percentiles(mean=float(np.average(known, weights=counts)), p50=p50, p90=p90, p99=p99, max=known.max())


@dataclass
class Gaps:
    """The times between tokens. There is one for every token, so they are counted, to the nearest 10 microseconds."""

    counts: dict[int, int] = field(default_factory=dict)

    def add(self, seconds: float, count: int = 1) -> None:
        microseconds = round(seconds * 1e5) * 10
        self.counts[microseconds] = self.counts.get(microseconds, 0) + count

    def update(self, other: "Gaps") -> None:
        for microseconds, count in other.counts.items():
            self.add(microseconds / 1e6, count)

    def percentiles(self) -> Percentiles | None:
        counts = {microseconds / 1e6: count for microseconds, count in self.counts.items() if count}
        return percentiles(counts, list(counts.values()))


@dataclass
class Run:
    """One playing of a workload."""

    records: list[Record] = field(default_factory=list)
    gaps: Gaps = field(default_factory=Gaps)
    warnings: list[str] = field(default_factory=list)
    """Reasons to doubt the figures."""


class Summary(Schema):
    """Latencies and token counts cover the requests that succeeded. Attainment covers all."""

    objectives: Objectives
    requests: int
    failed: int
    errors: dict[str, int]
    duration_seconds: float
    attainment: float
    """The share of requests that met both objectives."""
    requests_per_second: float
    goodput_per_second: float
    """Requests per second that met both objectives."""
    input_tokens_per_second: float
    output_tokens_per_second: float
    cache_hit_ratio: float | None
    """The share of prompt tokens that came from a cache, where the server says."""
    ttft_seconds: Percentiles | None
    tpot_seconds: Percentiles | None
    e2e_seconds: Percentiles | None = Field(alias="e2eSeconds")
    gap_seconds: Percentiles | None

    @property
    def within_capacity(self) -> bool:
        """90% of requests met both objectives, no TTFT was above ten times its objective, and none failed."""
        tail_seconds = self.ttft_seconds.max if self.ttft_seconds else 0
        return (
            not self.failed
            and self.attainment >= CAPACITY_ATTAINMENT
            and tail_seconds <= CAPACITY_TAIL_FACTOR * self.objectives.ttft
        )


def summarize(records: Sequence[Record], objectives: Objectives, gaps: Gaps | None = None) -> Summary:
    """Rates are taken over the time from the first arrival to the last finish."""
    served = [record for record in records if record.ok]
    on_time = sum(record.meets(objectives) for record in served)
    start = min((record.arrived_at for record in records), default=0.0)
    seconds = max((record.finished_at or record.arrived_at for record in records), default=0.0) - start
    per_second = 1 / seconds if seconds > 0 else 0.0
    with_cache_usage = [record for record in served if record.cached_tokens is not None]
    prompt_tokens = sum(record.input_tokens for record in with_cache_usage)
    cached_tokens = sum(record.cached_tokens or 0 for record in with_cache_usage)
    return Summary(
        objectives=objectives,
        requests=len(records),
        failed=len(records) - len(served),
        errors=dict(Counter(record.error or "unfinished" for record in records if not record.ok).most_common()),
        duration_seconds=seconds,
        attainment=on_time / len(records) if records else 0.0,
        requests_per_second=len(served) * per_second,
        goodput_per_second=on_time * per_second,
        input_tokens_per_second=sum(record.input_tokens for record in served) * per_second,
        output_tokens_per_second=sum(record.output_tokens for record in served) * per_second,
        cache_hit_ratio=cached_tokens / prompt_tokens if prompt_tokens else None,
        ttft_seconds=percentiles(record.ttft_seconds for record in served),
        tpot_seconds=percentiles(record.tpot_seconds for record in served),
        e2e_seconds=percentiles(record.e2e_seconds for record in served),
        gap_seconds=gaps.percentiles() if gaps else None,
    )


def format_number(value: float | None) -> str:
    """About three significant digits."""
    if value is None:
        return "-"
    if value < 10:
        return f"{value:.2f}"
    if value < 100:
        return f"{value:.1f}"
    return f"{value:,.0f}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{format_number(seconds * 1000)} ms" if seconds < 0.9995 else f"{format_number(seconds)} s"
