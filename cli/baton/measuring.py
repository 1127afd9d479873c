"""What `baton bench` and `baton sweep` share in the terminal: progress, Ctrl-C, the table and the exit code."""

import asyncio
import itertools
import signal
import sys
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, Self

import click
import rich.progress
import uvloop
from rich.console import Console
from rich.table import Column
from rich.text import Text

from baton.summary import error_lines, summary_view
from baton_lab.measurement import Point, Results, describe
from baton_lab.progress import Progress
from baton_lab.report.files import REPORT
from baton_lab.report.page import format_number
from baton_lab.results import Percentiles, Summary

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class TerminalProgress(Progress):
    """A bar on a terminal, and a line for each stage in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=3, no_wrap=True)),
            rich.progress.BarColumn(None, table_column=Column(ratio=1)),
            rich.progress.TextColumn("{task.fields[count]}"),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=2,  # drawing competes with the load generator
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, count="")
        self._finished = self._failed = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def stage(self, text: str, requests: int | None = None) -> None:
        self._finished = self._failed = 0
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(text, total=requests, count="")
        if not self._console.is_terminal:
            self._console.print(Text(text if requests is None else f"{text}: {requests:,} requests"))

    def advance(self, finished: int, failed: int) -> None:
        self._finished += finished
        self._failed += failed
        count = f"{self._finished:,} done" + (f", {self._failed:,} failed" if self._failed else "")
        self._bar.update(self._task, completed=self._finished, count=count)

    def point(self, point: Point) -> None:
        if point.summary and not point.error:
            tokens, met = format_number(point.summary.output_tokens_per_second), point.summary.attainment
            self._console.print(Text(f"{point.name}: {tokens} output tokens/s, {met:.0%} met the objectives"))
        else:
            self._console.print(Text(f"{point.name}: {point.error}", style="red"))


def run_until_stopped(work: Coroutine[Any, Any, None]) -> signal.Signals | None:
    """A signal cancels the work, once: a second Ctrl-C must not cut short a teardown that frees GPUs."""

    async def guarded() -> signal.Signals | None:
        task = asyncio.create_task(work)
        received: list[signal.Signals] = []

        def stop(number: signal.Signals) -> None:
            if not received:
                task.cancel()
            received.append(number)

        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        try:
            await task
        except asyncio.CancelledError:
            return received[0]
        return None

    return uvloop.run(guarded())


def show_results(
    results: Results, folder: Path, *, as_json: bool, stopped_by: signal.Signals | None, fail_on_error: bool
) -> None:
    """Prints them, and exits with the code that they call for."""
    if as_json:
        click.echo(results.model_dump_json(indent=2))
    elif results.points:
        _print_tables(results)
    notes = Console(stderr=True, soft_wrap=True)
    for point in results.points:
        for warning in point.warnings:
            notes.print(Text(f"Warning ({point.name}): {warning}", style="yellow"))
    if (folder / REPORT).exists():
        notes.print(Text(f"{'Stopped. ' * bool(stopped_by)}Report: {folder / REPORT}"))
    if stopped_by:
        sys.exit(128 + stopped_by)
    if any(point.error or (fail_on_error and point.summary and point.summary.failed) for point in results.points):
        sys.exit(1)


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
    rows = [[point.load, *(_figures(point.summary, point.gpus) if point.summary else ())] for point in points]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*headings, *rows, fillvalue="")]

    def line(row: list[str]) -> str:
        return "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False))

    yield from (Text(line(row), style="bold") for row in headings)
    shown = ""
    for point, row in zip(points, rows, strict=True):
        if (settings := describe(point.deployment | point.traffic)) != shown:
            yield Text(shown := settings, style="cyan")
        yield Text(line(row))
        yield from error_lines(point.summary) if point.summary else [Text(f"Failed: {point.error}", style="red")]


def _figures(summary: Summary, gpus: int | None) -> list[str]:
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
