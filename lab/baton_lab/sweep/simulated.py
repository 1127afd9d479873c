"""Sweeps in the simulator."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_core.pool.names import Role
from baton_core.pool.spec import InferencePool
from baton_lab.progress import Progress
from baton_lab.results import Run
from baton_lab.simulator import simulate
from baton_lab.simulator.ignored import ignored_settings
from baton_lab.timing import Profile
from baton_lab.workloads import Request

_DESCRIPTIVE_FIELDS = (
    "quantization",
    "kv_cache_dtype",
    "max_length",
    "data_parallel",
    "expert_parallel",
    "nodes",
    "accuracy",
)


@dataclass(frozen=True)
class SimulatorDeployer:
    profiles: Sequence[Profile]
    """A role gets the one measured at its tensor parallelism, or else the first."""

    @property
    def where(self) -> str:
        return f"the simulator, with {' and '.join(profile.name for profile in self.profiles)}"

    @property
    def fingerprint(self) -> str:
        return "".join(map(_fingerprint, self.profiles))

    def is_simulated(self, pool: InferencePool) -> bool:
        return True

    @asynccontextmanager
    async def deploy(
        self, pool: InferencePool, logs: Path, progress: Progress
    ) -> AsyncIterator["_SimulatedDeployment"]:
        def profile_for(role: Role) -> Profile:
            size = pool.spec.role(role).tensor_parallel
            return next((profile for profile in self.profiles if profile.gpus == size), self.profiles[0])

        yield _SimulatedDeployment(pool, {role: profile_for(role) for role in pool.spec.roles})


def _fingerprint(profile: Profile) -> str:
    """A field that came after the first release counts only where it changes a run, so that stored sweeps resume."""
    left_out: dict[str, Any] = dict.fromkeys(_DESCRIPTIVE_FIELDS, True)
    if "reload_gigabytes_per_second" not in profile.model_fields_set:
        left_out["reload_gigabytes_per_second"] = True
    if not profile.step.batch_ms:
        left_out["step"] = {"batch_ms"}
    return profile.model_dump_json(exclude=left_out)


@dataclass(frozen=True)
class _SimulatedDeployment:
    pool: InferencePool
    profiles: dict[Role, Profile]

    @property
    def gpus(self) -> int:
        spec = self.pool.spec
        return sum(
            spec.counts()[role] * spec.role(role).data_parallel * self.profiles[role].gpus for role in spec.roles
        )

    async def play(self, requests: Sequence[Request], seed: int, progress: Progress) -> Run:
        cancelled = threading.Event()

        def on_progress(ended: int) -> None:
            if cancelled.is_set():
                raise asyncio.CancelledError
            progress.advance(ended, 0)

        try:
            run = await asyncio.to_thread(
                simulate,
                self.pool,
                requests,
                self.profiles["decode"],
                prefill_profile=self.profiles.get("prefill"),
                seed=seed,
                on_progress=on_progress,
            )
        finally:
            cancelled.set()
        run.warnings += ignored_settings(self.pool.spec, self.profiles)
        return run

    async def save_logs(self, folder: Path) -> None:
        """A simulation writes none."""
