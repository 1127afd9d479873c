"""Turns the kept capacity results into the table and the plot of docs/results.md, and prints them in full."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from baton_lab.results import format_seconds
from benchmarks.scenarios import BASELINES, ENGINES, SCENARIOS, Scenario

Rows = Mapping[str, Mapping[str, Any]]

_DOCS = Path(__file__).parents[1] / "docs"
_ORDER = (
    "latency",
    "latency, two routers",
    *BASELINES,
    "best baseline",
    "latency, aggregated",
    "best baseline, aggregated",
)


def write_report(results: Mapping[str, Rows]) -> None:
    measured = [(each, results[each.name]) for each in SCENARIOS if "latency" in results.get(each.name, {})]
    page = _DOCS / "results.md"
    before, start, rest = page.read_text().partition("<!-- summary -->\n")
    page.write_text(before + start + "\n".join([*_summary(measured), rest[rest.index("<!-- end -->") :]]))
    print(*_details(measured), sep="\n")
    _plot([(scenario, rows) for scenario, rows in measured if scenario.in_full])


def _summary(measured: list[tuple[Scenario, Rows]]) -> Iterator[str]:
    yield "| Workload | Profile | TTFT, TPOT | `latency` | Best baseline | Ratio | Best aggregated |"
    yield "|---|---|---|--:|--:|--:|--:|"
    for scenario, rows in measured:
        rate, rival = rows["latency"]["rate"], _best(rows, *BASELINES, "best baseline")
        aggregated = _best(rows, "latency, aggregated", "best baseline, aggregated")
        ratio = f"{rate / rival['rate']:.3f}" if rival else "-"
        figures = f"{rate:.1f} | {_named(rival)} | {ratio} | {_named(aggregated)}"
        yield f"| {scenario.title} | `{scenario.profile}` | {scenario.ttft}, {scenario.tpot} | {figures} |"


def _best(rows: Rows, *names: str) -> Mapping[str, Any] | None:
    found = [rows[name] for name in names if name in rows and rows[name]["rate"]]
    return max(found, key=lambda row: row["rate"], default=None)


def _named(row: Mapping[str, Any] | None) -> str:
    return f"{row['rate']:.1f} (`{row['policy']}`)" if row else "-"


def _details(measured: list[tuple[Scenario, Rows]]) -> Iterator[str]:
    for scenario, rows in measured:
        headings = "P:D | Requests/s | p99 TTFT | p99 token gap | Cache hits | Whole"
        yield f"| {scenario.title}, `{scenario.profile}` | {headings} |"
        yield "|---|--:|--:|--:|--:|--:|--:|"
        for name in [name for name in _ORDER if name in rows]:
            if not (row := rows[name])["rate"]:
                yield f"| {name} | - | none | - | - | - | - |"
                continue
            label = name if row["policy"] in name else f"{name} ({row['policy']})"
            label += ", always split" if row["disaggregate"] == "always" else ""
            times = " | ".join(format_seconds(row[key]) for key in ("ttft_p99_seconds", "gap_p99_seconds"))
            shares = f"{row['cache_hit_ratio']:.0%} | {row['whole_share']:.0%}"
            yield f"| {label} | {row['prefill']}:{ENGINES - row['prefill']} | {row['rate']:.1f} | {times} | {shares} |"
        yield ""


def _plot(measured: list[tuple[Scenario, Rows]]) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle(f"Capacity of {ENGINES} H200 engines, in requests per second (simulated)")
    for axes, (scenario, rows) in zip(figure.subplots(2, 2).flat, measured, strict=False):
        names = [name for name in reversed(_ORDER) if name in rows]
        colours = [
            "#bbbbbb" if "aggregated" in name else "#d9730d" if "latency" in name else "#2a6fbb" for name in names
        ]
        axes.bar_label(axes.barh(names, [rows[name]["rate"] for name in names], color=colours), fmt="%.1f", padding=3)
        axes.set(title=scenario.title, xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.hashsalt": "baton", "svg.fonttype": "none"}):
        figure.savefig(_DOCS / "images" / "capacity.svg", metadata={"Date": None})
