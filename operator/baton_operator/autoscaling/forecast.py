"""Estimates what a load will be by the time a new engine is ready.

A long average is steady but late, and a short one is prompt but noisy. So the long one stands unless the short one
is above it by more than chance explains.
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


def forecast(periods: Sequence[Period], measure: Measure, lead_periods: float) -> Forecast:
    level = max(
        measure(periods[-STEADY_PERIODS:]),
        _at_least(periods[-STEADY_PERIODS // 2 :], measure),
        _at_least(periods[-RECENT_PERIODS:], measure),
    )
    return Forecast(level, max(level, _extrapolated(periods, measure, lead_periods)))


def _at_least(periods: Sequence[Period], measure: Measure) -> float:
    requests = sum(period.requests for period in periods)
    return measure(periods) / (1 + _CHANCE / math.sqrt(requests)) if requests else 0.0


def _extrapolated(periods: Sequence[Period], measure: Measure, lead_periods: float) -> float:
    """Carries on the least of three successive rises. A jump shows in two at most, so it is not taken for a trend."""
    # Each rise is measured over about as long as it is carried on, or its noise would be multiplied.
    length = min(max(round(lead_periods), STEADY_PERIODS // 4), KEPT_PERIODS // 4)
    if len(periods) < 4 * length:
        return 0.0
    levels = [measure(periods[-back * length :][:length]) for back in (4, 3, 2, 1)]
    rise = min(later - earlier for earlier, later in pairwise(levels))
    if rise <= 0:
        return 0.0
    return levels[-1] + rise * (0.5 + min(lead_periods / length, 1.5))
