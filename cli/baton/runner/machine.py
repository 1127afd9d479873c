"""This machine's ports, GPUs and vLLM."""

import importlib.metadata
import os
import random
import shutil
import socket
import subprocess
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path

from baton_core.errors import BatonError

LOOPBACK = "127.0.0.1"


class Ports:
    """Hands out ports that will still be free when an engine binds them, minutes later.

    They lie below the range from which the kernel picks ports for others. A runner claims a block of them by holding
    its first port, so that two runners never choose alike.
    """

    _BLOCK = 200

    def __init__(self, *, avoid: Collection[int] = ()) -> None:
        self._avoid = avoid
        self._claims: list[socket.socket] = []
        self._left = range(0)

    def take(self, count: int = 1, is_free_there: Callable[[int], bool] | None = None) -> int:
        """The first of this many consecutive ports. For those of another machine, give a way to check one."""
        while True:
            if len(self._left) < count:
                self._left = self._claim()
            ports = self._left[:count]
            self._left = self._left[count:]
            if all(map(is_free_there or is_free, ports)):
                return ports.start

    def release(self) -> None:
        while self._claims:
            self._claims.pop().close()

    def _claim(self) -> range:
        starts = range(20_000, 29_400, self._BLOCK)
        for start in random.SystemRandom().sample(starts, len(starts)):
            if any(start <= port < start + self._BLOCK for port in self._avoid):
                continue
            try:
                self._claims.append(socket.create_server((LOOPBACK, start)))
            except OSError:
                continue
            return range(start + 1, start + self._BLOCK)
        raise BatonError(f"no ports are free between {starts.start} and {starts.stop}")


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError):
        return False
    return True


def require_free(port: int) -> None:
    if not is_free(port):
        raise BatonError(f"port {port} is in use or not allowed: choose another")


def find_gpus(count: int, first: int) -> list[str]:
    """The ids of this many GPUs. Within a job's allocation, `first` counts from the start of CUDA_VISIBLE_DEVICES."""
    visible = _visible_gpus()
    if len(visible) < first + count:
        offset = f" from number {first} on" if first else ""
        raise BatonError(
            f"the pool needs {count} GPUs{offset}, but {len(visible)} are visible"
            " (by CUDA_VISIBLE_DEVICES or nvidia-smi). With no GPU, set spec.engine.device to CPU, or use --simulate"
        )
    return visible[first : first + count]


def _visible_gpus() -> list[str]:
    allocation = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allocation is not None:
        return allocation.replace(",", " ").split()
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60).stdout
    gpus = [line for line in listing.splitlines() if line.startswith("GPU ")]
    return [str(index) for index in range(len(gpus))]


def find_vllm(given: Path | str | None) -> Path:
    """The executable given, or else the one on PATH or beside Baton."""
    if given:
        found = shutil.which(Path(given).expanduser() if str(given).startswith("~") else given)
    else:
        found = shutil.which("vllm") or shutil.which("vllm", path=sysconfig.get_path("scripts"))
    if found:
        return Path(found).absolute()
    if given:
        raise BatonError(f"{given} is not an executable: give the path of vLLM's `vllm` command")
    raise BatonError("there is no `vllm` on PATH: install Baton's `engine` extra, give --vllm PATH, or use --simulate")


def vllm_version(executable: Path) -> str | None:
    """From the packages installed with the executable, since `vllm --version` takes as long as importing torch.

    None if they do not say, as with a wrapper script, or if PYTHONPATH holds another version.
    """
    prefix = executable.resolve().parent.parent
    folders = [str(folder) for folder in prefix.glob("lib/python*/*-packages")]
    folders += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    found = {package.version for package in importlib.metadata.distributions(name="vllm", path=folders)}
    return found.pop() if len(found) == 1 else None
