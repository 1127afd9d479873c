"""An engine's command line and environment, wherever the runner starts it."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from baton.runner.machine import find_vllm, vllm_version
from baton_core.pool.kubernetes import Volume
from baton_core.pool.names import ROLES, Role
from baton_core.pool.rules import kv_offload
from baton_core.pool.spec import PoolSpec
from baton_core.vllm import launch

BATON = (sys.executable, "-P", "-m", "baton")
# The router would not know our own key, and VLLM_PORT would make all engines pick the same internal ports.
_NOT_INHERITED = (launch.KEY_VARIABLE, "VLLM_PORT")


@dataclass(frozen=True)
class Program:
    """`vllm serve`, or what stands in for it."""

    words: tuple[str, ...]
    version: str | None = None
    tools: Path | None = None  # vLLM compiles kernels with programs from its own virtualenv

    def command(self, spec: PoolSpec, role: Role, location: launch.Location) -> list[str]:
        return [*self.words, *launch.engine_args(spec, role, location), *launch.release_args(spec, role, self.version)]

    def env(
        self, spec: PoolSpec, role: Role, location: launch.Location, defaults: Mapping[str, str], key: str | None
    ) -> dict[str, str]:
        """Our own environment, then `defaults`, then the pool's variables."""
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        if self.tools:
            env["PATH"] = f"{self.tools}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        env["PYTHONUNBUFFERED"] = "1"
        env |= defaults
        env |= {item.name: item.value or "" for item in launch.engine_env(spec, role, location) if not item.value_from}
        if key:
            env[launch.KEY_VARIABLE] = key
        return env


def find_program(spec: PoolSpec, vllm: Path | str | None) -> Program:
    if spec.engine.simulate:
        return Program((*BATON, "simulated-engine"))
    executable = find_vllm(vllm)
    return Program((str(executable), "serve"), vllm_version(executable), executable.parent)


def roles_by_name(spec: PoolSpec) -> dict[str, Role]:
    """Each engine, under the name that the router gives it."""
    return {f"{role}-{index}": role for role in ROLES for index in range(spec.counts()[role])}


def uses_gpus(spec: PoolSpec) -> bool:
    return spec.engine.device == "GPU" and not spec.engine.simulate


def device_warnings(spec: PoolSpec) -> Iterator[str]:
    """vLLM finds out only once it has loaded the model."""
    has_tier = any(count and spec.offload_bytes(role) for role, count in spec.counts().items())
    if has_tier and spec.engine.device == "CPU" and not spec.engine.simulate:
        yield f"{kv_offload.NOT_ON_CPUS}: remove it, or use --simulate"


def location(spec: PoolSpec, address: str, port: int, side_channel_port: int) -> launch.Location:
    return launch.Location(
        bind=address,
        address=address,
        port=port,
        side_channel_port=side_channel_port,
        weights=directory(spec.model.weights),
        cache=directory(spec.model.cache),
        has_login=True,
    )


def url_of(location: launch.Location) -> str:
    return f"http://{location.address}:{location.port}"


def directory(volume: Volume | None) -> str | None:
    """Where the volume is, if this machine has it."""
    if volume and volume.host_path and Path(volume.host_path).is_dir():
        return str(Path(volume.host_path, volume.sub_path or ""))
    return None
