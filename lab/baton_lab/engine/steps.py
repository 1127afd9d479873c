"""The arithmetic by which the engine model skips many steps at once."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class ScheduledSteps:
    """Steps that were scheduled together and have yet to run. They only decode, so each is longer by the same amount.

    A step that reads a prompt is scheduled alone. An idle engine has no steps, and looks for work again at `end`.
    """

    steps: int = 0
    start: float = -math.inf
    end: float = math.inf
    first_seconds: float = 0.0
    growth_seconds: float = 0.0

    def plan(self, steps: int, first_seconds: float, growth_seconds: float) -> None:
        self.steps = steps
        self.first_seconds = first_seconds
        self.growth_seconds = growth_seconds
        self.end = self.start + self._seconds(steps)

    def take(self, steps: int) -> float:
        """Remove the first steps, and return their time."""
        seconds = self._seconds(steps)
        self.steps -= steps
        self.start += seconds
        self.first_seconds += steps * self.growth_seconds
        return seconds

    def interrupt(self, time: float) -> None:
        """End with the step that is running at this time."""
        if time >= self.end:
            return
        if not self.steps:
            self.end = time
        elif self.steps > 1:
            self.steps = min(self.steps, self.steps_done_at(time) + 1)
            self.end = self.start + self._seconds(self.steps)

    def steps_done_at(self, time: float) -> int:
        """The inverse of `_seconds`, in the form that stays exact when the growth is zero."""
        seconds = max(0.0, time - self.start + 1e-9)  # rounding must not hide a step that ends at this time
        linear = self.first_seconds - self.growth_seconds / 2
        return int(2 * seconds / (linear + math.sqrt(linear * linear + 2 * self.growth_seconds * seconds)))

    def _seconds(self, steps: int) -> float:
        return steps * (self.first_seconds + self.growth_seconds * (steps - 1) / 2)
