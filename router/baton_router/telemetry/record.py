"""What is known about one request, for metrics, the request log and traces."""

from dataclasses import dataclass

from baton_core.pool.scheduling import Objectives
from baton_core.vllm.handoff import Usage
from baton_core.vllm.request import is_refusal


@dataclass(slots=True)
class RequestRecord:
    """Times are from `time.monotonic`. Each is when that point was reached in the attempt that began the reply."""

    id: str
    route: str
    arrived_at: float
    traceparent: str | None = None
    model: str | None = None
    tenant: str | None = None
    forwarded_to: str | None = None  # another pool at the same endpoint
    placed_at: float | None = None
    prefilled_at: float | None = None
    first_token_at: float | None = None  # streams only
    ended_at: float | None = None
    prefill: str | None = None
    decode: str | None = None  # the last engine that wrote the reply
    weights_version: str | None = None
    fallback: str | None = None  # why it was served whole
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    is_estimated: bool = False  # a tenant's counts are not all an engine's
    is_in_background: bool = False  # it outlasts its HTTP request, and is reported when it ends
    failovers: int = 0
    migrations: int = 0
    status: int = 0
    outcome: str = "cancelled"  # or "ok", "rejected" (the client's mistake) or "error"
    error: str | None = None  # an HttpError's code
    limit: str | None = None  # the one of its tenant's that refused it

    def take(self, usage: Usage) -> None:
        self.prompt_tokens = usage.prompt
        self.output_tokens = usage.output
        cached = usage.cached
        if cached is not None:  # or else a prefill engine may have said
            self.cached_tokens = cached

    def conclude(self, status: int, error: str | None = None) -> None:
        self.status = status
        self.error = error
        if status < 400:
            self.outcome = "ok"
        elif self.limit or (is_refusal(status) and status != 429):
            self.outcome = "rejected"
        else:
            self.outcome = "error"

    def is_on_time(self, objectives: Objectives) -> bool | None:
        """None unless it was served. A lookup is never placed, and has no objectives."""
        return self.meets(objectives) if self.outcome == "ok" and self.placed_at else None

    def meets(self, objectives: Objectives) -> bool:
        """A reply that was not streamed must end by the time that the objectives allow for its last token."""
        ttft_seconds = self.ttft_seconds
        if ttft_seconds is None:
            later_tokens = max((self.output_tokens or 0) - 1, 0)
            return (self.total_seconds or 0) <= objectives.ttft + objectives.tpot * later_tokens
        return ttft_seconds <= objectives.ttft and (self.tpot_seconds or 0) <= objectives.tpot

    @property
    def queue_seconds(self) -> float | None:
        return _between(self.arrived_at, self.placed_at)

    @property
    def prefill_seconds(self) -> float | None:
        return _between(self.placed_at, self.prefilled_at)

    @property
    def ttft_seconds(self) -> float | None:
        return _between(self.arrived_at, self.first_token_at)

    @property
    def tpot_seconds(self) -> float | None:
        if not (self.first_token_at and self.ended_at and self.output_tokens and self.output_tokens > 1):
            return None
        return (self.ended_at - self.first_token_at) / (self.output_tokens - 1)

    @property
    def total_seconds(self) -> float | None:
        return _between(self.arrived_at, self.ended_at)


def _between(start: float | None, end: float | None) -> float | None:
    return end - start if start and end else None
