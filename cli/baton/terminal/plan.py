"""Prints a plan."""

from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.terminal.printing import print_json, print_warnings
from baton_core.documents import to_yaml
from baton_core.pool.spec import InferencePool
from baton_lab.planner import Candidate, Plan
from baton_lab.results import Percentiles, format_seconds


def manifest_text(plan: Plan, pool: InferencePool) -> str:
    manifest = pool.manifest()
    manifest["spec"]["objectives"] = pool.spec.objectives.model_dump()  # even those that equal today's defaults
    measure = f"goodput with {plan.users:,} users" if plan.users else "capacity"
    return f"# From `baton plan`. Simulated {measure}: {plan.best.rate:,.1f} requests/s.\n{to_yaml(manifest)}"


def print_plan(plan: Plan, pool: InferencePool, written_to: Path | None, *, compared: bool, as_json: bool) -> None:
    verdict = _verdict(plan) if compared else None
    warnings = list(plan.best.warnings)
    print_warnings(warnings)
    if as_json:
        document = {
            "best": _document(plan.best, plan),
            "rival": plan.rival and _document(plan.rival, plan),
            "verdict": verdict,
            "warnings": warnings,
            "candidates": [_document(candidate, plan) for candidate in plan.candidates],
            "pool": pool.manifest(),
        }
        print_json(document)
        return
    best = plan.best
    console = Console(highlight=False)
    console.print(_table(plan), "")
    served = f"{best.rate:,.1f} requests/s" + (f" on time for {plan.users:,} users," if plan.users else "")
    headline = f"Deploy {best} ({best.profile.name}): {served} on {_gpus(best.gpus)}, simulated."
    console.print(Text(headline, style="bold"), soft_wrap=True)
    if verdict:
        console.print(Text(verdict), soft_wrap=True)
    click.echo(f"Wrote {written_to}" if written_to else f"\n{manifest_text(plan, pool)}".rstrip())


def _verdict(plan: Plan) -> str:
    best = plan.best
    rival = plan.rival
    if not rival:
        if best.prefill:
            return "Disaggregation pays: no aggregated pool meets the objectives."
        return "Disaggregation does not pay here: no split fits and meets the objectives."
    if rival.gpus > best.gpus:
        margin = f"{rival} needs {_gpus(rival.gpus - best.gpus)} more"
    elif best.rate >= rival.rate:
        margin = f"this serves {best.rate / rival.rate - 1:.0%} more than {rival}"
    else:
        margin = f"{rival} serves only {rival.rate / best.rate - 1:.0%} more, which is within the search's error"
    return f"Disaggregation {'pays' if best.prefill else 'does not pay here'}: {margin}."


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _document(candidate: Candidate, plan: Plan) -> dict[str, Any]:
    return {
        "profile": candidate.profile.name,
        "topology": candidate.topology,
        "prefill": candidate.prefill,
        "decode": candidate.decode,
        "gpus": candidate.gpus,
        "capacityPerSecond": None if candidate.below or plan.users else candidate.rate,
        "capacityBelowPerSecond": candidate.below,
        "goodputPerSecond": candidate.rate if plan.users else None,
        "handoffShare": candidate.handoff_share,
        "summary": candidate.summary and candidate.summary.model_dump(mode="json"),
    }


def _table(plan: Plan) -> Table:
    def percentile(times: Percentiles | None, name: str) -> str:
        return format_seconds(getattr(times, name) if times else None)

    table = Table("Engines", box=None, pad_edge=False)
    measures = ("Goodput\nreq/s", "On\ntime") if plan.users else ("Capacity\nreq/s",)
    ttft_figure = "max" if plan.users else "p90"
    for heading in ("GPUs", *measures, "Handed\noff", f"TTFT\n{ttft_figure}", "TPOT\np90", "Token gap\np99"):
        table.add_column(heading, justify="right")
    several = len({candidate.profile for candidate in plan.candidates}) > 1
    shown_profile = None
    for candidate in plan.candidates:
        if several and candidate.profile != shown_profile:
            shown_profile = candidate.profile
            table.add_row(Text(candidate.profile.name, style="italic"))
        figures = [f"< {candidate.below:,.1f}" if candidate.below else "none"]
        summary = candidate.summary
        if summary:
            figures = [f"{candidate.rate:,.1f}"]
            if plan.users:
                figures.append(f"{summary.attainment:.0%}")
            figures += [
                f"{candidate.handoff_share:.0%}",
                percentile(summary.ttft_seconds, ttft_figure),
                percentile(summary.tpot_seconds, "p90"),
                percentile(summary.gap_seconds, "p99"),
            ]
        table.add_row(str(candidate), str(candidate.gpus), *figures, style="bold" if candidate is plan.best else None)
    return table
