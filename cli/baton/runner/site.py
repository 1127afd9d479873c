"""What a runner needs from the place where engines run: this machine, or a Slurm job."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from baton.runner.machine import Ports
from baton.runner.process import Process
from baton_core.pool.spec import PoolSpec


class Site(Protocol):
    @property
    def where(self) -> str:
        """For people, such as "on this machine"."""

    @property
    def is_on_network(self) -> bool:
        """Whether other machines can reach the engines, which then need a key."""

    def place(self, pool: str, spec: PoolSpec, ports: Ports, log_dir: Path, engine_key: str | None) -> list[Process]:
        """The pool's engines, prefill first and not yet started. Their GPUs go to no later pool."""

    def warnings(self, spec: PoolSpec) -> Iterator[str]:
        """What will not work here as the pool's author may expect."""
