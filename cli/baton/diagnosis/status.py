"""Reads a pool again and again, for `baton status`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

from baton.diagnosis.fleet import Caller, Fleet, read_fleet
from baton.diagnosis.load import PoolLoad, pool_load
from baton.diagnosis.sites import Site
from baton_core.errors import BatonError

_WINDOW_SECONDS = 60


async def follow(site: Site, interval_seconds: float) -> AsyncGenerator[PoolLoad | BatonError]:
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
