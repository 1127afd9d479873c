"""The capacity of each scheduling policy on 8 simulated engines.

    python -m benchmarks.capacity TRACES_FOLDER

Finished rows are kept in benchmarks/results/capacity.json, so a stopped run carries on where it was. Delete that file,
or pass --redo, to measure again. The table and the plot in docs/results.md are rewritten at the end.
"""

import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from baton_lab.simulator import Capacity, capacity
from baton_lab.timing import load_profile
from benchmarks.capacity_report import write_report
from benchmarks.scenarios import BASELINES, ENGINES, SCENARIOS, Scenario

RESULTS = Path(__file__).with_name("results") / "capacity.json"
_TOLERANCE = 0.015
_CONDITIONAL = ("load", "sticky", "kv-cost")


def rows(scenario: Scenario) -> Iterator[tuple[str, tuple[str, ...], bool, int]]:
    """Each row's name, the policies of which it shows the best, whether it is aggregated, and its routers."""
    yield "latency", ("latency",), False, 1
    if scenario.in_full:
        yield from ((policy, (policy,), False, 1) for policy in BASELINES)
        yield "latency, aggregated", ("latency",), True, 1
        yield "best baseline, aggregated", BASELINES, True, 1
    else:
        yield "best baseline", BASELINES, False, 1
    if scenario.name == "mooncake":
        yield "latency, two routers", ("latency",), False, 2


def measure(
    scenario: Scenario,
    traces: Path,
    half: int,
    policies: tuple[str, ...],
    aggregated: bool,
    routers: int,
    guess: float | None,
) -> dict[str, Any]:
    """The best policy at its best split, which is found by moving engines between the roles while that helps.

    A baseline is tried with and without its conditional disaggregation, if it has any.
    """
    requests, profile = scenario.requests(traces, half), load_profile(scenario.profile)
    best: Capacity | None = None
    likely_prefill = scenario.latency_prefill if policies == ("latency",) else scenario.baseline_prefill
    row: dict[str, Any] = {"rate": 0, "prefill": 0 if aggregated else likely_prefill}

    def improves(policy: str, prefill: int, mode: str) -> bool:
        nonlocal best, row
        pool = scenario.pool(prefill, policy=policy, disaggregate=mode, replicas=routers)
        at_least = best.rate * (1 + _TOLERANCE) if best else None
        if found := capacity(pool, requests, profile, at_least=at_least, guess=guess, tolerance=_TOLERANCE):
            best, row = found, {"policy": policy, "prefill": prefill, "disaggregate": mode, **_figures(found)}
        return bool(found)

    def climb(policy: str, mode: str) -> None:
        start = row["prefill"]
        improves(policy, start, mode)
        for direction in (range(start + 1, ENGINES), range(start - 1, 0, -1)):
            for prefill in direction:
                if not improves(policy, prefill, mode) and best:
                    break

    for policy in policies:
        if aggregated:
            improves(policy, 0, "auto")
        else:
            for mode in ("auto", "always") if policy in _CONDITIONAL else ("auto",):
                climb(policy, mode)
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


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--scenario", "names", multiple=True, type=click.Choice([each.name for each in SCENARIOS]))
@click.option("--row", "wanted", multiple=True, help="Only the rows with these names.")
@click.option("--redo", is_flag=True, help="Measure rows again although they are kept.")
@click.option("--first-half", is_flag=True, help="Use the halves that are for tuning, and keep nothing.")
def main(traces: Path, names: tuple[str, ...], wanted: tuple[str, ...], redo: bool, first_half: bool) -> None:
    gc.set_threshold(200_000)  # the collector would otherwise walk the trace again and again
    for scenario in [each for each in SCENARIOS if not names or each.name in names]:
        for name, policies, aggregated, routers in rows(scenario):
            kept = name in _read(RESULTS).get(scenario.name, {}) and not (redo or first_half)
            if kept or (wanted and name not in wanted):
                continue
            guess = max((row["rate"] for row in _read(RESULTS).get(scenario.name, {}).values()), default=None)
            row = measure(scenario, traces, 0 if first_half else 1, policies, aggregated, routers, guess)
            click.echo(f"{scenario.name}, {name}: {row}", err=True)
            if not first_half:
                results = _read(RESULTS)
                results.setdefault(scenario.name, {})[name] = row
                RESULTS.parent.mkdir(exist_ok=True)
                RESULTS.write_text(json.dumps({"formatVersion": 1, "scenarios": results}, indent=1) + "\n")
    write_report(_read(RESULTS))


if __name__ == "__main__":
    main()
