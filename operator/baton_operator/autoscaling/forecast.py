"""Estimates what a load will be by the time a new engine is ready.

A long average is steady but late, and a short one is prompt but noisy. So the long one stands unless shorter ones
differ from it by more than chance explains.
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


def forecast(periods: Sequence[Period], measure: Measure, lead_periods: float) -> Forecast:
    """A trend is a change in three successive spans. A jump shows in two at most, so it is not taken for one."""
    recent = max(measure(span) / _noise(span) for span in (periods[-RECENT_PERIODS:], periods[-STEADY_PERIODS // 2 :]))
    level = max(measure(periods[-STEADY_PERIODS:]), recent)
    # Each change is measured over about as long as it is carried on, or its noise would be multiplied.
    length = min(max(round(lead_periods), STEADY_PERIODS // 4), KEPT_PERIODS // 4)
    if len(periods) < 4 * length:
        return Forecast(level, level)
    levels = [measure(periods[-back * length :][:length]) for back in (4, 3, 2, 1)]
    rises = [later - earlier for earlier, later in pairwise(levels)]
    if min(rises) > 0:
        return Forecast(level, max(level, levels[-1] + min(rises) * (0.5 + min(lead_periods / length, 1.5))))
    if max(rises) < 0 and levels[0] > levels[-1] * _noise(periods[-length:]) ** 2:
        level = max(min(level, levels[-1] + (levels[-1] - levels[0]) / 6), recent)  # half a span on, which is now
        return Forecast(level, level, falling=True)
    return Forecast(level, level)


def _noise(periods: Sequence[Period]) -> float:
    """The factor by which chance may put the load of these periods out."""
    return 1 + _CHANCE / math.sqrt(max(sum(period.requests for period in periods), 1))
