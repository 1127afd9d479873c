"""Runs the simulator with a progress bar, and prints what it found."""

import json
from dataclasses import dataclass, field
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.measuring import TerminalProgress
from baton.summary import summary_view
from baton_core.errors import BatonError
from baton_core.pool import InferencePool
from baton_core.timing import Profile
from baton_lab.autoscaled import AutoscalingController
from baton_lab.results import Summary, summarize
from baton_lab.simulator import SimulatedRun, capacity, simulate
from baton_lab.workloads import Request


@dataclass
class Outcome:
    experiment: "Experiment"
    run: SimulatedRun
    summary: Summary
    capacity: float | None = None
    decisions: list[tuple[float, str]] = field(default_factory=list)


@dataclass
class Experiment:
    pool: InferencePool
    requests: list[Request]
    profile: Profile
    seed: int

    def play(self, startup_seconds: float | None) -> Outcome:
        controller = AutoscalingController(self.pool.spec) if self.pool.spec.autoscaling else None
        with TerminalProgress() as progress:
            progress.stage("Simulating", len(self.requests))
            run = simulate(
                self.pool,
                self.requests,
                self.profile,
                seed=self.seed,
                controller=controller,
                startup_seconds=startup_seconds,
                on_progress=lambda ended: progress.advance(ended, 0),
            )
        summary = summarize(run.records, self.pool.spec.objectives, run.gaps)
        return Outcome(self, run, summary, decisions=controller.decisions if controller else [])

    def find_capacity(self) -> Outcome:
        with TerminalProgress() as progress:
            found = capacity(
                self.pool,
                self.requests,
                self.profile,
                seed=self.seed,
                on_attempt=lambda rate: progress.stage(f"Trying {rate:.3g} requests/s"),
            )
        if not found:
            raise BatonError("the pool meets the objectives at no rate; run without --capacity to see what it misses")
        if self.pool.spec.autoscaling:
            found.run.warnings.append("This is the capacity of the pool's starting size, without autoscaling.")
        return Outcome(self, found.run, found.summary, found.rate)


def print_outcome(outcome: Outcome, as_json: bool) -> None:
    run, experiment = outcome.run, outcome.experiment
    for warning in run.warnings:
        Console(stderr=True).print(Text(warning, style="yellow"))
    if as_json:
        click.echo(json.dumps(_document(outcome), indent=2))
        return
    console = Console(highlight=False)
    policy, profile = experiment.pool.spec.router.policy, experiment.profile.name
    console.print(Text(f"Simulated with the {policy} policy and the {profile} profile\n", style="bold"))
    if outcome.capacity:
        console.print(f"[bold]Capacity[/]    {outcome.capacity:,.2f} requests/s")
    console.print(summary_view(outcome.summary), "", _engine_table(run), "")
    if run.served_whole:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in run.served_whole.most_common())
        console.print(f"Served whole: {reasons}")
    console.print(f"{run.migrations:,} migrations, {run.gpu_hours:,.2f} GPU-hours")
    for seconds, decision in outcome.decisions:
        console.print(Text(f"{seconds:>7,.0f} s  {decision}"))


def _document(outcome: Outcome) -> dict[str, Any]:
    run, experiment = outcome.run, outcome.experiment
    return {
        "formatVersion": 1,
        "policy": experiment.pool.spec.router.policy,
        "profile": experiment.profile.name,
        "seed": experiment.seed,
        "capacityPerSecond": outcome.capacity,
        "summary": outcome.summary.model_dump(mode="json"),
        "engines": [engine.model_dump(mode="json") for engine in run.engines],
        "servedWhole": run.served_whole,
        "migrations": run.migrations,
        "gpuHours": run.gpu_hours,
        "decisions": [{"seconds": seconds, "message": message} for seconds, message in outcome.decisions],
    }


def _engine_table(run: SimulatedRun) -> Table:
    table = Table("Engine", box=None, pad_edge=False)
    for heading in (
        "Requests",
        "Busy",
        "Prompt tokens",
        "Cache hits",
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
            f"{engine.generated_tokens:,}",
            f"{engine.mean_kv_share:.0%}",
            f"{engine.peak_kv_share:.0%}",
            f"{engine.preemptions:,}",
        )
    return table
