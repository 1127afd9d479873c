"""Finds how slow the link between engines may be before a plan's advice changes."""

from functools import partial
from typing import NamedTuple

from baton_lab.planner.candidate import Candidate
from baton_lab.planner.search import WORTHWHILE_GAIN
from baton_lab.planner.trials import Trials
from baton_lab.timing import Profile

_SPEEDS = (100, 50, 25, 12, 6, 3, 1.5, 0.8, 0.4, 0.2)  # in GB/s, from NVLink down to slow TCP


class LinkLimit(NamedTuple):
    """In GB/s into each engine."""

    holds_at: float
    changes_at: float | None  # None if the advice held at every speed that was tried


async def link_limit(best: Candidate, needed_rate: float, trials: Trials) -> LinkLimit:
    """The advice changes when `best` falls below `needed_rate`. Short runs tell how much of its rate it loses."""
    deployment = best.deployment
    assumed = deployment.layout.decode.link_gigabytes_per_second
    share_needed = min(needed_rate / best.rate, 1 / WORTHWHILE_GAIN)  # a smaller loss cannot be told from chance
    at_least = share_needed * (await trials.measured(deployment, in_full=False)).rate
    limit = LinkLimit(assumed, None)
    untried = [speed for speed in _SPEEDS if speed < assumed]
    while untried:
        index = (len(untried) - 1) // 2
        speed = untried[index]
        slower = deployment.with_profiles(partial(Profile.with_link, gigabytes_per_second=speed))
        if (await trials.measured(slower, in_full=False, at_least=at_least)).reaches(at_least):
            limit = limit._replace(holds_at=speed)
            untried = untried[index + 1 :]
        else:
            limit = limit._replace(changes_at=speed)
            untried = untried[:index]
    return limit
