"""One policy at one split in one scenario, for tuning. It uses the halves that the published figures do not.

python -m benchmarks.trial TRACES mooncake --prefill 4 --rate 18
"""

import gc
from pathlib import Path

import click

from baton_lab.results import Percentiles, format_seconds, summarize
from baton_lab.simulator import capacity
from baton_lab.simulator.sustained import sustain
from baton_lab.timing import load_profile
from benchmarks.scenarios import ENGINES, SCENARIOS, Scenario

_SCENARIOS: dict[str, Scenario] = {scenario.name: scenario for scenario in SCENARIOS}


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("name", type=click.Choice(list(_SCENARIOS)))
@click.option("--policy", default="latency")
@click.option("--prefill", type=click.IntRange(0, ENGINES - 1), default=0, help="With none, the pool is aggregated.")
@click.option(
    "--rate", type=click.FloatRange(0, min_open=True), help="Play this rate, instead of finding the capacity."
)
@click.option("--routers", type=click.IntRange(1), default=1)
@click.option("--seed", default=0)
@click.option("--to-end", is_flag=True, help="Play on although the run has failed, to see by how much.")
def main(
    traces: Path, name: str, policy: str, prefill: int, rate: float | None, routers: int, seed: int, to_end: bool
) -> None:
    gc.set_threshold(200_000)
    scenario = _SCENARIOS[name]
    pool = scenario.pool(prefill, policy=policy, replicas=routers)
    played = (pool, scenario.requests(traces, half=0, seed=seed), load_profile(scenario.profile))
    if rate:
        trial = sustain(*played, rate, seed=seed, stop_early=not to_end)
        verdict = f"fails {rate:g}/s, as {trial.failure}" if trial.failure else f"keeps up {rate:g}/s"
        run = trial.run
    else:
        guess = scenario.likely_latency if policy == "latency" else scenario.likely_baseline
        found = capacity(*played, seed=seed, guess=guess.rate)
        if not found:
            raise click.ClickException("this pool meets the objectives at no rate")
        verdict = f"capacity {found.rate:.4g}/s"
        run = found.run
    summary = summarize([record for record in run.records if record.finished_at], pool.spec.objectives)
    click.echo(f"{name}, {policy}, {prefill}:{ENGINES - prefill}: {verdict}")
    click.echo(
        f"  {summary.attainment:.1%} of {summary.requests:,} on time, {run.handoff_share:.0%} on two engines, "
        f"{summary.cache_hit_ratio or 0:.1%} cache hits"
    )
    click.echo(f"  TTFT {_tail(summary.ttft_seconds)}; TPOT {_tail(summary.tpot_seconds)}")


def _tail(times: Percentiles | None) -> str:
    return ", ".join(f"{name} {format_seconds(getattr(times, name, None))}" for name in ("p50", "p90", "p99", "max"))


if __name__ == "__main__":
    main()
