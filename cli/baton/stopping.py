"""Lets a benchmark or a sweep tidy up after Ctrl-C, or after the end of its job or terminal."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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
