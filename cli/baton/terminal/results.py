"""Prints what `baton bench` and `baton sweep` measured."""

import itertools
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from baton.terminal.printing import print_json, print_warnings
from baton.terminal.summary import error_lines, summary_view
from baton_lab.measurement import Point, Results, describe
from baton_lab.report.files import REPORT
from baton_lab.results import Percentiles, Summary, format_number


def show_results(
    results: Results, folder: Path, *, as_json: bool, stopped_by: signal.Signals | None, fail_on_error: bool
) -> None:
    """Prints them, and exits with the status that they call for."""
    if as_json:
        print_json(results.model_dump(mode="json"))
    elif results.points:
        _print_tables(results)
    print_warnings(_warnings(results.points))
    if (folder / REPORT).exists():
        prefix = "Stopped. " if stopped_by else ""
        click.echo(f"{prefix}Report: {folder / REPORT}", err=True)
    if stopped_by:
        sys.exit(128 + stopped_by)
    if any(point.error for point in results.points):
        sys.exit(1)
    if fail_on_error and any(point.summary and point.summary.failed for point in results.points):
        sys.exit(1)


def _warnings(points: tuple[Point, ...]) -> Iterator[str]:
    """Each is given once, since one may hold for hundreds of a sweep's points."""
    names: dict[str, list[str]] = {}
    for point in points:
        for warning in point.warnings:
            names.setdefault(warning, []).append(point.name)
    for warning, (first, *others) in names.items():
        yield f"{first} (and {len(others):,} more): {warning}" if others else f"{first}: {warning}"


def _print_tables(results: Results) -> None:
    console = Console(highlight=False)
    first = results.points[0]
    if len(results.points) == 1 and first.summary:
        console.print("", summary_view(first.summary))
    else:
        console.print("", *_table(results.points), sep="\n", soft_wrap=True)
    if results.simulated:
        console.print("These figures are simulated.")


def _table(points: tuple[Point, ...]) -> Iterator[Text]:
    """Laid out here because a rich table has no rows that span it, which long settings and errors need."""
    per_gpu = any(point.gpus for point in points)
    headings = [
        ["", "", "", "Goodput", "Output", "TTFT ms", "TPOT ms", "E2E s"],
        ["Load", "Failed", "Met", "req/s", "tok/s/GPU" if per_gpu else "tok/s", *["p50/p99"] * 3],
    ]
    rows = [[point.load, *_figures(point.summary, point.gpus)] for point in points]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*headings, *rows, fillvalue="")]

    def line(row: list[str]) -> str:
        return "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False))

    yield from (Text(line(row), style="bold") for row in headings)
    shown = ""
    for point, row in zip(points, rows, strict=True):
        settings = describe(point.deployment | point.traffic)
        if settings != shown:
            shown = settings
            yield Text(settings, style="cyan")
        yield Text(line(row))
        if point.summary:
            yield from error_lines(point.summary)
        else:
            yield Text(f"Failed: {point.error}", style="red")


def _figures(summary: Summary | None, gpus: int | None) -> list[str]:
    if summary is None:
        return []

    def pair(times: Percentiles | None, scale: float) -> str:
        return f"{format_number(times.p50 * scale)}/{format_number(times.p99 * scale)}" if times else "-"

    return [
        f"{summary.failed:,}",
        f"{summary.attainment:.0%}",
        format_number(summary.goodput_per_second),
        format_number(summary.output_tokens_per_second / (gpus or 1)),
        pair(summary.ttft_seconds, 1000),
        pair(summary.tpot_seconds, 1000),
        pair(summary.e2e_seconds, 1),
    ]
