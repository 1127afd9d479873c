"""Tasks that run beside the requests for as long as the router does."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

RESTART_SECONDS = 0.25
_REPEAT_LOG_SECONDS = 30.0


class BackgroundTask:
    """Runs `work` again each time that it returns or raises, until `cancel`. The work must wait for something."""

    def __init__(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        self.failures = 0  # in a row
        self._name = name
        self._work = work
        self._logged_error = ""
        self._logged_at = -math.inf
        self.task = asyncio.create_task(self._run(), name=name)

    def cancel(self) -> None:
        self.task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        while not self.task.cancelling():
            try:
                await self._work()
            except (Exception, asyncio.CancelledError) as error:  # it may have awaited something that was cancelled
                if self.task.cancelling():
                    raise
                self.failures += 1
                self._log(error)
                await asyncio.sleep(RESTART_SECONDS)
            else:
                self.failures = 0

    def _log(self, error: BaseException) -> None:
        now = time.monotonic()
        if repr(error) != self._logged_error or now > self._logged_at + _REPEAT_LOG_SECONDS:
            self._logged_error = repr(error)
            self._logged_at = now
            log.error("%s failed, and starts again", self._name, exc_info=error)
