"""The CPU time of one scheduling decision, from a small pool to a large one with a long queue.

python -m benchmarks.decisions

Each round ends one prefill, which frees an engine for a waiting request, and submits another request. Both calls are
timed. The ratio is to the `round-robin` policy in the same run, which does only the bookkeeping.
"""

import heapq
import random
import time
from collections import deque
from collections.abc import Callable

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
        blocks = [hash((0 if depth < _SYSTEM_PROMPT_BLOCKS else conversation, depth)) for depth in range(tokens // 256)]
        job = Job(tokens, blocks)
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
        cells = f"{times.mean * 1e6:.0f} µs | {times.p99 * 1e6:.0f} µs | {ratio:.1f}"
        click.echo(f"| {engines} | {left:,} | {tokens:,} | {cells} |")


if __name__ == "__main__":
    main()
