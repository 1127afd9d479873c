"""Virtual time."""

import heapq
import itertools
import math
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()

    def __call__(self) -> float:
        return self.now

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, next(self._numbers), action))

    def every(self, seconds: float, action: Callable[[], object], first_at: float) -> None:
        def repeat() -> None:
            self.at(self.now + seconds, repeat)
            action()

        self.at(first_at, repeat)

    def run(self) -> None:
        """Runs actions in order of time, until one calls `stop`."""
        due = self._due
        while due:
            time, _, action = heapq.heappop(due)
            if time > self.now:
                self.now = time
            action()

    def stop(self) -> None:
        self._due.clear()
        self._due = []  # what the running action still schedules goes nowhere


class Alarm:
    """Calls an action at the earliest of the times that it has been set to."""

    def __init__(self, clock: Clock, action: Callable[[], object]) -> None:
        self._clock = clock
        self._action = action
        self._at = math.inf

    def set(self, time: float | None) -> None:
        if time is not None and time < self._at:
            self._at = time
            self._clock.at(time, self._ring)

    def _ring(self) -> None:
        if self._at <= self._clock.now:
            self._at = math.inf
            self._action()
