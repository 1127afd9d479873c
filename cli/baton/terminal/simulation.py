"""Prints what `baton simulate` found."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.terminal.printing import print_json, print_warnings
from baton.terminal.summary import summary_view
from baton_lab.experiment import Outcome
from baton_lab.simulator import SimulatedRun
from baton_router.scheduling.candidates import SLOW_LINK


def print_outcome(outcome: Outcome, as_json: bool) -> None:
    run = outcome.run
    experiment = outcome.experiment
    print_warnings(run.warnings)
    if as_json:
        print_json(_document(outcome))
        return
    console = Console(highlight=False)
    policy = experiment.pool.spec.router.policy
    profile = " and ".join(dict.fromkeys(profile.name for profile in experiment.profiles.values()))
    console.print(Text(f"Simulated with the {policy} policy and the {profile} profile\n", style="bold"))
    if outcome.capacity:
        handoffs = f"{run.handoff_share:.0%} of them on two engines"
        console.print(f"[bold]Capacity[/]    {outcome.capacity:,.2f} requests/s, {handoffs}")
    console.print(summary_view(outcome.summary), "", _engine_table(run), "")
    if run.served_whole:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in run.served_whole.most_common())
        console.print(f"Served whole: {reasons}")
    if run.served_whole[SLOW_LINK]:
        speed = experiment.profiles["decode"].link_gigabytes_per_second
        console.print(f"{SLOW_LINK}: at {speed:g} GB/s, moving their KV cache would take longer than computing it")
    console.print(f"{run.migrations:,} migrations, {run.gpu_hours:,.2f} GPU-hours")
    for seconds, decision in outcome.decisions:
        console.print(Text(f"{seconds:>7,.0f} s  {decision}"))


def _document(outcome: Outcome) -> dict[str, Any]:
    run = outcome.run
    experiment = outcome.experiment
    return {
        "policy": experiment.pool.spec.router.policy,
        "profile": experiment.profiles["decode"].name,
        "seed": experiment.seed,
        "capacityPerSecond": outcome.capacity,
        "summary": outcome.summary.model_dump(mode="json"),
        "engines": [engine.model_dump(mode="json") for engine in run.engines],
        "handoffShare": run.handoff_share,
        "servedWhole": run.served_whole,
        "migrations": run.migrations,
        "gpuHours": run.gpu_hours,
        "decisions": [{"seconds": seconds, "message": message} for seconds, message in outcome.decisions],
        "warnings": run.warnings,
    }


def _engine_table(run: SimulatedRun) -> Table:
    has_tier = any(engine.offload_hit_ratio is not None for engine in run.engines)
    # With the tier's column, only narrower gaps fit 80 columns.
    table = Table("Engine", box=None, pad_edge=False, collapse_padding=has_tier)
    for heading in (
        "Requests",
        "Busy",
        "Prompt tokens",
        "Cache hits",
        *(["From CPU"] if has_tier else []),
        "Output tokens",
        "Mean KV",
        "Peak KV",
        "Pre-empted",
    ):
        table.add_column(heading.replace(" ", "\n").replace("-", "-\n"), justify="right")
    for engine in run.engines:
        table.add_row(
            engine.name,
            f"{engine.requests:,}",
            f"{engine.busy_share:.0%}",
            f"{engine.computed_tokens:,}",
            "-" if engine.cache_hit_ratio is None else f"{engine.cache_hit_ratio:.0%}",
            *([f"{engine.offload_hit_ratio or 0:.0%}"] if has_tier else []),
            f"{engine.generated_tokens:,}",
            f"{engine.mean_kv_usage:.0%}",
            f"{engine.peak_kv_usage:.0%}",
            f"{engine.preemptions:,}",
        )
    return table
