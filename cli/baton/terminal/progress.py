"""Shows the progress of long work on stderr."""

from typing import Self

import rich.progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from baton_lab.measurement import Point
from baton_lab.progress import Progress
from baton_lab.results import format_number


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
        self._finished = 0
        self._failed = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def stage(self, text: str, requests: int | None = None) -> None:
        self._finished = 0
        self._failed = 0
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(text, total=requests, count="")
        if not self._console.is_terminal:
            self._console.print(Text(text if requests is None else f"{text}: {requests:,} requests"))

    def say(self, text: str) -> None:
        """A line that stays when the bar has gone."""
        self._console.print(Text(text))

    def advance(self, finished: int, failed: int) -> None:
        self._finished += finished
        self._failed += failed
        count = f"{self._finished:,} done" + (f", {self._failed:,} failed" if self._failed else "")
        self._bar.update(self._task, completed=self._finished, count=count)

    def point(self, point: Point) -> None:
        if point.summary and not point.error:
            tokens = format_number(point.summary.output_tokens_per_second)
            met = point.summary.attainment
            self._console.print(Text(f"{point.name}: {tokens} output tokens/s, {met:.0%} met the objectives"))
        else:
            self._console.print(Text(f"{point.name}: {point.error}", style="red"))
