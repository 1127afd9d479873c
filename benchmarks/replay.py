"""Does the simulator tell the truth about the router? Plays one workload on the virtual clock and over real HTTP.

    python -m benchmarks.replay --traces FOLDER

The rate is one at which about three requests in four meet the objectives, since agreement at 100% would show nothing.
"""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import uvloop

from baton.runner import Runner
from baton_core.pool import InferencePool
from baton_core.timing import Profile, load_profile
from baton_lab.load import Target, run_load
from baton_lab.results import Run, format_seconds, summarize
from baton_lab.simulator import capacity, simulate
from baton_lab.workloads import Request, at_rate
from benchmarks.scenarios import SCENARIOS

_ATTAINMENT = 0.75
_SEEDS = 5
_ALLOWED_GAP = 0.05
_SCENARIOS = {scenario.name: scenario for scenario in SCENARIOS if scenario.in_full}


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--scenario", "name", type=click.Choice(list(_SCENARIOS)), default="mooncake")
@click.option("--policy", default="latency")
@click.option("--prefill", default=5, help="Of the 8 engines.")
@click.option("--requests", "count", default=3000, help="From the start of the trace's second half.")
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="Requests a second, instead of that rate.")
def main(traces: Path, name: str, policy: str, prefill: int, count: int, rate: float | None) -> None:
    scenario = _SCENARIOS[name]
    pool, profile = scenario.pool(prefill, policy=policy), load_profile(scenario.profile)
    requests = scenario.requests(traces, half=1)[:count]
    rate = rate or _telling_rate(pool, requests, profile)
    requests = at_rate(requests, rate)
    click.echo(
        f"{scenario.title}, {policy}: {len(requests):,} requests at {rate:.1f}/s, {len(requests) / rate:.0f} s\n"
    )

    virtual = [simulate(pool, requests, profile, seed=seed) for seed in range(_SEEDS)]
    with Runner(pool, port=0, simulate=True) as runner:
        real = uvloop.run(run_load(Target(runner.url, pool.spec.model.served_as), requests))

    click.echo(
        "| Run | Attainment | Failed | Cache hits | TTFT p50 | TTFT p90 | TPOT p50 | TPOT p90 |\n" + "|---" * 8 + "|"
    )
    for seed, run in enumerate(virtual):
        click.echo(_row(f"Virtual clock, seed {seed}", run, pool))
    click.echo(_row("Real router over HTTP", real, pool))
    gap = _attainment(real, pool) - statistics.fmean(_attainment(run, pool) for run in virtual)
    click.echo("\n".join(["", f"The real run is {100 * gap:+.1f} points from the virtual runs' mean.", *real.warnings]))
    sys.exit(abs(gap) > _ALLOWED_GAP)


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


def _row(title: str, run: Run, pool: InferencePool) -> str:
    summary = summarize(run.records, pool.spec.objectives)
    cells = [title, f"{summary.attainment:.1%}", str(summary.failed), f"{summary.cache_hit_ratio or 0:.1%}"]
    for times in (summary.ttft_seconds, summary.tpot_seconds):
        cells += [format_seconds(times.p50), format_seconds(times.p90)] if times else ["-", "-"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
