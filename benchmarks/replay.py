"""Does the simulator tell the truth about the router? Plays one workload on the virtual clock and over real HTTP.

    python -m benchmarks.replay --traces FOLDER

The rate is one at which about three requests in four meet the objectives, since agreement at 100% would show nothing.
Such a pool is overloaded, and chance alone moves its attainment by several points, so both sides are played many times.
"""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import uvloop

from baton.runner import Runner
from baton_core.pool.spec import InferencePool
from baton_lab.load import Target, run_load
from baton_lab.results import Run, format_seconds, summarize
from baton_lab.simulator import capacity, simulate
from baton_lab.timing import DEFAULT_PROFILE, Profile, load_profile
from baton_lab.workloads import Request, at_rate
from benchmarks.scenarios import SCENARIOS

_ATTAINMENT = 0.75
_SEEDS = 20
_ALLOWED_GAP = 0.05
_HEADINGS = ("Run", "Attainment", "Failed", "Cache hits", "TTFT p50", "TTFT p90", "TPOT p50", "TPOT p90")
_SCENARIOS = {scenario.name: scenario for scenario in SCENARIOS if scenario.profile == DEFAULT_PROFILE}


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--scenario", "name", type=click.Choice(list(_SCENARIOS)), default="mooncake")
@click.option("--policy", default="latency")
@click.option("--prefill", default=5, help="Of the 8 engines.")
@click.option("--requests", "count", default=3000, help="From the start of the trace's second half.")
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="Requests a second, instead of that rate.")
@click.option("--rounds", type=click.IntRange(1), default=4, help="Runs over HTTP, which take real time.")
def main(traces: Path, name: str, policy: str, prefill: int, count: int, rate: float | None, rounds: int) -> None:
    scenario = _SCENARIOS[name]
    pool, profile = scenario.pool(prefill, policy=policy), load_profile(scenario.profile)
    requests = scenario.requests(traces, half=1)[:count]
    rate = rate or _telling_rate(pool, requests, profile)
    requests = at_rate(requests, rate)
    click.echo(
        f"{scenario.title}, {policy}: {len(requests):,} requests at {rate:.1f}/s, {len(requests) / rate:.0f} s\n"
    )

    click.echo(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|")
    virtual = [
        _show(f"Virtual clock, seed {seed}", simulate(pool, requests, profile, seed=seed), pool)
        for seed in range(_SEEDS)
    ]
    real = [_show(f"Real router, round {number + 1}", _over_http(pool, requests), pool) for number in range(rounds)]
    gap = statistics.fmean(real) - statistics.fmean(virtual)
    click.echo(
        f"\nThe real runs' mean is {100 * gap:+.1f} points from the virtual runs' mean of "
        f"{statistics.fmean(virtual):.1%}, whose standard deviation is {100 * statistics.stdev(virtual):.1f} points."
    )
    sys.exit(abs(gap) > _ALLOWED_GAP)


def _over_http(pool: InferencePool, requests: Sequence[Request]) -> Run:
    """On a new pool, so that the router has learnt nothing, as on the virtual clock."""
    with Runner(pool, port=0, simulate=True) as runner:
        return uvloop.run(run_load(Target(runner.url, pool.spec.model.served_as), requests))


def _telling_rate(pool: InferencePool, requests: Sequence[Request], profile: Profile) -> float:
    found = capacity(pool, requests, profile, tolerance=0.1)
    if not found:
        raise click.ClickException("this pool meets the objectives at no rate")
    rate = found.rate
    while _attainment(simulate(pool, at_rate(requests, rate), profile), pool) > _ATTAINMENT + 0.03:
        rate *= 1.04
    return rate


def _attainment(run: Run, pool: InferencePool) -> float:
    return summarize(run.records, pool.spec.objectives).attainment


def _show(title: str, run: Run, pool: InferencePool) -> float:
    """Prints the run's row, and returns its attainment."""
    summary = summarize(run.records, pool.spec.objectives)
    cells = [title, f"{summary.attainment:.1%}", str(summary.failed), f"{summary.cache_hit_ratio or 0:.1%}"]
    for times in (summary.ttft_seconds, summary.tpot_seconds):
        cells += [format_seconds(times.p50), format_seconds(times.p90)] if times else ["-", "-"]
    click.echo(f"| {' | '.join(cells)} |")
    for warning in run.warnings:
        click.echo(f"{title}: {warning}", err=True)
    return summary.attainment


if __name__ == "__main__":
    main()
