"""What a sweep needs from the place where it runs."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from baton_core.errors import BatonError
from baton_core.pool.spec import InferencePool
from baton_lab.load.target import TIMEOUT_SECONDS
from baton_lab.progress import Progress
from baton_lab.results import Run
from baton_lab.workloads import Request


class TeardownError(BatonError):
    """A pool may still hold its GPUs, so the sweep cannot go on."""


class Deployment(Protocol):
    """A pool that is ready."""

    @property
    def gpus(self) -> int: ...

    async def play(self, requests: Sequence[Request], seed: int, progress: Progress) -> Run: ...

    async def save_logs(self, folder: Path) -> None: ...


class Deployer(Protocol):
    """Starts pools on a cluster, on this machine or in the simulator."""

    @property
    def where(self) -> str:
        """For people."""

    @property
    def fingerprint(self) -> str:
        """Figures from a deployer with another fingerprint are not resumed."""

    def is_simulated(self, pool: InferencePool) -> bool: ...

    def deploy(self, pool: InferencePool, logs: Path, progress: Progress) -> AbstractAsyncContextManager[Deployment]:
        """Leaves nothing behind, even when cancelled. A pool that does not come up has its logs saved in `logs`."""


def request_timeout_seconds(pool: InferencePool) -> float:
    """A turn of a paused session may wait for most of `queueTimeout`, and has not failed for that."""
    return pool.spec.router.queue_timeout + TIMEOUT_SECONDS
