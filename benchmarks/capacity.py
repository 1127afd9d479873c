"""The capacity of each scheduling policy on 8 simulated engines.

    python -m benchmarks.capacity TRACES_FOLDER

Finished rows are kept in benchmarks/results/capacity.json, so a stopped run carries on where it was. Delete that file,
or pass --redo, to measure again. The table and the plot in docs/results.md are rewritten at the end.
"""

import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from baton_lab.simulator import Capacity, capacity
from baton_lab.timing import load_profile
from benchmarks.capacity_report import write_report
from benchmarks.scenarios import BASELINES, CONDITIONAL_BASELINES, ENGINES, SCENARIOS, Scenario

RESULTS = Path(__file__).with_name("results") / "capacity.json"
_TOLERANCE = 0.015


class Contender(NamedTuple):
    """What one row of the results measures: the best of these policies."""

    name: str
    policies: tuple[str, ...]
    aggregated: bool = False
    routers: int = 1


def contenders(scenario: Scenario) -> Iterator[Contender]:
    yield Contender("latency", ("latency",))
    if scenario.in_full:
        for policy in BASELINES:
            yield Contender(policy, (policy,))
        yield Contender("latency, aggregated", ("latency",), aggregated=True)
        yield Contender("best baseline, aggregated", BASELINES, aggregated=True)
    else:
        yield Contender("best baseline", BASELINES)
    if scenario.name == "mooncake":
        yield Contender("latency, two routers", ("latency",), routers=2)


def measure(scenario: Scenario, contender: Contender, traces: Path, half: int, guess: float | None) -> dict[str, Any]:
    """The best policy at its best split, which is found by moving engines between the roles while that helps.

    A baseline is tried with and without its conditional disaggregation, if it has any.
    """
    requests = scenario.requests(traces, half)
    profile = load_profile(scenario.profile)
    best: Capacity | None = None
    likely_prefill = scenario.latency_prefill if contender.policies == ("latency",) else scenario.baseline_prefill
    row: dict[str, Any] = {"rate": 0, "prefill": 0 if contender.aggregated else likely_prefill}

    def improves(policy: str, prefill: int, mode: str) -> bool:
        nonlocal best, row
        pool = scenario.pool(prefill, policy=policy, disaggregate=mode, replicas=contender.routers)
        at_least = best.rate * (1 + _TOLERANCE) if best else None
        found = capacity(pool, requests, profile, at_least=at_least, guess=guess, tolerance=_TOLERANCE)
        if not found:
            return False
        best = found
        row = {"policy": policy, "prefill": prefill, "disaggregate": mode, **_figures(found)}
        return True

    def climb(policy: str, mode: str) -> None:
        start = row["prefill"]
        improves(policy, start, mode)
        for direction in (range(start + 1, ENGINES), range(start - 1, 0, -1)):
            for prefill in direction:
                if not improves(policy, prefill, mode) and best:
                    break

    for policy in contender.policies:
        if contender.aggregated:
            improves(policy, 0, "auto")
            continue
        climb(policy, "auto")
        if policy in CONDITIONAL_BASELINES:
            climb(policy, "always")
    return row


def _figures(found: Capacity) -> dict[str, float]:
    summary = found.summary
    assert summary.ttft_seconds
    assert summary.gap_seconds
    figures = {
        "rate": found.rate,
        "attainment": summary.attainment,
        "ttft_p99_seconds": summary.ttft_seconds.p99,
        "ttft_max_seconds": summary.ttft_seconds.max,
        "gap_p99_seconds": summary.gap_seconds.p99,
        "cache_hit_ratio": summary.cache_hit_ratio or 0,
        "whole_share": found.run.served_whole.total() / summary.requests,
    }
    return {name: round(value, 4) for name, value in figures.items()}


def _read(path: Path) -> dict[str, dict[str, dict[str, Any]]]:
    return dict(json.loads(path.read_text())["scenarios"]) if path.exists() else {}


def _keep(scenario: Scenario, contender: Contender, row: dict[str, Any]) -> None:
    results = _read(RESULTS)
    results.setdefault(scenario.name, {})[contender.name] = row
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({"formatVersion": 1, "scenarios": results}, indent=1) + "\n")


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--scenario", "names", multiple=True, type=click.Choice([each.name for each in SCENARIOS]))
@click.option("--row", "wanted", multiple=True, help="Only the rows with these names.")
@click.option("--redo", is_flag=True, help="Measure rows again although they are kept.")
@click.option("--first-half", is_flag=True, help="Use the halves that are for tuning, and keep nothing.")
def main(traces: Path, names: tuple[str, ...], wanted: tuple[str, ...], redo: bool, first_half: bool) -> None:
    gc.set_threshold(200_000)  # the collector would otherwise walk the trace again and again
    half = 0 if first_half else 1
    for scenario in SCENARIOS:
        if names and scenario.name not in names:
            continue
        for contender in contenders(scenario):
            kept = _read(RESULTS).get(scenario.name, {})
            if wanted and contender.name not in wanted:
                continue
            if contender.name in kept and not (redo or first_half):
                continue
            guess = max((row["rate"] for row in kept.values()), default=None)
            row = measure(scenario, contender, traces, half, guess)
            click.echo(f"{scenario.name}, {contender.name}: {row}", err=True)
            if not first_half:
                _keep(scenario, contender, row)
    write_report(_read(RESULTS))


if __name__ == "__main__":
    main()
