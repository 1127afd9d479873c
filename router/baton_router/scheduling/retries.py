"""Whether a request whose attempt has failed may try again, and which engines it should then avoid."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from baton_router.scheduling.ledger import Engine

Cause = Literal[
    "unreachable",
    "crash",
    "disconnect",
    "stall",
    "asleep",
    "lease",
    "transfer",
    "error",
    "busy",
    "refused",
    "resume",
    "paused",
    "updating",
]
_FREE_CAUSES = ("unreachable", "paused", "updating")  # which say nothing of the request, or of the pool's load

MAX_ATTEMPTS = 16
MAX_FAILURES = 4  # not counting those with a free cause
BUDGET = 200.0
BUDGET_PER_REQUEST = 0.2
BUDGET_PER_SECOND = 10.0
_MEMORY_SECONDS = 600.0  # a long reply is forgiven what happened to it earlier
_POISON_SECONDS = 60.0
_FIRST_TOKENS = 2


@dataclass(frozen=True, slots=True)
class Failure:
    """How one attempt failed."""

    cause: Cause
    engine: Engine
    source: Engine | None  # the engine that it was to pull the KV cache from
    at: float
    tokens: int  # that the attempt had streamed
    outlasted_prefill: bool = False  # its engine went on working long after it had read the prompt
    is_refusal: bool = False  # a 4xx
    counts: bool = False  # against the engine, if the request proves good

    @property
    def suspicion(self) -> float:
        """How strongly it suggests that the request itself brings engines down."""
        if self.cause == "crash" and self.tokens <= _FIRST_TOKENS and not self.outlasted_prefill:
            return 1.5
        return 1 if self.cause in ("crash", "stall") else 0


class Verdict(Enum):
    RETRY = auto()
    EXHAUSTED = auto()
    POISONOUS = auto()  # engines die with this request


def engines_to_avoid(failures: list[Failure]) -> set[Engine]:
    harmless = {"transfer", "resume"}
    if len(failures) == 1:  # one broken connection says little about an engine
        harmless.add("disconnect")
    return {failure.engine for failure in failures if failure.cause not in harmless}


class RetryPolicy:
    """The limits that a router's requests share. A `fingerprint` is a hash of a request's prompt."""

    def __init__(self) -> None:
        self._budget = BUDGET
        self._refilled_at = 0.0
        self._poisonous_until: dict[int, float] = {}

    def admits(self, fingerprint: int, now: float) -> bool:
        """Clients retry by themselves, and each retry of a poisonous request would cost more engines."""
        self._budget = min(self._budget + BUDGET_PER_REQUEST, BUDGET)
        if self._poisonous_until:
            self._poisonous_until = {known: until for known, until in self._poisonous_until.items() if until > now}
        return fingerprint not in self._poisonous_until

    def decide(self, failures: list[Failure], fingerprint: int, share_up: float) -> Verdict:
        """After the last of a request's failures. `share_up` is the share of the pool's servers that are usable."""
        last = failures[-1]
        recent = [failure for failure in failures if failure.at > last.at - _MEMORY_SECONDS]
        reached = [failure for failure in recent if failure.cause not in _FREE_CAUSES]
        tolerance = 4 if share_up > 0.5 else 3
        if last.suspicion and sum(failure.suspicion for failure in reached) >= tolerance:
            self._poisonous_until[fingerprint] = last.at + _POISON_SECONDS
            return Verdict.POISONOUS
        if len(recent) >= MAX_ATTEMPTS or len(reached) >= MAX_FAILURES:
            return Verdict.EXHAUSTED
        # The first retry is free, so that every stream of a dead engine can move. It at most doubles the load.
        is_free = last.cause in _FREE_CAUSES or len(reached) == 1
        return Verdict.RETRY if is_free or self._spend(last.at) else Verdict.EXHAUSTED

    def _spend(self, now: float) -> bool:
        self._budget = min(self._budget + (now - self._refilled_at) * BUDGET_PER_SECOND, BUDGET)
        self._refilled_at = now
        if self._budget < 1:
            return False
        self._budget -= 1
        return True
