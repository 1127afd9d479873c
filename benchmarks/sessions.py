"""Real coding-agent sessions on 8 simulated engines, from few users to far more than the caches hold.

    python -m benchmarks.sessions SESSIONS

SESSIONS is the folder of kv-cache-tester's traces. Every second file is played, and the others were used for tuning.
Exits with 1 if a target is missed.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from baton_core.pool.spec import InferencePool
from baton_lab.results import format_seconds, summarize
from baton_lab.simulator import simulate
from baton_lab.timing import Profile, load_profile
from baton_lab.workloads import Request, load_sessions, session_files, timed_loop
from benchmarks.scenarios import ENGINES, pool_of, served_within

MAX_LENGTH = 200_000
SECONDS = 1800
OFFLOAD = "256Gi"
USERS = (32, 64, 96, 128, 160, 208, 256)
BASELINES = ("sticky", "kv-cost", "cache-aware")  # those that look at prefixes

_TARGET_USERS = 160
_LEAST_GAIN = 1.6  # in turns, over `sticky` without offload
_LEAST_GAIN_WITH_OFFLOAD = 2.5
_LEAST_ON_TIME_WITH_OFFLOAD = 0.85
_LEAST_GOODPUT_SHARE = 0.97  # of the best baseline's


class Setup(NamedTuple):
    policy: str = "latency"
    offload: str | None = None
    routers: int = 1
    prefill: int = 0
    link_gigabytes_per_second: float | None = None

    def pool(self) -> InferencePool:
        spec: dict[str, object] = {
            "model": {"name": "benchmark", "maxLength": MAX_LENGTH},
            "decode": {"replicas": ENGINES - self.prefill},
            "objectives": {"ttft": "10s", "tpot": "50ms"},
            "router": {"policy": self.policy, "replicas": self.routers, "queueTimeout": "30m"},
            "engine": {"kvOffload": {"memory": self.offload}} if self.offload else {},
        }
        spec |= {"prefill": {"replicas": self.prefill}} if self.prefill else {"topology": "Aggregated"}
        return pool_of(spec)

    def profile(self) -> Profile:
        profile = load_profile("h200-llama-8b")
        if self.link_gigabytes_per_second is None:
            return profile
        return profile.model_copy(update={"transfer_gigabytes_per_second": self.link_gigabytes_per_second})


class Outcome(NamedTuple):
    turns_per_second: float  # that ended before the time was up
    goodput_per_second: float  # those of them that were on time
    # Of every turn that was sent, so that none is left out for having waited past the end:
    attainment: float
    longest_wait_seconds: float
    failed: int
    handoff_share: float


_OTHER_SETUPS = (
    ("Two routers", _TARGET_USERS, Setup(routers=2)),
    ("Two routers, offload", _TARGET_USERS, Setup(routers=2, offload=OFFLOAD)),
    ("3 prefill and 5 decode", _TARGET_USERS, Setup(prefill=3)),
    ("3 prefill and 5 decode, offload", _TARGET_USERS, Setup(prefill=3, offload=OFFLOAD)),
    ("3 prefill and 5 decode", 64, Setup(prefill=3)),
    ("The same over 1 GB/s, not 25", 64, Setup(prefill=3, link_gigabytes_per_second=1)),
)


def sessions_of(folder: Path, half: int) -> list[Request]:
    """The half for tuning (0) or for reporting (1)."""
    return load_sessions(session_files(folder)[half::2], MAX_LENGTH)


def play(setup: Setup, sessions: Sequence[Request], users: int, seconds: float, seed: int) -> Outcome:
    pool = setup.pool()
    run = simulate(pool, timed_loop(sessions, users, seconds), setup.profile(), seed=seed)
    summary = summarize(run.records, pool.spec.objectives)
    assert summary.ttft_seconds
    ended = served_within(run, seconds)
    on_time = sum(record.meets(pool.spec.objectives) for record in ended)
    return Outcome(
        len(ended) / seconds,
        on_time / seconds,
        summary.attainment,
        summary.ttft_seconds.max,
        summary.failed,
        run.handoff_share,
    )


def _curve(sessions: Sequence[Request], offload: str | None, seed: int) -> dict[int, dict[str, Outcome]]:
    click.echo(f"\nOffload: {offload or 'none'}\n")
    click.echo(
        "| Users | Policy | Turns/s | Goodput | On time | Longest wait | Failed |\n|--:|---|--:|--:|--:|--:|--:|"
    )
    curve: dict[int, dict[str, Outcome]] = {}
    for users in USERS:
        curve[users] = {}
        for policy in ("latency", *BASELINES):
            outcome = play(Setup(policy, offload), sessions, users, SECONDS, seed)
            curve[users][policy] = outcome
            click.echo(f"| {users} | `{policy}` | {_cells(outcome)} |")
    return curve


def _cells(outcome: Outcome) -> str:
    rates = f"{outcome.turns_per_second:.2f} | {outcome.goodput_per_second:.2f}"
    return f"{rates} | {outcome.attainment:.0%} | {format_seconds(outcome.longest_wait_seconds)} | {outcome.failed}"


def _misses(plain: dict[int, dict[str, Outcome]], offloaded: dict[int, dict[str, Outcome]]) -> Iterator[str]:
    sticky_rate = plain[_TARGET_USERS]["sticky"].turns_per_second
    if plain[_TARGET_USERS]["latency"].turns_per_second < _LEAST_GAIN * sticky_rate:
        yield f"under {_LEAST_GAIN} times the turns of `sticky`"
    with_offload = offloaded[_TARGET_USERS]["latency"]
    if with_offload.turns_per_second < _LEAST_GAIN_WITH_OFFLOAD * sticky_rate:
        yield f"with offload, under {_LEAST_GAIN_WITH_OFFLOAD} times the turns of `sticky`"
    if with_offload.attainment < _LEAST_ON_TIME_WITH_OFFLOAD:
        yield f"with offload, under {_LEAST_ON_TIME_WITH_OFFLOAD:.0%} on time"
    for users, outcomes in (*plain.items(), *offloaded.items()):
        ours = outcomes["latency"]
        if ours.failed:
            yield f"{ours.failed} turns failed with {users} users"
        if ours.goodput_per_second < _LEAST_GOODPUT_SHARE * max(each.goodput_per_second for each in outcomes.values()):
            yield f"behind a baseline in goodput with {users} users"


@click.command(help=__doc__)
@click.argument("folder", metavar="SESSIONS", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", default=7, help="Seeds 0 to 2 were used for tuning.")
def main(folder: Path, seed: int) -> None:
    gc.set_threshold(200_000)  # the collector would otherwise walk the sessions again and again
    sessions = sessions_of(folder, half=1)
    plain = _curve(sessions, None, seed)
    offloaded = _curve(sessions, OFFLOAD, seed)
    click.echo("\n| `latency` with | Users | Turns/s | Goodput | On time | Longest wait | Failed | On two engines |")
    click.echo("|---|--:|--:|--:|--:|--:|--:|--:|")
    for title, users, setup in _OTHER_SETUPS:
        outcome = play(setup, sessions, users, SECONDS, seed)
        click.echo(f"| {title} | {users} | {_cells(outcome)} | {outcome.handoff_share:.0%} |")
    misses = list(_misses(plain, offloaded))
    for miss in misses:
        click.echo(f"Missed: {miss}")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
