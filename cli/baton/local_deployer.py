"""Sweeps on this machine, or from it on the nodes of a Slurm job."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from baton.runner import Runner
from baton.runner.layout import client_keys
from baton.runner.sites import SiteChoice
from baton_core.errors import BatonError
from baton_core.pool.spec import InferencePool
from baton_lab.load import Target, run_load
from baton_lab.progress import Progress
from baton_lab.results import Record, Run
from baton_lab.sweep.deployer import request_timeout_seconds
from baton_lab.workloads import Request


@dataclass(frozen=True)
class LocalDeployer:
    site: SiteChoice

    @property
    def where(self) -> str:
        return "Slurm job steps" if self.site.on == "slurm" else "local processes"

    @property
    def fingerprint(self) -> str:
        # No host name: a batch job that is queued again lands on another node of the same kind.
        program = f"{self.site.on} {self.site.vllm or ''}"
        return f"{program} {self.site.srun_args}" if self.site.srun_args else program

    def is_simulated(self, pool: InferencePool) -> bool:
        return pool.spec.engine.simulate

    @asynccontextmanager
    async def deploy(self, pool: InferencePool, logs: Path, progress: Progress) -> AsyncIterator["_LocalDeployment"]:
        runner = Runner(pool, site=self.site.open(), log_dir=logs)
        progress.stage(f"Starting {sum(pool.spec.counts().values())} engines, whose logs are in {logs}")
        try:
            await asyncio.to_thread(runner.start)
            # A certificate is for the router's public name, not for its address on this machine.
            target = Target(
                runner.url,
                pool.spec.model.served_as,
                timeout_seconds=request_timeout_seconds(pool),
                api_key=client_keys().for_tools,
                verify_tls=False,
            )
            yield _LocalDeployment(runner, target, pool.spec.gpus, logs)
        finally:
            runner.stop()  # it blocks, so nothing can cancel it


@dataclass(frozen=True)
class _LocalDeployment:
    runner: Runner
    target: Target
    gpus: int
    logs: Path

    async def play(self, requests: Sequence[Request], seed: int, progress: Progress) -> Run:
        def count(record: Record) -> None:
            progress.advance(finished=1, failed=0 if record.ok else 1)

        run = await run_load(self.target, requests, on_record=count)
        # The router hides the loss of an engine, and the figures would pass for those of the whole pool.
        failed = await asyncio.to_thread(self.runner.failed_engines)
        if failed:
            raise BatonError(f"{', '.join(failed)} went down while the pool was being measured")
        return run

    async def save_logs(self, folder: Path) -> None:
        if folder != self.logs:
            shutil.copytree(self.logs, folder, dirs_exist_ok=True)
