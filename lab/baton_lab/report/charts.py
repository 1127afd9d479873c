"""Lays out line charts. The page draws them as inline SVG, so each dot has a tooltip and colours follow the theme."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH = 520
HEIGHT = 300
_MARGINS = {"left": 62, "right": 18, "top": 12, "bottom": 46}
_LOG_ABOVE = 30  # the ratio of the largest value to the smallest
_LOG_ABOVE_WITH_VALUE_TICKS = 4
_MOST_TICKS = 8


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    hollow: bool = False


@dataclass(frozen=True)
class Line:
    dots: Sequence[Dot]
    series: int | None
    """Which colour it has. The frontier has none."""
    dashed: bool = False


class Axis:
    """Linear from zero, or logarithmic where that would squash most of the values into one corner."""

    def __init__(
        self,
        title: str,
        values: Sequence[float],
        label: Callable[[float], str],
        *,
        may_be_log: bool = False,
        tick_values: bool = False,
    ) -> None:
        low = min(values)
        high = max(values)
        distinct = sorted(set(values))
        at_values = tick_values and 1 < len(distinct) <= _MOST_TICKS and low > 0
        log_above = _LOG_ABOVE_WITH_VALUE_TICKS if at_values else _LOG_ABOVE
        self._is_log = low > 0 and may_be_log and high / low > log_above
        if at_values:
            ticks = distinct
        elif self._is_log:
            ticks = _log_ticks(low, high)
        else:
            ticks = _linear_ticks(high)
        self._low = self._scaled(ticks[0])
        self._high = self._scaled(ticks[-1])
        self.caption = f"{title} (log scale)" if self._is_log else title
        self.ticks = [(self.share(tick), label(tick)) for tick in ticks]

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return (self._scaled(value) - self._low) / (self._high - self._low)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._is_log else value


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    objective: float | None = None
    """A value to mark on the y axis."""
    width: int = WIDTH
    height: int = HEIGHT

    def across(self, share: float) -> float:
        return round(_MARGINS["left"] + share * (self.width - _MARGINS["left"] - _MARGINS["right"]), 1)

    def up(self, share: float) -> float:
        return round(_MARGINS["top"] + (1 - share) * (self.height - _MARGINS["top"] - _MARGINS["bottom"]), 1)

    def place(self, dot: Dot) -> tuple[float, float]:
        return self.across(self.x.share(dot.x)), self.up(self.y.share(dot.y))


def _linear_ticks(high: float) -> list[float]:
    high = high or 1
    magnitude = 10.0 ** math.floor(math.log10(high / 5))
    step = next(magnitude * factor for factor in (1, 2, 2.5, 5, 10, 20) if magnitude * factor * 5 >= high)
    return [step * index for index in range(math.ceil(high / step - 1e-9) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    factors = (1, 3) if high / low < 1000 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first = max(tick for tick in ticks if tick <= low)
    last = min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]
