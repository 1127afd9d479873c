"""What each constant of the `latency` policy is worth. Prints the table in docs/results.md.

    python -m benchmarks.ablation TRACES SESSIONS

Each row gives one constant the value that switches its rule off, and plays the same loads as the first row. The loads
are near capacity, and come from the halves of the data that are for tuning, since this table decides what is kept.
"""

import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click

from baton_lab.results import CAPACITY_TAIL_FACTOR, summarize
from baton_lab.simulator import simulate
from baton_lab.simulator.sustained import repeated
from baton_lab.timing import load_profile
from baton_lab.workloads import Request
from benchmarks.scenarios import SCENARIOS, Scenario
from benchmarks.sessions import Setup, play, sessions_of

_SEED = 1
_SESSION_SECONDS = 900


class Load(NamedTuple):
    scenario: str
    prefill: int
    rate: float
    seconds: float
    routers: int = 1


_LOADS = {
    "Mooncake": Load("mooncake", 4, 15, 400),
    "Chat, 70B": Load("azure-conversation-70b", 4, 24, 400),
    "Code, 70B": Load("azure-code-70b", 7, 8.5, 700),
    "Agents, 70B": Load("agents-70b", 4, 10.8, 400),
    "Agents, aggregated": Load("agents-70b", 0, 8, 400),
    "Mooncake, 3 routers": Load("mooncake", 4, 13, 400, routers=3),
    "Agents, 3 routers": Load("agents-70b", 4, 9.5, 400, routers=3),
}
_SESSION_LOADS = {
    "Sessions": (160, Setup()),
    "Sessions, 2 routers": (96, Setup(routers=2)),
    "Slow link": (64, Setup(prefill=3, link_gigabytes_per_second=1)),
}
_SWITCHED_OFF = {
    "PREFILL_WEIGHT": 1,
    "TRANSFER_WEIGHT": 0,
    "REPLY_WEIGHT": 0,
    "INTERFERENCE_SURCHARGE": 0,
    "QUEUE_SURCHARGE": 0,
    "HASHED_ENGINE_DISCOUNT": 0,
    "TPOT_TARGET_SHARE": 1,
    "WARM_SHARE": 0,
    "SHORT_REPLY_SHARE": 1,
    "UNKNOWN_PROMPT_TTFTS": 0,
    "LATE_TTFTS": 0,
    "LOOKAHEAD_TTFTS": 0,
    "BATCH_TTFTS": 0,
    "RECONSIDER_TTFTS": 0,
    "RETURN_SHARE": math.inf,
    "SWAP_SHARE": 0,
    "SEVERAL_ROUTERS_SHARE": 1,
}


class Goodput(NamedTuple):
    on_time: float  # requests, or requests a second
    has_long_wait: bool = False  # that the definition of capacity does not allow


def _at_rate(scenario: Scenario, load: Load, requests: list[Request]) -> Goodput:
    pool = scenario.pool(load.prefill, replicas=load.routers)
    objectives = pool.spec.objectives
    summary = summarize(simulate(pool, requests, load_profile(scenario.profile), seed=_SEED).records, objectives)
    assert summary.ttft_seconds
    return Goodput(
        summary.attainment * len(requests), summary.ttft_seconds.max > CAPACITY_TAIL_FACTOR * objectives.ttft
    )


def _in_closed_loop(setup: Setup, sessions: list[Request], users: int) -> Goodput:
    return Goodput(play(setup, sessions, users, _SESSION_SECONDS, _SEED).goodput_per_second)


def trials(traces: Path, folder: Path) -> dict[str, Callable[[], Goodput]]:
    scenarios = {scenario.name: scenario for scenario in SCENARIOS}
    by_title: dict[str, Callable[[], Goodput]] = {}
    for title, load in _LOADS.items():
        scenario = scenarios[load.scenario]
        requests = repeated(scenario.requests(traces, half=0), load.rate, load.seconds)
        by_title[title] = partial(_at_rate, scenario, load, requests)
    sessions = sessions_of(folder, half=0)
    for title, (users, setup) in _SESSION_LOADS.items():
        by_title[title] = partial(_in_closed_loop, setup, sessions, users)
    return by_title


@contextmanager
def changed(constant: str, value: float) -> Iterator[None]:
    """In its own module, and in each that has imported it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("baton_router.scheduling")]
    holders = [module for module in modules if hasattr(module, constant)]
    if not holders:
        raise click.ClickException(f"the scheduler has no constant {constant}")
    with ExitStack() as stack:
        for module in holders:
            stack.enter_context(patch.object(module, constant, value))
        yield


def _cell(goodput: Goodput, default: Goodput) -> str:
    return f"{goodput.on_time / default.on_time - 1:+.1%}" + (" (wait)" if goodput.has_long_wait else "")


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", metavar="SESSIONS", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--set", "changes", type=(str, float), multiple=True, metavar="CONSTANT VALUE", help="Only these rows.")
def main(traces: Path, folder: Path, changes: tuple[tuple[str, float], ...]) -> None:
    gc.set_threshold(200_000)  # the collector would otherwise walk the traces again and again
    by_title = trials(traces, folder)
    defaults = [trial() for trial in by_title.values()]
    click.echo(f"| Constant | Set to | {' | '.join(by_title)} |\n|---|--:|{'--:|' * len(by_title)}")
    click.echo(f"| None | | {' | '.join(map(_cell, defaults, defaults))} |")
    for constant, value in changes or _SWITCHED_OFF.items():
        with changed(constant, value):
            goodputs = [trial() for trial in by_title.values()]
        click.echo(f"| `{constant}` | {value:g} | {' | '.join(map(_cell, goodputs, defaults))} |")


if __name__ == "__main__":
    main()
