"""`baton status`: reads a pool twice, or again and again, and shows its load."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from baton.diagnosis.bottleneck import find_bottleneck
from baton.diagnosis.fleet import Caller, Fleet, read_fleet
from baton.diagnosis.load import PoolLoad, pool_load
from baton.diagnosis.sites import Site
from baton.diagnosis.views import status_document, status_view
from baton.terminal.printing import print_json
from baton_core.errors import BatonError

_WINDOW_SECONDS = 60


async def show_once(site: Site, interval_seconds: float, *, as_json: bool) -> bool:
    """Returns whether any engine is ready."""
    with Console(stderr=True).status("Measuring"):
        async with aclosing(_follow(site, interval_seconds)) as loads:
            load = await anext(loads)
    if isinstance(load, BatonError):
        raise load
    verdict = find_bottleneck(load)
    if as_json:
        print_json(status_document(site.title, load, verdict))
    else:
        Console(highlight=False).print(status_view(site.title, load, verdict))
    return verdict.bottleneck != "engines"


async def keep_showing(site: Site, interval_seconds: float, *, as_json: bool) -> None:
    """On a terminal each reading replaces the last. Elsewhere, and as JSON, it follows it."""
    console = Console(highlight=False)
    async with aclosing(_follow(site, interval_seconds)) as loads:
        if console.is_terminal and not as_json:
            await _redraw(site, loads, console)
            return
        async for load in loads:
            if isinstance(load, BatonError):
                Console(stderr=True).print(Text(str(load), style="red"))
            elif as_json:
                print_json(status_document(site.title, load, find_bottleneck(load)), one_line=True)
            else:
                console.print(status_view(site.title, load, find_bottleneck(load)))


async def _redraw(site: Site, loads: AsyncGenerator[PoolLoad | BatonError], console: Console) -> None:
    with Live(Spinner("dots", "Measuring"), console=console) as live:
        async for load in loads:
            if isinstance(load, BatonError):
                live.update(Text(str(load), style="red"))
            else:
                live.update(status_view(site.title, load, find_bottleneck(load), live=True))


async def _follow(site: Site, interval_seconds: float) -> AsyncGenerator[PoolLoad | BatonError]:
    """The pool's load after each interval, with means over the last minute at most.

    Only the first reading's error is raised. Later ones are yielded, since routers come and go while one watches.
    """
    caller = Caller(site)
    async with caller.http:
        readings: deque[Fleet] = deque([await read_fleet(caller)])
        while True:
            await asyncio.sleep(interval_seconds)
            try:
                now = await read_fleet(caller)
            except BatonError as error:
                yield error
                continue
            while len(readings) > 1 and now.at - readings[0].at > _WINDOW_SECONDS:
                readings.popleft()
            yield pool_load(readings[0], now)
            # A large pool's pages run to megabytes, so only a few readings are kept.
            if now.at - readings[-1].at >= _WINDOW_SECONDS / 4:
                readings.append(now)
