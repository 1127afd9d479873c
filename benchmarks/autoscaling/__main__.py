"""The autoscaler against fixed pools and the simple rules, on simulated 70B engines.

    python -m benchmarks.autoscaling TRACES_FOLDER

The folder holds the two Azure 2023 traces. The results replace benchmarks/results/autoscaling.json and the plot in
docs/images. It exits 1 if a target is missed.
"""

import gc
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import click

from baton_core.errors import InputError
from baton_core.pool.names import ROLES
from baton_lab.timeline import plot_timeline
from baton_lab.workloads import Request
from benchmarks.autoscaling import loads, trial
from benchmarks.autoscaling.baselines import BASELINES

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "autoscaling.json"
PLOT = ROOT / "docs" / "images" / "autoscaling.svg"
SEED = 0
GOAL = 0.95
SETTLED_SECONDS = 1200


class Row(NamedTuple):
    attainment: float  # zero if the run was given up
    gpu_hours: float
    changes: int  # in the size of a role
    late_changes: int  # after SETTLED_SECONDS
    most_engines: int


def cached(name: str, run: Callable[[], trial.Trial]) -> Row:
    rows = json.loads(RESULTS.read_text())["runs"] if RESULTS.exists() else {}
    if name not in rows:
        result = run()
        sizes = result.run.sizes
        times = [at for (_, old), (at, new) in pairwise(sizes) for role in ROLES if old[role] != new[role]]
        rows[name] = Row(
            attainment=round(result.attainment, 4),
            gpu_hours=round(result.run.gpu_hours, 2),
            changes=len(times),
            late_changes=sum(at > SETTLED_SECONDS for at in times),
            most_engines=max(sum(size.values()) for _, size in sizes),
        )._asdict()
        RESULTS.write_text(json.dumps({"formatVersion": 1, "runs": rows}, indent=1) + "\n")
    row = Row(**rows[name])
    figures = f"{row.attainment:.1%} on {row.gpu_hours:.1f} GPU-hours, {row.changes} changes"
    click.echo(f"{name}: {figures if row.attainment else 'given up'}")
    return row


def autoscaled(load: str, requests: Sequence[Request], settings: Mapping[str, Any], give_up_below: float = 0) -> Row:
    def run() -> trial.Trial:
        result = trial.autoscaled(requests, settings, give_up_below)
        if load == "wave" and not settings:
            PLOT.parent.mkdir(exist_ok=True)
            plot_timeline(result.run, trial.OBJECTIVES, PLOT)
        return result

    return cached(f"{load}, {json.dumps(settings) if settings else 'default'}".replace('"', ""), run)


def fixed(load: str, requests: Sequence[Request], engines: int) -> Row | None:
    """A split of this many engines that reaches the goal. With no prefill engine, the pool is aggregated."""

    def split(prefill: int) -> Row:
        decode = engines - prefill
        return cached(f"{load}, fixed {prefill}:{decode}", lambda: trial.fixed(requests, prefill, decode, GOAL))

    likeliest_first = sorted(range(engines), key=lambda prefill: abs(prefill - 0.6 * engines))
    return next((row for row in map(split, likeliest_first) if row.attainment >= GOAL), None)


def cheapest_fixed(load: str, requests: Sequence[Request], guess: int) -> Row:
    engines = guess
    best = fixed(load, requests, engines)
    while best is None:
        engines += 1
        best = fixed(load, requests, engines)
    while engines <= guess:
        smaller = fixed(load, requests, engines - 1)
        if smaller is None:
            break
        best = smaller
        engines -= 1
    return best


def report_overestimate(requests: Sequence[Request]) -> None:
    for prefill in (3, 4):
        alone, two, four = (trial.prefill_demand(requests, prefill, routers) for routers in (1, 2, 4))
        ratios = f"2 routers report {two / alone:.2f} and 4 report {four / alone:.2f}"
        click.echo(f"with {prefill} prefill engines, {ratios} times the prefill demand that one does")


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--resume", is_flag=True, help="Keep the runs that are in the results file, and make only the rest.")
def main(traces: Path, resume: bool) -> None:
    try:
        conversation = loads.azure_trace(traces, "conv")
        code = loads.azure_trace(traces, "code")
    except InputError as error:
        raise click.ClickException(str(error)) from None
    if not resume:
        RESULTS.unlink(missing_ok=True)
    wave = loads.wave(conversation, code, SEED)
    gc.freeze()  # the collector would otherwise walk the requests again and again

    ours = autoscaled("wave", wave, {})
    cheapest = cheapest_fixed("wave", wave, ours.most_engines - 1)
    steady = [autoscaled(f"steady {rate}/s", loads.steady(conversation, rate, 3600, SEED), {}) for rate in (6, 12)]
    for load, requests in (("tripling", loads.tripling(conversation, SEED)), ("code trace", code)):
        autoscaled(load, requests, {})
    baselines = [autoscaled("wave", wave, settings, give_up_below=0.9) for settings in BASELINES]
    report_overestimate(loads.steady(code, 12, 1200, SEED))

    ratio = ours.gpu_hours / cheapest.gpu_hours
    better = sum(
        baseline.attainment >= ours.attainment and baseline.gpu_hours <= ours.gpu_hours for baseline in baselines
    )
    late_changes = max(row.late_changes for row in steady)
    verdicts = {
        f"{ours.attainment:.1%} of requests met the objectives": ours.attainment >= GOAL,
        f"on {ratio:.3f} times the GPU-hours of the cheapest fixed pool": ratio <= 0.75,
        f"{better} of {len(baselines)} settings of the simple rules were as good on both counts": not better,
        # A flap takes two changes.
        f"changes of size under a steady load after {SETTLED_SECONDS // 60} minutes: {late_changes}": late_changes < 2,
    }
    for verdict, met in verdicts.items():
        click.echo(f"{'met' if met else 'MISSED'}: {verdict}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
