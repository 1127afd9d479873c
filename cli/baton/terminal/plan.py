"""Prints a plan."""

from dataclasses import dataclass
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
from baton_lab.planner.cost import Cost
from baton_lab.results import Percentiles, format_seconds


@dataclass(frozen=True)
class Advice:
    """A plan, and what goes with it."""

    plan: Plan
    pool: InferencePool
    cost: Cost | None
    compared_topologies: bool
    earlier_warnings: list[str]  # printed before the search


def first_answer(plan: Plan) -> str:
    return f"First answer, from short runs: {_choice(plan, 'about ')}. The search goes on."


def manifest_text(advice: Advice) -> str:
    plan = advice.plan
    manifest = advice.pool.manifest()
    manifest["spec"]["objectives"] = advice.pool.spec.objectives.model_dump()  # even those that equal today's defaults
    measure = f"goodput with {plan.goal.users:,} users" if plan.goal.users else "capacity"
    comments = [f"# From `baton plan`. Simulated {measure}: {plan.best.rate:,.1f} requests/s."]
    if plan.link:
        comments.append(f"# It assumes {_link_speed(plan):g} GB/s between engines. For RDMA, add spec.engine.rdma.")
    return "\n".join([*comments, to_yaml(manifest)])


def print_advice(advice: Advice, written_to: Path | None, *, as_json: bool) -> None:
    plan = advice.plan
    print_warnings(plan.warnings)
    if as_json:
        print_json(_document(advice))
        return
    console = Console(highlight=False)
    console.print(_table(plan))
    if not all(candidate.in_full for candidate in _worth_showing(plan)):
        console.print("~ is an estimate from short runs, and may be high.")
    console.print("", Text(f"Deploy {_choice(plan)}, simulated.", style="bold"), sep="\n", soft_wrap=True)
    lines = [_verdict(advice), _cost(advice.cost), _link(plan), plan.best.deployment.layout.decode.accuracy]
    for line in filter(None, lines):
        console.print(Text(line), soft_wrap=True)
    click.echo(f"Wrote {written_to}" if written_to else f"\n{manifest_text(advice)}".rstrip())


def _choice(plan: Plan, about: str = "") -> str:
    deployment = plan.best.deployment
    served = f"{about}{plan.best.rate:,.1f} requests/s"
    if plan.goal.users:
        served += f" on time for {plan.goal.users:,} users,"
    return f"{deployment} ({deployment.details}): {served} on {_gpus(deployment.gpus)}"


def _verdict(advice: Advice) -> str | None:
    best = advice.plan.best
    rival = advice.plan.rival
    if not advice.compared_topologies:
        return None
    if not rival:
        if best.deployment.prefill:
            return "Disaggregation pays: no aggregated pool meets the objectives."
        return "Disaggregation does not pay here: no split fits and meets the objectives."
    more_gpus = rival.deployment.gpus - best.deployment.gpus
    if more_gpus > 0 and not advice.plan.goal.gpus:
        margin = f"{rival.deployment} needs {_gpus(more_gpus)} more"
    elif best.rate >= rival.rate:
        margin = f"this serves {best.rate / rival.rate - 1:.0%} more than {rival.deployment}"
    else:
        gain = rival.rate / best.rate - 1
        margin = f"{rival.deployment} serves only {gain:.0%} more, which is within the search's error"
    return f"Disaggregation {'pays' if best.deployment.prefill else 'does not pay here'}: {margin}."


def _cost(cost: Cost | None) -> str | None:
    if not cost:
        return None
    return (
        f"At that load it costs {cost.per_hour:,.2f} an hour: {_amount(cost.per_million_output_tokens)} for a million "
        f"output tokens, or {_amount(cost.per_million_tokens)} for a million tokens in and out."
    )


def _amount(money: float) -> str:
    return f"{money:,.2f}" if money >= 1 else f"{money:.3g}"


def _link_speed(plan: Plan) -> float:
    return plan.best.deployment.layout.decode.link_gigabytes_per_second


def _link(plan: Plan) -> str:
    assumed = f"The KV cache is assumed to move at {_link_speed(plan):g} GB/s into each engine."
    link = plan.link
    if not link:
        return f"{assumed} An aggregated pool moves none, so no slower link changes this advice."
    if link.changes_at is None:
        return f"{assumed} This advice holds even at {link.holds_at:g} GB/s."
    return (
        f"{assumed} This advice holds down to {link.holds_at:g} GB/s, and not at {link.changes_at:g}. "
        "Without RDMA, expect 0.5 to 1.8."
    )


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _document(advice: Advice) -> dict[str, Any]:
    plan = advice.plan
    return {
        "best": _candidate_document(plan.best, plan),
        "rival": plan.rival and _candidate_document(plan.rival, plan),
        "verdict": _verdict(advice),
        "cost": advice.cost and advice.cost.model_dump(),
        "link": {
            "assumedGigabytesPerSecond": _link_speed(plan),
            "holdsAtGigabytesPerSecond": plan.link and plan.link.holds_at,
            "changesAtGigabytesPerSecond": plan.link and plan.link.changes_at,
        },
        "accuracy": plan.best.deployment.layout.decode.accuracy,
        "warnings": [*advice.earlier_warnings, *plan.warnings],
        "candidates": [_candidate_document(candidate, plan) for candidate in plan.candidates],
        "pool": advice.pool.manifest(),
    }


def _candidate_document(candidate: Candidate, plan: Plan) -> dict[str, Any]:
    deployment = candidate.deployment
    layout = deployment.layout
    users = plan.goal.users
    return {
        "profile": layout.decode.name,
        "prefillProfile": layout.prefill and layout.prefill.name,
        "topology": layout.topology,
        "prefill": deployment.prefill,
        "decode": deployment.decode,
        "gpus": deployment.gpus,
        "kvOffload": deployment.kv_offload,
        "confirmed": candidate.in_full,
        "capacityPerSecond": None if candidate.below or users else candidate.rate,
        "capacityBelowPerSecond": candidate.below,
        "goodputPerSecond": candidate.rate if users else None,
        "handoffShare": candidate.handoff_share,
        "summary": candidate.summary and candidate.summary.model_dump(mode="json"),
    }


def _table(plan: Plan) -> Table:
    users = plan.goal.users
    table = Table("Engines", box=None, pad_edge=False)
    measures = ("Goodput\nreq/s", "On\ntime") if users else ("Capacity\nreq/s",)
    for heading in ("GPUs", *measures, "Handed\noff", f"TTFT\n{_ttft_figure(plan)}", "TPOT\np90", "Token gap\np99"):
        table.add_column(heading, justify="right")
    groups: dict[str, list[Candidate]] = {}
    for candidate in _worth_showing(plan):
        groups.setdefault(candidate.deployment.details, []).append(candidate)
    for details, candidates in groups.items():
        if len(groups) > 1:
            table.add_row(Text(details.replace(", ", ",\n"), style="italic"))
        for candidate in candidates:
            deployment = candidate.deployment
            name = f"  {deployment}" if len(groups) > 1 else str(deployment)
            style = "bold" if candidate is plan.best else None
            table.add_row(name, str(deployment.gpus), *_figures(candidate, plan), style=style)
    return table


def _worth_showing(plan: Plan) -> list[Candidate]:
    """A search for the fewest GPUs passes through many sizes."""
    sizes = {finalist.deployment.gpus for finalist in (plan.best, plan.rival) if finalist}
    return [each for each in plan.candidates if plan.goal.gpus or each.in_full or each.deployment.gpus in sizes]


def _ttft_figure(plan: Plan) -> str:
    return "max" if plan.goal.users else "p90"


def _figures(candidate: Candidate, plan: Plan) -> list[str]:
    def percentile(times: Percentiles | None, name: str) -> str:
        return format_seconds(getattr(times, name) if times else None)

    mark = "" if candidate.in_full else "~"
    summary = candidate.summary
    if not summary:
        return [f"< {mark}{candidate.below:,.1f}" if candidate.below else "none"]
    return [
        f"{mark}{candidate.rate:,.1f}",
        *([f"{summary.attainment:.0%}"] if plan.goal.users else []),
        f"{candidate.handoff_share:.0%}",
        percentile(summary.ttft_seconds, _ttft_figure(plan)),
        percentile(summary.tpot_seconds, "p90"),
        percentile(summary.gap_seconds, "p99"),
    ]
