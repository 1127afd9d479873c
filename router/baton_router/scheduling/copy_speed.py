"""How long an engine takes to copy KV cache in: from another engine, or from its own tier in CPU memory.

The times that engines report include handshakes, and waits behind other copies. Those say nothing of the link, so the
fastest recent measurement counts. A link that is avoided as slow is tried again once its measurements are forgotten.
"""

from collections import deque
from typing import NamedTuple

_MEMORY_SECONDS = 300.0
_LEAST_TOKENS = 2048  # in one measurement. Smaller copies are added up.
_LEAST_MEASUREMENTS = 3  # before any is acted on


class _Measurement(NamedTuple):
    at: float
    seconds_per_token: float


class CopySpeed:
    def __init__(self) -> None:
        self._fastest: deque[_Measurement] = deque()  # each is faster than all later ones
        self._measurements = 0  # since it last had none
        self._tokens = 0.0
        self._seconds = 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """As measured, however little was."""
        if self._fastest:
            return 1 / self._fastest[0].seconds_per_token
        return self._tokens / self._seconds if self._tokens and self._seconds else None

    def seconds(self, tokens: float) -> float:
        return tokens * self._fastest[0].seconds_per_token if self._measurements >= _LEAST_MEASUREMENTS else 0

    def record(self, tokens: float, seconds: float, now: float) -> None:
        """To be called at each scrape, whether or not anything was copied since the last."""
        while self._fastest and self._fastest[0].at < now - _MEMORY_SECONDS:
            self._fastest.popleft()
        if not self._fastest:
            self._measurements = 0
        if tokens < 0 or seconds < 0:  # the counters were reset
            return
        self._tokens += tokens
        self._seconds += seconds
        if self._tokens >= _LEAST_TOKENS and self._seconds:
            self._add(_Measurement(now, self._seconds / self._tokens))
            self._tokens = 0
            self._seconds = 0

    def _add(self, measurement: _Measurement) -> None:
        while self._fastest and self._fastest[-1].seconds_per_token >= measurement.seconds_per_token:
            self._fastest.pop()
        self._fastest.append(measurement)
        self._measurements += 1
