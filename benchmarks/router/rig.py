"""Starts a router and its engines as processes, and reads what the router has used."""

import atexit
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from baton.runner.machine import Ports
from baton_core.open_files import allow_open_files
from baton_core.pool.names import Role

Engines = Sequence[tuple[Role, str]]  # each one's role and URL

ALWAYS_SPLIT = "--disaggregate=always"  # as the peer does
PARSERS = "toolCallParser: hermes\nreasoningParser: qwen3\n"  # settings

ports = Ports()
atexit.register(ports.release)


@dataclass(frozen=True)
class Running:
    url: str
    admin_url: str
    pid: int

    @property
    def cpu_seconds(self) -> float:
        """Of every thread, in the kernel too."""
        return time.clock_gettime(~self.pid << 3 | 2)  # as clock_getcpuclockid numbers a process's clock

    def memory_mb(self, field: str = "VmHWM") -> float:
        """The peak of resident memory, or with VmRSS the present figure."""
        return int(Path(f"/proc/{self.pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1000


@contextlib.contextmanager
def process(*command: str | Path, ready_url: str) -> Iterator[int]:
    allow_open_files(2**20)
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env) as child:
        try:
            deadline = time.monotonic() + 120
            while not _answers(ready_url):
                if child.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"did not start: {' '.join(map(str, command))}")
                time.sleep(0.1)
            yield child.pid
        finally:
            child.kill()


@contextlib.contextmanager
def light_engines(per_role: int = 1, step_ms: float = 10, *, serve_whole: bool = False) -> Iterator[Engines]:
    """Unless they may `serve_whole`, they refuse a request that does not make both steps."""
    roles: list[Role] = ["prefill", "decode"]
    engines = [(role, ports.take()) for role in roles for _ in range(per_role)]
    command = [sys.executable, "-m", "benchmarks.router.light_engine", str(step_ms), "any" if serve_whole else "split"]
    with process(*command, *(f"{role}:{port}" for role, port in engines), ready_url=f"{_url(engines[-1][1])}/health"):
        yield [(role, _url(port)) for role, port in engines]


@contextlib.contextmanager
def baton(engines: Engines, *flags: str) -> Iterator[Running]:
    """With default settings, but for the flags."""
    port, admin = ports.take(), ports.take()
    command = [sys.executable, "-m", "baton", "router", *_flags(engines), *flags]
    with process(*command, f"--port={port}", f"--admin-port={admin}", ready_url=f"{_url(port)}/is_ready") as pid:
        yield Running(_url(port), _url(admin), pid)


@contextlib.contextmanager
def settings_flag(settings: str) -> Iterator[str]:
    """The flag that gives a router these settings, which are YAML."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "router.yaml")
        path.write_text(settings)
        yield f"--config={path}"


@contextlib.contextmanager
def peer(executable: Path, engines: Engines) -> Iterator[Running]:
    """vllm-router in its cheapest setting."""
    port, admin = ports.take(), ports.take()
    command = f"--vllm-pd-disaggregation --policy round_robin --log-level error --host 127.0.0.1 --port {port}"
    command += f" --prometheus-host 127.0.0.1 --prometheus-port {admin}"
    with process(executable, *command.split(), *_flags(engines), ready_url=f"{_url(port)}/health") as pid:
        yield Running(_url(port), _url(admin), pid)


def _flags(engines: Engines) -> list[str]:
    return [word for role, url in engines for word in (f"--{role}", url)]


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
