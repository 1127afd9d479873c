"""Shares the process's file descriptors out, so that requests never take the last of them.

The system always hands out the lowest free number. So one new descriptor shows that all below it are taken, whatever
took them, and nothing has to be counted. The highest numbers are the reserve: for scrapes, probes, files of settings
and the admin port.
"""

import asyncio
import os
import resource
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

_AT_REST = 16  # the standard streams, the event loop's own, and the two ports


class Holder(Protocol):
    def drop_idle(self) -> None: ...


_holders: WeakKeyDictionary[asyncio.AbstractEventLoop, WeakSet[Holder]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Budget:
    limit: int

    @classmethod
    def of_this_process(cls) -> "Budget":
        return cls(resource.getrlimit(resource.RLIMIT_NOFILE)[0])

    @property
    def reserve(self) -> int:
        return self.limit // 16 + 4

    @property
    def max_requests(self) -> int:
        """Each has a client's connection and an engine's. A second reserve is left, for migrations and refusals."""
        return max((self.limit - _AT_REST - 2 * self.reserve) // 2, 1)

    @property
    def max_connections(self) -> int:
        """Of clients. Those beyond `max_requests` are there to be told to come back."""
        return self.max_requests + self.reserve // 2

    def allows_engine_connection(self) -> bool:
        return self._has_more_than(self.reserve)

    def allows_client_connection(self) -> bool:
        """A refusal needs a connection too, and may use half of the reserve."""
        return self._has_more_than(self.reserve // 2)

    def _has_more_than(self, count: int) -> bool:
        try:
            lowest_free = os.open(os.devnull, os.O_RDONLY)
        except OSError:
            return False
        os.close(lowest_free)
        return self.limit - lowest_free > count


def register(holder: Holder) -> None:
    """Its idle connections are given up when descriptors run short."""
    _holders.setdefault(asyncio.get_running_loop(), WeakSet()).add(holder)


def shed_idle() -> None:
    """The descriptors are free after the event loop's next turn."""
    for holder in list(_holders.get(asyncio.get_running_loop(), ())):
        holder.drop_idle()
