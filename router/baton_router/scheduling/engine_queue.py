"""The queue inside one engine, as its scrapes show it.

Requests wait there when the engine runs as many as it may, or has prompts whose end the router does not see. The router
can neither reorder nor refuse them, so once such a queue has formed, it sends only as fast as the engine takes.
"""

from dataclasses import dataclass

# Waits inside the engine, in TTFT objectives.
_PACED_TTFTS = 0.4  # from which the router paces what it sends
_TARGET_TTFTS = 0.2  # at which it then aims

_CHANCE_WAITING = 4  # so many may only be pulling their KV caches
_FEWEST_WAITING = 2  # so that a slow engine is never left idle between two scrapes
_RATE_WEIGHT = 0.5  # of the newest scrape in the moving average


@dataclass(slots=True)
class EngineQueue:
    _waiting: float = 0  # at the last scrape
    _scraped_at: float | None = None
    _sent: int = 0  # since then
    _starts_per_second: float = 0
    _is_paced: bool = False
    _was_full: bool = False  # since the last scrape

    def record_send(self) -> None:
        self._sent += 1

    def observe(self, waiting: float | None, ttft_seconds: float, now: float) -> None:
        if waiting is None:
            self.forget()
            return
        if self._scraped_at is not None and now > self._scraped_at:
            started = max(self._waiting + self._sent - waiting, 0)
            self._starts_per_second += _RATE_WEIGHT * (started / (now - self._scraped_at) - self._starts_per_second)
        too_many = max(_CHANCE_WAITING, self._starts_per_second * _PACED_TTFTS * ttft_seconds)
        self._is_paced = self._was_full or min(waiting, self._waiting) > too_many
        self._waiting = waiting
        self._scraped_at = now
        self._sent = 0
        self._was_full = False

    def forget(self) -> None:
        self._waiting = 0
        self._scraped_at = None
        self._is_paced = False
        self._was_full = False

    def is_full(self, ttft_seconds: float, now: float) -> bool:
        if not self._is_paced or self._scraped_at is None:
            return False
        waiting = self._waiting + self._sent - self._starts_per_second * (now - self._scraped_at)
        is_full = waiting >= max(_FEWEST_WAITING, self._starts_per_second * _TARGET_TTFTS * ttft_seconds)
        if is_full:
            self._was_full = True
        return is_full
