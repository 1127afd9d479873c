"""Engines as processes of this machine, which listen on loopback."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from baton.runner import engine
from baton.runner.health import is_healthy
from baton.runner.machine import LOOPBACK, Ports, find_gpus
from baton.runner.process import Process
from baton_core.pool.spec import PoolSpec

_SHARED_MEMORY = Path("/dev/shm")


class LocalSite:
    where = "on this machine"
    is_on_network = False

    def __init__(self, vllm: Path | str | None = None, first_gpu: int = 0) -> None:
        self._vllm = vllm
        self._next_gpu = first_gpu

    def place(self, pool: str, spec: PoolSpec, ports: Ports, log_dir: Path, engine_key: str | None) -> list[Process]:
        program = engine.find_program(spec, self._vllm)
        gpus = iter(self._take_gpus(spec.gpus) if engine.uses_gpus(spec) else ())
        processes = []
        for name, role in engine.roles_by_name(spec).items():
            own = spec.role(role)
            location = engine.location(spec, LOOPBACK, ports.take(), ports.take(own.data_parallel))
            defaults = _loopback_env(spec)
            if engine.uses_gpus(spec):
                defaults["CUDA_VISIBLE_DEVICES"] = ",".join(next(gpus) for _ in range(own.gpus))
            command = program.command(spec, role, location)
            env = program.env(spec, role, location, defaults, engine_key)
            url = engine.url_of(location)
            processes.append(Process(name, role, url, log_dir / f"{name}.log", command, env, partial(is_healthy, url)))
        return processes

    def warnings(self, spec: PoolSpec) -> Iterator[str]:
        warning = _offload_warning(spec)
        if warning:
            yield warning

    def _take_gpus(self, count: int) -> list[str]:
        gpus = find_gpus(count, self._next_gpu)
        self._next_gpu += count
        return gpus


def _offload_warning(spec: PoolSpec) -> str | None:
    """Why the engines' offload tiers will not fit here. vLLM finds out only once it has loaded the model."""
    ranks = {role: count * spec.role(role).data_parallel for role, count in spec.counts().items()}
    needed_bytes = sum(count * spec.offload_bytes(role) for role, count in ranks.items())
    if not (needed_bytes and engine.uses_gpus(spec)):
        return None
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    if needed_bytes <= free_bytes:
        return None
    return (
        f"spec.engine.kvOffload: the engines need {needed_bytes / 2**30:.1f} GiB of {_SHARED_MEMORY} in all,"
        f" but it has {free_bytes / 2**30:.1f} GiB free"
    )


def _loopback_env(spec: PoolSpec) -> dict[str, str]:
    """Keeps the engines' own sockets off the network. GPU engines choose their devices, since some are faster."""
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    if spec.engine.device == "CPU" and not spec.engine.rdma:
        env["UCX_NET_DEVICES"] = "lo"
    return env
