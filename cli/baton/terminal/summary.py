"""A run's summary, for the terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from baton_core.schema import format_duration
from baton_lab.results import Summary, format_seconds

_ERRORS_SHOWN = 5


def summary_view(summary: Summary) -> RenderableType:
    latencies: list[RenderableType] = ["", _latencies(summary)] if summary.e2e_seconds else []
    return Group(_totals(summary), *latencies, *error_lines(summary))


def error_lines(summary: Summary) -> list[Text]:
    errors = list(summary.errors.items())
    lines = [f"{count:,} failed: {error}" for error, count in errors[:_ERRORS_SHOWN]]
    rest = sum(count for _, count in errors[_ERRORS_SHOWN:])
    if rest:
        lines.append(f"{rest:,} failed for other reasons")
    return [Text(line, style="red") for line in lines]


def _totals(summary: Summary) -> Table:
    ttft = format_duration(summary.objectives.ttft)
    tpot = format_duration(summary.objectives.tpot)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row(
        "Requests", f"{summary.requests:,} in {format_seconds(summary.duration_seconds)}, {summary.failed:,} failed"
    )
    table.add_row("Attainment", f"{summary.attainment:.1%} met TTFT {ttft} and TPOT {tpot}")
    table.add_row("Goodput", f"{summary.goodput_per_second:,.2f} of {summary.requests_per_second:,.2f} requests/s")
    table.add_row("Tokens/s", f"{summary.input_tokens_per_second:,.0f} in, {summary.output_tokens_per_second:,.0f} out")
    if summary.cache_hit_ratio is not None:
        table.add_row("Cache hits", f"{summary.cache_hit_ratio:.1%} of prompt tokens")
    return table


def _latencies(summary: Summary) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(style="bold")
    for heading in ("mean", "p50", "p90", "p99", "max"):
        table.add_column(heading, justify="right")
    rows = {
        "TTFT": summary.ttft_seconds,
        "TPOT": summary.tpot_seconds,
        "Token gap": summary.gap_seconds,
        "End to end": summary.e2e_seconds,
    }
    for name, figures in rows.items():
        if figures:
            table.add_row(name, *map(format_seconds, figures.model_dump().values()))
    return table
