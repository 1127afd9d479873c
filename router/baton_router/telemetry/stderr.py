"""A standard error that never makes the router wait or fail.

A thread does the writing. Making the descriptor non-blocking would change it for every process that shares it, and has
no effect on a file.
"""

import contextlib
import io
import os
import select
import sys
import threading
import time
from collections.abc import Iterator

MAX_UNWRITTEN_BYTES = 2**20
_STANDARD_ERROR = 2
_GATHER_SECONDS = 0.02  # waking the thread for each line would cost more than the line
_EXIT_SECONDS = 1.0


class LossyStream(io.TextIOBase):
    """Drops the whole lines that its reader has no room for, and counts them."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._unfinished = ""  # `print` writes a line and its end apart
        self._waiting = bytearray()
        self._unwritten_bytes = 0  # those too that the thread has taken
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def write(self, text: str) -> int:
        with self._changed:
            finished, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
            lines = (finished + newline).encode(errors="backslashreplace")
            if self._unwritten_bytes + len(lines) > MAX_UNWRITTEN_BYTES:
                self.dropped_lines += lines.count(b"\n")
            else:
                if not self._waiting:
                    self._changed.notify_all()
                self._waiting += lines
                self._unwritten_bytes += len(lines)
        return len(text)

    def drain(self, seconds: float) -> bool:
        """False if some lines are still unwritten after this long."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten_bytes, seconds)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            time.sleep(_GATHER_SECONDS)
            with self._changed:
                lines = bytes(self._waiting)
                self._waiting.clear()
            for piece in _pieces(lines):
                lost = self._write(piece)
                with self._changed:
                    self.dropped_lines += lost.count(b"\n")
                    self._unwritten_bytes -= len(piece)
                    self._changed.notify_all()

    def _write(self, lines: bytes) -> bytes:
        """Returns what could not be written."""
        with contextlib.suppress(OSError):
            while lines:
                try:
                    lines = lines[os.write(self._descriptor, lines) :]
                except BlockingIOError:  # another process has made the descriptor non-blocking
                    select.select([], [self._descriptor], [])
        return lines


def _pieces(lines: bytes) -> Iterator[bytes]:
    """A pipe takes a small write whole, so neither another writer nor the router's exit can cut one of its lines."""
    start = 0
    while start < len(lines):
        last_newline = max(lines.rfind(b"\n", start, start + select.PIPE_BUF), lines.index(b"\n", start))
        yield lines[start : last_newline + 1]
        start = last_newline + 1


@contextlib.contextmanager
def lossy_stderr() -> Iterator[None]:
    """Takes the place of `sys.stderr`, so that it covers whatever any library prints."""
    original = sys.stderr
    stream = LossyStream(_STANDARD_ERROR)
    sys.stderr = stream
    try:
        yield
    finally:
        if stream.drain(_EXIT_SECONDS):  # or a last message would wait for ever
            sys.stderr = original


def dropped_lines() -> int:
    return sys.stderr.dropped_lines if isinstance(sys.stderr, LossyStream) else 0


def fill_standard_descriptors() -> None:
    """If one is closed, the next socket would get its number, and the log. Writes to what fills it fail as before."""
    descriptor = os.open(os.devnull, os.O_RDONLY)
    while descriptor <= _STANDARD_ERROR:
        descriptor = os.open(os.devnull, os.O_RDONLY)
    os.close(descriptor)
