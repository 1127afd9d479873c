"""Estimates what a load will be by the time a decision takes effect.

A long average is steady but late, and a short one is prompt but noisy. So the long one stands unless shorter ones
differ from it by more than chance explains. A trend is a change in three successive spans: a jump shows in two at
most, so it is not taken for one. It too must be beyond chance.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from baton_operator.autoscaling.history import KEPT_PERIODS, Period

RECENT_PERIODS = 3
STEADY_PERIODS = 24
# The mean load of n requests of mixed lengths is off by about 1.5 / sqrt(n) of itself. This allows for twice that.
_CHANCE = 3.0

Measure = Callable[[Sequence[Period]], float]


class Forecast(NamedTuple):
    now: float
    ahead: float
    falling: bool = False


def forecast(periods: Sequence[Period], measure: Measure, startup_periods: float, window_periods: float) -> Forecast:
    """A rise is carried on until a new engine would be ready, and a fall until a surplus one would go."""
    short_spans = (periods[-RECENT_PERIODS:], periods[-STEADY_PERIODS // 2 :])
    recent = max(measure(span) / _noise(span) for span in short_spans)
    level = max(measure(periods[-STEADY_PERIODS:]), recent)

    # Each change is measured over about as long as it is carried on, or its noise would be multiplied.
    length = min(max(round(startup_periods), STEADY_PERIODS // 4), KEPT_PERIODS // 4)
    levels = _levels(periods, measure, length)
    rise = min((later - earlier for earlier, later in pairwise(levels)), default=0)
    if rise > 0 and levels[-1] > levels[0] * _noise(periods[-length:]) ** 2:
        spans_ahead = 0.5 + min(startup_periods / length, 1.5)  # from the middle of the last one
        return Forecast(level, max(level, levels[-1] + rise * spans_ahead))

    # There is no hurry over a fall, so it is measured over longer spans.
    levels = _levels(periods, measure, STEADY_PERIODS)
    keeps_falling = all(earlier > later for earlier, later in pairwise(levels))
    if levels and keeps_falling and levels[0] > levels[-1] * noise_margin(periods):
        fall = (levels[0] - levels[-1]) / 3
        now = max(levels[-1] - fall / 2, recent)
        spans_ahead = min(window_periods / STEADY_PERIODS, 0.5)
        return Forecast(now, max(now - fall * spans_ahead, 0), falling=True)
    return Forecast(level, level)


def noise_margin(periods: Sequence[Period]) -> float:
    """A factor that spans the highest and the lowest forecasts of a steady load."""
    return min(max(_noise(periods[-STEADY_PERIODS:]) ** 3, 1.1), 1.5)


def _levels(periods: Sequence[Period], measure: Measure, length: int) -> list[float]:
    """The load in each of the last four spans of this length, or nothing if the history is too short."""
    if len(periods) < 4 * length:
        return []
    return [measure(periods[-back * length :][:length]) for back in (4, 3, 2, 1)]


def _noise(periods: Sequence[Period]) -> float:
    """The factor by which chance may put the load of these periods out."""
    return 1 + _CHANCE / math.sqrt(max(sum(period.requests for period in periods), 1))
