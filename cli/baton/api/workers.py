"""Runs many requests a few at a time, behind a progress bar."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_Item = TypeVar("_Item")


async def run_concurrently(
    items: Iterable[_Item], work: Callable[[_Item], Awaitable[bool]], *, total: int, concurrency: int, progress: bool
) -> None:
    """Takes an item only when a worker is free. `work` says whether it succeeded; if it raises, all work stops."""
    remaining = iter(items)
    failed = 0
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("[red]{task.description}"),
        console=console,
        redirect_stdout=False,
        disable=not (progress and (console.is_terminal or console.is_jupyter)),
    )
    row = bar.add_task("", total=total)

    async def worker() -> None:
        nonlocal failed
        for item in remaining:
            if not await work(item):
                failed += 1
                bar.update(row, description=f"{failed} failed")
            bar.advance(row)

    with bar:
        workers = [asyncio.create_task(worker()) for _ in range(min(total, concurrency))]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
