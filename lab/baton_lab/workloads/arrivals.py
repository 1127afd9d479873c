"""When requests are sent: at set times, after an earlier turn, or whenever a user of a closed loop is free."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from baton_core.errors import InputError
from baton_lab.workloads.request import ANY, Request


class Arrivals:
    """Says when each request is due, as pairs of a time and an index. The clock is the caller's."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._next_turn = {request.after: index for index, request in enumerate(requests) if request.is_follow_up}
        self._waiting = deque(index for index, request in enumerate(requests) if request.after == ANY)

    def scheduled(self) -> list[tuple[float, int]]:
        """The requests that wait for no other, earliest first."""
        return sorted((request.at, index) for index, request in enumerate(self._requests) if request.after is None)

    def finished(self, index: int, now: float) -> tuple[float, int] | None:
        """The request, if any, that is set off by this one's end. Call it once for each request, failed ones too."""
        following = self._next_turn.get(index)
        if following is None and self._waiting:
            following = self._waiting.popleft()
        if following is None:
            return None
        return now + self._requests[following].at, following


def arrival_times(rate: float, cv: float, rng: random.Random) -> Iterator[float]:
    """Times from zero with gamma-distributed gaps: even for a `cv` of 0, Poisson for 1, and burstier above that."""
    now = 0.0
    while True:
        yield now
        now += rng.gammavariate(cv**-2, cv**2 / rate) if cv > 1e-6 else 1 / rate


def arrival_rate(requests: Sequence[Request]) -> float | None:
    """Requests per second, later turns included, or None where they have no times of their own."""
    times = [request.at for request in requests if request.after is None]
    if not times or max(times) == min(times):
        return None
    # The first start ends no gap, so it is not counted.
    return len(requests) * (1 - 1 / len(times)) / (max(times) - min(times))


def at_rate(requests: Sequence[Request], rate: float) -> list[Request]:
    """The same traffic with time compressed or stretched. More conversations start, but each keeps its own pauses."""
    recorded = arrival_rate(requests)
    if recorded is None:
        raise InputError(
            "these requests have no arrival times to compress: give the workload a rate, not a concurrency"
        )
    return [replace(each, at=each.at * recorded / rate) if each.after is None else each for each in requests]


def retimed(requests: Sequence[Request], rate: float, cv: float, rng: random.Random) -> list[Request]:
    """The same requests with new, random times, at `rate` requests per second with later turns included."""
    starts = sum(not request.is_follow_up for request in requests)
    times = arrival_times(rate * starts / len(requests), cv, rng)
    return [each if each.is_follow_up else replace(each, at=next(times), after=None) for each in requests]


def closed_loop(requests: Sequence[Request], concurrency: int) -> list[Request]:
    """The same requests from `concurrency` users, each of whom starts a new conversation on finishing the last."""
    looped = []
    conversations = 0
    for request in requests:
        if request.is_follow_up:
            looped.append(request)
        else:
            looped.append(replace(request, at=0.0, after=None if conversations < concurrency else ANY))
            conversations += 1
    return looped


def between(requests: Sequence[Request], start_seconds: float, end_seconds: float) -> list[Request]:
    """The conversations that begin in this stretch of time, which becomes the start of the run."""
    kept: list[Request] = []
    new_index: dict[int | None, int] = {}
    for index, request in enumerate(requests):
        if request.after in new_index:
            kept.append(replace(request, after=new_index[request.after]))
        elif not request.is_follow_up and start_seconds <= request.at < end_seconds:
            kept.append(replace(request, at=request.at - start_seconds))
        else:
            continue
        new_index[index] = len(kept) - 1
    return kept
