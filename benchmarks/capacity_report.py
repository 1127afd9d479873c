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
    before, start_marker, rest = page.read_text().partition("<!-- summary -->\n")
    after = rest[rest.index("<!-- end -->") :]
    table = "".join(f"{line}\n" for line in _summary(measured))
    page.write_text(before + start_marker + table + after)
    print(*_details(measured), sep="\n")
    _plot([(scenario, rows) for scenario, rows in measured if scenario.in_full])


def _summary(measured: list[tuple[Scenario, Rows]]) -> Iterator[str]:
    yield (
        "| Workload | Profile | TTFT, TPOT | `latency` | Best baseline, split | Best baseline, aggregated "
        "| Ratio to split | Ratio to the better |"
    )
    yield "|---|---|---|--:|--:|--:|--:|--:|"
    for scenario, rows in measured:
        rate = rows["latency"]["rate"]
        split = _best(rows, *BASELINES, "best baseline")
        aggregated = _best(rows, "best baseline, aggregated")
        # Until aggregated pools have been measured, the best baseline is not known.
        overall = None
        if "best baseline, aggregated" in rows:
            overall = _best(rows, *BASELINES, "best baseline", "best baseline, aggregated")
        cells = (
            scenario.title,
            f"`{scenario.profile}`",
            f"{scenario.ttft}, {scenario.tpot}",
            f"{rate:.1f}",
            _named(split),
            _named(aggregated),
            _ratio(rate, split),
            _ratio(rate, overall),
        )
        yield f"| {' | '.join(cells)} |"


def _ratio(rate: float, baseline: Mapping[str, Any] | None) -> str:
    return f"{rate / baseline['rate']:.2f}" if baseline else "-"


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
            row = rows[name]
            if not row["rate"]:
                yield f"| {name} | - | none | - | - | - | - |"
                continue
            label = name if row["policy"] in name else f"{name} ({row['policy']})"
            if row["disaggregate"] == "always":
                label += ", always split"
            times = " | ".join(format_seconds(row[key]) for key in ("ttft_p99_seconds", "gap_p99_seconds"))
            shares = f"{row['cache_hit_ratio']:.0%} | {row['whole_share']:.0%}"
            yield f"| {label} | {row['prefill']}:{ENGINES - row['prefill']} | {row['rate']:.1f} | {times} | {shares} |"
        yield ""


def _colour(name: str) -> str:
    if "aggregated" in name:
        return "#bbbbbb"
    return "#d9730d" if "latency" in name else "#2a6fbb"


def _plot(measured: list[tuple[Scenario, Rows]]) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle(f"Capacity of {ENGINES} H200 engines, in requests per second (simulated)")
    for axes, (scenario, rows) in zip(figure.subplots(2, 2).flat, measured, strict=False):
        names = [name for name in reversed(_ORDER) if name in rows]
        bars = axes.barh(names, [rows[name]["rate"] for name in names], color=[_colour(name) for name in names])
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(title=scenario.title, xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.hashsalt": "baton", "svg.fonttype": "none"}):
        figure.savefig(_DOCS / "images" / "capacity.svg", metadata={"Date": None})
