"""When requests are sent: at set times, after an earlier turn, or whenever a user of a closed loop is free."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from baton_core.errors import InputError
from baton_lab.workloads.request import ANY, MAX_REQUESTS, Request

LONGEST_PAUSE_SECONDS = 60.0  # people leave a session for hours, which would leave a closed loop's users idle
# Without it, a user of a timed loop who is refused at once would send without end, and no simulated time would pass.
_PAUSE_AFTER_FAILURE_SECONDS = 1.0


class Arrivals:
    """Says when each request is due, as pairs of a time and an index. The clock is the caller's.

    Where the requests repeat, the indexes go on past their end: `request` says what any of them stands for.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._next_turn = {request.after: index for index, request in enumerate(requests) if request.is_follow_up}
        self._rounds = 1 + max((request.round for request in requests), default=0)
        self._repeated: dict[int, Request] = {}
        # For each open request that waited for another, when its conversation began.
        self._began_at: dict[int, float] = {}
        self._waiting = self._conversations_to_take_up()
        self._unfinished = sum(request.after is None for request in requests)

    @property
    def is_over(self) -> bool:
        """Every request that was due has finished, and no other will be."""
        return not self._unfinished

    def request(self, index: int) -> Request:
        lap, position = divmod(index, len(self._requests))
        request = self._requests[position]
        if not lap:
            return request
        if index not in self._repeated:
            self._repeated[index] = replace(request, round=request.round + lap * self._rounds)
        return self._repeated[index]

    def next_turn(self, index: int) -> int | None:
        position = index % len(self._requests)
        following = self._next_turn.get(position)
        return None if following is None else index - position + following

    def scheduled(self) -> list[tuple[float, int]]:
        """The requests that wait for no other, earliest first."""
        return sorted((request.at, index) for index, request in enumerate(self._requests) if request.after is None)

    def finished(self, index: int, now: float, ok: bool = True) -> tuple[float, int] | None:
        """The request, if any, that is set off by this one's end. Call it once for each request, failed ones too."""
        began_at = self._began_at.pop(index, self.request(index).at)
        following = self.next_turn(index)
        if following is None:
            following = next(self._waiting, None)
        if following is not None:
            request = self.request(following)
            due = max(now + request.at, began_at + request.not_before)
            if request.until is not None and not ok:
                due = max(due, now + _PAUSE_AFTER_FAILURE_SECONDS)
            if request.until is None or due < request.until:
                self._began_at[following] = began_at if request.is_follow_up else due
                return due, following
        self._unfinished -= 1
        return None

    def _conversations_to_take_up(self) -> Iterator[int]:
        yield from (index for index, request in enumerate(self._requests) if request.after == ANY)
        again = [index for index, request in enumerate(self._requests) if request.repeats and not request.is_follow_up]
        if again:
            for lap in itertools.count(1):
                yield from (lap * len(self._requests) + index for index in again)


def with_fresh_prefixes(requests: Sequence[Request], round: int) -> list[Request]:
    """The same traffic from other people. Rounds share only system prompts, and the original is round 0."""
    return [replace(request, round=round) for request in requests]


def arrival_times(rate: float, cv: float, rng: random.Random) -> Iterator[float]:
    """Times from zero with gamma-distributed gaps: even for a `cv` of 0, Poisson for 1, and burstier above that."""
    now = 0.0
    while True:
        yield now
        now += rng.gammavariate(cv**-2, cv**2 / rate) if cv > 1e-6 else 1 / rate


def request_count(requests: Sequence[Request]) -> int | None:
    """How many requests a run will send, or None for a timed loop, where that depends on the server."""
    return len(requests) if all(request.until is None for request in requests) else None


def arrival_rate(requests: Sequence[Request]) -> float | None:
    """Requests per second, later turns included, or None where they have no times of their own."""
    times = [request.at for request in requests if request.after is None]
    if not times or max(times) == min(times):
        return None
    # The first start ends no gap, so it is not counted.
    return len(requests) * (1 - 1 / len(times)) / (max(times) - min(times))


def at_rate(requests: Sequence[Request], rate: float) -> list[Request]:
    """The same traffic with time compressed or stretched. Recorded times move, but pauses keep their length."""
    recorded = arrival_rate(requests)
    if recorded is None:
        raise InputError(
            "these requests have no arrival times to compress: give the workload a rate, not a concurrency"
        )
    scaled = []
    for request in requests:
        if request.after is None:
            scaled.append(replace(request, at=request.at * recorded / rate))
        elif request.not_before:
            scaled.append(replace(request, not_before=request.not_before * recorded / rate))
        else:
            scaled.append(request)
    return scaled


def retimed(requests: Sequence[Request], rate: float, cv: float, rng: random.Random) -> list[Request]:
    """The same requests with new, random times, at `rate` requests per second with later turns included."""
    starts = sum(not request.is_follow_up for request in requests)
    times = arrival_times(rate * starts / len(requests), cv, rng)
    return [each if each.is_follow_up else replace(each, at=next(times), after=None) for each in requests]


def linked(conversations: Iterable[Sequence[Request]]) -> list[Request]:
    """One list, in which each turn of a conversation follows the one before it."""
    requests: list[Request] = []
    for turns in conversations:
        for number, turn in enumerate(turns):
            requests.append(replace(turn, after=len(requests) - 1 if number else None))
        if len(requests) > MAX_REQUESTS:
            raise InputError(f"the sessions hold over {MAX_REQUESTS:,} requests")
    return requests


def first_turns(conversations: Iterable[Sequence[Request]], count: int, users: int) -> Iterator[Sequence[Request]]:
    """The conversations cut to `count` requests. A few long ones do not take them all and leave other users none."""
    conversations = (turns for turns in conversations if turns)
    while count:
        group = list(itertools.islice(conversations, users))
        if not group:
            return
        in_order = sorted((turn, user) for user, turns in enumerate(group) for turn in range(len(turns)))
        kept = Counter(user for _, user in in_order[:count])
        yield from (turns[: kept[user]] for user, turns in enumerate(group))
        count -= kept.total()


def closed_loop(requests: Sequence[Request], concurrency: int) -> list[Request]:
    """The same requests from `concurrency` users, each of whom starts a new conversation on finishing the last."""
    looped: list[Request] = []
    conversations = 0
    for request in requests:
        if request.after is not None and request.not_before:
            recorded_gap = request.not_before - requests[request.after].not_before
            not_before = looped[request.after].not_before + min(recorded_gap, LONGEST_PAUSE_SECONDS)
            looped.append(replace(request, not_before=not_before))
        elif request.is_follow_up:
            looped.append(request)
        else:
            looped.append(replace(request, at=0.0, after=None if conversations < concurrency else ANY))
            conversations += 1
    return looped


def timed_loop(requests: Sequence[Request], concurrency: int, seconds: float) -> list[Request]:
    """A closed loop in which no request starts after `seconds`, and the conversations repeat with fresh prefixes."""
    conversations = sum(not request.is_follow_up for request in requests)
    rounds = math.ceil(concurrency / conversations)
    if rounds * len(requests) > MAX_REQUESTS:
        raise InputError(f"a conversation for each of {concurrency:,} users makes over {MAX_REQUESTS:,} requests")
    enough: list[Request] = []
    for number in range(rounds):
        for request in requests:
            after = request.after
            if after is not None and request.is_follow_up:
                after += number * len(requests)
            enough.append(replace(request, after=after, round=number, until=seconds, repeats=True))
    return closed_loop(enough, concurrency)


def between(requests: Sequence[Request], start_seconds: float, end_seconds: float) -> list[Request]:
    """The conversations that begin in this stretch of time, which becomes the run, less turns recorded after it."""
    kept: list[Request] = []
    new_index: dict[int | None, int] = {}
    began_at: dict[int | None, float] = {}
    for index, request in enumerate(requests):
        began_at[index] = began_at[request.after] if request.is_follow_up else request.at
        if request.after in new_index and began_at[index] + request.not_before < end_seconds:
            kept.append(replace(request, after=new_index[request.after]))
        elif not request.is_follow_up and start_seconds <= request.at < end_seconds:
            kept.append(replace(request, at=request.at - start_seconds))
        else:
            continue
        new_index[index] = len(kept) - 1
    return kept
