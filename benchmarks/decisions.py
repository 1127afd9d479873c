"""The CPU time of one scheduling decision, from a small pool to a large one with a long queue.

python -m benchmarks.decisions

Each round ends one prefill, which frees an engine for a waiting request, and submits another request. Both calls are
timed. The ratio is to the `round-robin` policy in the same run, which does only the bookkeeping.

The second table is of sessions that come back with long prompts, more than the caches hold. Every call is timed there,
also the ticks that review the sessions four times a second. These are shown apart too, whole, however many they place.
"""

import heapq
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import click

from baton_core.pool.names import ROLES
from baton_core.pool.scheduling import Objectives, PolicyName, Scheduling
from baton_core.vllm.metrics import Sample
from baton_lab.results import Percentiles, percentiles
from baton_router.scheduling import Engine, Job, Placement, Scheduler

# Engines, queued requests, and the mean prompt's tokens.
_SIZES = ((2, 0, 200), (2, 0, 25_000), (20, 0, 8000), (20, 1000, 8000), (200, 0, 8000), (200, 1000, 8000))
_SYSTEM_PROMPT_BLOCKS = 2
_ROUNDS = 1500
_KV_TOKENS = 945_000
_SECONDS_PER_TOKEN = 2e-5

_SESSION_ENGINES = 200
_SESSION_USERS = 2000
_SESSION_TOKENS = 100_000
_TURN_TOKENS = 500  # by which a history grows
_TURNS = 40  # the mean of a session
_REPLY_SECONDS = 5.0
_PAUSE_SECONDS = 15.0  # the mean, from a reply to the next turn
_COLD_SECONDS_PER_TOKEN = 6e-5  # of so long a prompt
_TICK_SECONDS = 0.25
_WARM_UP_SECONDS = 120.0
_TIMED_SECONDS = 120.0


class _Pool:
    """Engines that answer in order, with a clock that moves as fast as they would."""

    def __init__(self, policy: PolicyName, engines: int, mean_tokens: int) -> None:
        self.now = 0.0
        self.rng = random.Random(0)
        self.mean_tokens = mean_tokens
        settings = Scheduling(policy=policy)
        self.scheduler = Scheduler(settings, Objectives(), lambda: self.now, self.rng)
        self.prefilling: list[tuple[float, int, Job]] = []
        self.free_at: dict[Engine, float] = {}
        self.decoding: deque[Job] = deque()
        self.seconds: list[float] = []
        for number in range(engines):
            engine = Engine(f"engine-{number}", ROLES[number % 2])
            self.scheduler.add(engine)
            self.scheduler.observe(engine, Sample(0, 0, 0, _KV_TOKENS))
            self.scheduler.set_usable(engine, True)

    def timed(self, call: Callable[[Job], None], job: Job) -> None:
        """A call that places several requests has made a decision for each."""
        before = len(self.prefilling)
        began = time.thread_time()
        call(job)
        seconds = time.thread_time() - began
        decisions = max(1, len(self.prefilling) - before)
        self.seconds += [seconds / decisions] * decisions

    def submit(self) -> None:
        """Prompts share a system prompt, and belong to one of many conversations."""
        tokens = int(self.mean_tokens * self.rng.uniform(0.2, 1.8))
        conversation = self.rng.randrange(1, 5000)
        job = Job(tokens, _blocks(conversation, tokens))
        job.on_placed = lambda placement: self._placed(job, placement)
        self.timed(self.scheduler.submit, job)

    def end_a_prefill(self) -> None:
        self.now, _, job = heapq.heappop(self.prefilling)
        assert job.placement
        self.timed(self.scheduler.prefilled if job.placement.prefill else self.scheduler.started, job)
        self.decoding.append(job)
        if len(self.decoding) > 10 * len(self.free_at):
            self.scheduler.finish(self.decoding.popleft(), True)

    def _placed(self, job: Job, placement: Placement) -> None:
        engine = placement.prompt_engine
        began_at = max(self.now, self.free_at.get(engine, 0))
        self.free_at[engine] = began_at + 0.01 + job.uncached_tokens * _SECONDS_PER_TOKEN
        heapq.heappush(self.prefilling, (self.free_at[engine], id(job), job))


@dataclass(slots=True)
class _User:
    conversation: int
    tokens: int


class _SessionPool:
    """Aggregated engines, and users who each send a longer prompt some time after every reply."""

    def __init__(self, other_requests: int) -> None:
        """Scrapes show `other_requests` more on each engine, as if from another router."""
        self.now = 0.0
        self.rng = random.Random(0)
        settings = Scheduling.model_validate({"disaggregate": "never", "queueTimeout": "30m"})
        objectives = Objectives.model_validate({"ttft": "10s"})
        self.scheduler = Scheduler(settings, objectives, lambda: self.now, self.rng)
        self.seconds: list[float] = []
        self.review_seconds: list[float] = []
        self._other_requests = other_requests
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count(1)
        self._free_at: dict[Engine, float] = {}
        self._decisions = 0
        for number in range(_SESSION_ENGINES):
            engine = Engine(f"engine-{number}", "decode")
            self.scheduler.add(engine)
            self.scheduler.set_usable(engine, True)
        self._tick()
        for _ in range(_SESSION_USERS):
            self._at(self.rng.uniform(0, _WARM_UP_SECONDS / 2), partial(self._send, self._new_user()))

    def run(self, seconds: float) -> None:
        self.seconds.clear()
        self.review_seconds.clear()
        ends_at = self.now + seconds
        while self.now < ends_at:
            self.now, _, event = heapq.heappop(self._events)
            event()

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def _timed(self, call: Callable[[], None]) -> float:
        self._decisions = 0
        began = time.thread_time()
        call()
        seconds = time.thread_time() - began
        decisions = max(1, self._decisions)
        self.seconds += [seconds / decisions] * decisions
        return seconds

    def _tick(self) -> None:
        """It comes just as a review is due, so no other call does one."""
        for engine in self.scheduler.engines:
            running = engine.in_flight + self._other_requests
            self.scheduler.observe(engine, Sample(running, 0, engine.job_tokens / _KV_TOKENS, _KV_TOKENS))
        self.review_seconds.append(self._timed(self.scheduler.tick))
        self._at(self.now + _TICK_SECONDS, self._tick)

    def _new_user(self) -> _User:
        return _User(next(self._numbers), int(_SESSION_TOKENS * self.rng.uniform(0.5, 1.4)))

    def _send(self, user: _User) -> None:
        job = Job(user.tokens, _blocks(user.conversation, user.tokens))
        job.on_placed = partial(self._placed, user, job)
        self._timed(partial(self.scheduler.submit, job))

    def _placed(self, user: _User, job: Job, placement: Placement) -> None:
        self._decisions += 1
        began_at = max(self.now, self._free_at.get(placement.decode, 0))
        first_token_at = began_at + 0.01 + job.uncached_tokens * _COLD_SECONDS_PER_TOKEN
        self._free_at[placement.decode] = first_token_at
        self._at(first_token_at, partial(self._start, user, job))

    def _start(self, user: _User, job: Job) -> None:
        self._timed(partial(self.scheduler.started, job))
        self._at(self.now + _REPLY_SECONDS, partial(self._finish, user, job))

    def _finish(self, user: _User, job: Job) -> None:
        self._timed(partial(self.scheduler.finish, job, True))
        job.on_placed = None
        user.tokens += _TURN_TOKENS
        if self.rng.random() < 1 / _TURNS:
            user = self._new_user()
        self._at(self.now + self.rng.expovariate(1 / _PAUSE_SECONDS), partial(self._send, user))


def _blocks(conversation: int, tokens: int) -> list[int]:
    return [hash((0 if depth < _SYSTEM_PROMPT_BLOCKS else conversation, depth)) for depth in range(tokens // 256)]


def measure_sessions(other_requests: int) -> tuple[Percentiles, Percentiles, float]:
    """The times of all calls and of those that review sessions, and how many are paused at the end."""
    pool = _SessionPool(other_requests)
    pool.run(_WARM_UP_SECONDS)
    pool.run(_TIMED_SECONDS)
    calls = percentiles(pool.seconds)
    reviews = percentiles(pool.review_seconds)
    assert calls and reviews
    return calls, reviews, pool.scheduler.demand().paused_sessions


def measure(policy: PolicyName, engines: int, queued: int, mean_tokens: int) -> tuple[Percentiles, int]:
    """The decisions' times, and the length of the queue at the end."""
    pool = _Pool(policy, engines, mean_tokens)
    pool.submit()
    pool.end_a_prefill()
    for _ in range(queued + engines if queued else engines // 4):
        pool.submit()
    pool.seconds.clear()
    for _ in range(_ROUNDS):
        pool.submit()
        if 0 < pool.scheduler.queued < queued:
            pool.submit()
        pool.end_a_prefill()
    times = percentiles(pool.seconds)
    assert times
    return times, pool.scheduler.queued


@click.command(help=__doc__)
def main() -> None:
    click.echo("| Engines | Queued | Mean prompt | Mean | p99 | Mean over `round-robin`'s |\n|--:|--:|--:|--:|--:|--:|")
    for engines, queued, tokens in _SIZES:
        times, left = measure("latency", engines, queued, tokens)
        ratio = times.mean / measure("round-robin", engines, queued, tokens)[0].mean
        click.echo(f"| {engines} | {left:,} | {tokens:,} | {_cells(times)} | {ratio:.1f} |")
    click.echo(f"\n{_SESSION_USERS:,} sessions of about {_SESSION_TOKENS:,} tokens on {_SESSION_ENGINES} engines\n")
    click.echo("| Routers | Paused | Mean | p99 | Mean of a review | p99 of a review |\n|---|--:|--:|--:|--:|--:|")
    for routers, other_requests in (("One", 0), ("Several", 1)):
        calls, reviews, paused = measure_sessions(other_requests)
        click.echo(f"| {routers} | {paused:,.0f} | {_cells(calls)} | {_cells(reviews)} |")


def _cells(times: Percentiles) -> str:
    return f"{times.mean * 1e6:.0f} µs | {times.p99 * 1e6:.0f} µs"


if __name__ == "__main__":
    main()
