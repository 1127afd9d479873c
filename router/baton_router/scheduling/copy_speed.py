"""How long an engine takes to copy KV cache in: from another engine, or from its own tier in CPU memory."""

import math
from dataclasses import dataclass

_MEMORY_SECONDS = 300.0  # in which a measurement's weight falls by e

# The estimate counts so many tokens more, copied in no time. So one small copy, which is mostly its handshake, does not
# condemn a link, and a link that is avoided as slow is tried again once its measurements have faded.
_HOPEFUL_TOKENS = 8192


@dataclass(slots=True)
class CopySpeed:
    _tokens: float = 0
    _seconds: float = 0
    _updated_at: float = 0

    @property
    def tokens_per_second(self) -> float | None:
        """As measured."""
        return self._tokens / self._seconds if self._seconds else None

    def seconds(self, tokens: float) -> float:
        return tokens * self._seconds / (self._tokens + _HOPEFUL_TOKENS)

    def record(self, tokens: float, seconds: float, now: float) -> None:
        """To be called at each scrape, whether or not anything was copied since the last."""
        decay = math.exp(min(self._updated_at - now, 0) / _MEMORY_SECONDS)
        self._updated_at = now
        self._tokens *= decay
        self._seconds *= decay
        if tokens >= 0 and seconds >= 0:  # else the counters were reset
            self._tokens += tokens
            self._seconds += seconds
