"""What is known about one request, for metrics, the request log and traces."""

from dataclasses import dataclass


@dataclass(slots=True)
class RequestRecord:
    """Times are from `time.monotonic`. Each is when that point was reached in the attempt that began the reply."""

    id: str
    route: str
    arrived_at: float
    priority: int = 0
    traceparent: str | None = None
    model: str | None = None
    placed_at: float | None = None
    prefilled_at: float | None = None
    first_token_at: float | None = None  # streams only
    ended_at: float | None = None
    prefill: str | None = None
    decode: str | None = None  # the last engine that wrote the reply
    fallback: str | None = None  # why it was served whole
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    failovers: int = 0
    migrations: int = 0
    status: int = 0
    outcome: str = "cancelled"  # or "ok", "rejected" (a 4xx) or "error"
    error: str | None = None  # a HttpError's code

    def conclude(self, status: int, error: str | None = None) -> None:
        self.status, self.error = status, error
        self.outcome = "ok" if status < 400 else "rejected" if status < 500 and status != 429 else "error"
