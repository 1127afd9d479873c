"""When a failed request may try again."""

from dataclasses import dataclass, field
from typing import Literal

from baton_router.endpoints.endpoint import Rank
from baton_router.errors import HttpError

Cause = Literal["unreachable", "crash", "disconnect", "stall", "lease", "transfer", "error", "busy", "resume"]

MAX_ATTEMPTS = 16
MAX_FAILURES = 4  # not counting engines that could not be reached
_MEMORY_SECONDS = 600.0  # a long reply is forgiven what happened to it earlier
_POISON_SECONDS = 60.0
BUDGET = 200.0
BUDGET_PER_REQUEST = 0.2
BUDGET_PER_SECOND = 10.0


class AttemptError(Exception):
    """One attempt at a request has failed, through no mistake of the client's that an engine could name."""

    def __init__(self, cause: Cause, rank: Rank, problem: str, *, source: Rank | None = None, quote: str = "") -> None:
        self.summary = f"Engine {rank.name} {problem}"  # for the log, since the engine's own words may quote the prompt
        super().__init__(f"{self.summary} ({quote})" if quote else self.summary)
        self.cause = cause
        self.rank = rank
        self.source = source  # the engine that it was to pull from


@dataclass(frozen=True, slots=True)
class Failure:
    cause: Cause
    rank: Rank
    source: Rank | None
    at: float
    tokens: int  # that the attempt had streamed

    @property
    def suspicion(self) -> float:
        """An engine that dies as soon as it has the request is the strongest sign that the request was the cause."""
        if self.cause == "crash" and self.tokens <= 2:
            return 1.5
        return self.cause in ("crash", "stall")


def suspects(failures: list[Failure]) -> set[Rank]:
    """The engines that a request should keep away from. One broken connection says little about an engine."""
    excused = ("transfer", "resume", "disconnect") if len(failures) == 1 else ("transfer", "resume")
    return {failure.rank for failure in failures if failure.cause not in excused}


@dataclass(slots=True)
class Retries:
    """The limits that a router's requests share."""

    _budget: float = field(default_factory=lambda: BUDGET)
    _refilled_at: float = 0.0
    _poisonous: dict[int, float] = field(default_factory=dict)  # a prompt's fingerprint, and until when

    def admit(self, fingerprint: int, now: float) -> None:
        """Clients retry by themselves, and each retry of a poisonous request would cost more engines."""
        self._budget = min(self._budget + BUDGET_PER_REQUEST, BUDGET)
        if self._poisonous:
            self._poisonous = {known: until for known, until in self._poisonous.items() if until > now}
            if fingerprint in self._poisonous:
                raise HttpError(422, "request_crashes_engines", "This prompt has just brought down several engines.")

    def allow(self, failures: list[Failure], error: AttemptError, fingerprint: int, share_up: float) -> None:
        """Raises HttpError if the request has had its chances. `share_up` is of the pool's servers."""
        now = failures[-1].at
        recent = [failure for failure in failures if failure.at > now - _MEMORY_SECONDS]
        real = [failure for failure in recent if failure.cause != "unreachable"]
        if failures[-1].suspicion and sum(failure.suspicion for failure in real) >= (4 if share_up > 0.5 else 3):
            self._poisonous[fingerprint] = now + _POISON_SECONDS
            raise HttpError(502, "request_crashes_engines", f"{error}, and so did others that had this request.")
        # The first retry is free, so that every stream of a dead engine can move. It at most doubles the load.
        costs = error.cause != "unreachable" and len(real) > 1
        if len(recent) >= MAX_ATTEMPTS or len(real) >= MAX_FAILURES or (costs and not self._spend(now)):
            message = f"{error}. The request was tried {len(failures)} times."
            if error.cause == "busy":
                raise HttpError(503, "engines_busy", message, retry_seconds=1)
            raise HttpError(504 if error.cause == "stall" else 502, "engine_failed", message)

    def _spend(self, now: float) -> bool:
        self._budget = min(self._budget + (now - self._refilled_at) * BUDGET_PER_SECOND, BUDGET)
        self._refilled_at = now
        if self._budget < 1:
            return False
        self._budget -= 1
        return True
