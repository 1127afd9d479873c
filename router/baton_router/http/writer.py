"""Writes that wait for the end of the event loop's turn.

Half of what a token costs is in the kernel, and a write that wakes its reader can take the core from the router. So
all sockets are written together, once a turn has done its reading, and each with one system call. Nothing waits for a
timer: an idle router's turn has one event in it. A router that falls behind does less work for each token.
"""

import asyncio
import time
from weakref import WeakKeyDictionary

from baton_router.http.sink import Source

Buffer = bytes | bytearray | memoryview

_LARGE_BYTES = 16 * 1024  # this much goes at once, so that it is not copied and the transport can ask for a pause
_due: WeakKeyDictionary[asyncio.AbstractEventLoop, list["BatchedWriter"]] = WeakKeyDictionary()


class BatchedWriter:
    """The writing side of a transport. What is written after the transport has closed is dropped."""

    __slots__ = ("_due", "_loop", "_transport", "_unsent", "behind_since", "paused")

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self.behind_since: float | None = None  # while the reader has too much unread
        self.paused: Source | None = None
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._due = _due.setdefault(self._loop, [])
        self._unsent = b""

    def write(self, data: Buffer) -> None:
        if len(self._unsent) + len(data) > _LARGE_BYTES:
            self.flush()
            if not self._transport.is_closing():
                self._transport.write(data)
            return
        if not self._unsent:
            if not self._due:
                self._loop.call_soon(_flush_all, self._due)
            self._due.append(self)
        self._unsent += data

    def flush(self) -> None:
        data = self._unsent
        self._unsent = b""
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def fall_behind(self) -> None:
        self.behind_since = time.monotonic()

    def catch_up(self) -> None:
        self.behind_since = None
        self.hold_back(None)

    def hold_back(self, source: Source | None) -> None:
        """Pause this source, and no other, until the reader has caught up."""
        if source is not self.paused:
            if self.paused:
                self.paused.resume()
            if source:
                source.pause()
            self.paused = source


def _flush_all(due: list[BatchedWriter]) -> None:
    try:
        for writer in due:
            writer.flush()
    finally:
        due.clear()
