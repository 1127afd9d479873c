"""Works through a grid. The folder is the only state: a point is done when its point.json has no error."""

import fcntl
import hashlib
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from baton_core.documents import to_yaml
from baton_core.errors import BatonError, InputError
from baton_core.pool.spec import InferencePool
from baton_lab.bench import warmup_requests
from baton_lab.measurement import Point, Results
from baton_lab.progress import Progress
from baton_lab.report.files import RESULTS, write, write_requests, write_results
from baton_lab.sweep.deployer import Deployer, Deployment, TeardownError
from baton_lab.sweep.grid import Grid, Trial, check_traces
from baton_lab.text_files import errors_naming
from baton_lab.workloads import request_count, trace_files

_POINT = "point.json"
_SLUG_CHARACTERS = 100


class Sweep:
    def __init__(self, grid: Grid, deployer: Deployer, folder: Path) -> None:
        self._grid = grid
        self._deployer = deployer
        self._folder = folder
        traces = {trial.point.workload.trace for trial in grid.trials}
        self._trace_digests = {trace: _trace_digest(trace) if trace else "" for trace in traces}
        self._trials = [self._with_folder(trial) for trial in grid.trials]
        self._points = [self._saved_point(trial) for trial in self._trials]

    @property
    def pending(self) -> list[Point]:
        """The points that `run` would measure."""
        return [trial.point for trial, point in zip(self._trials, self._points, strict=True) if not point]

    @property
    def results(self) -> Results:
        return Results(
            command="sweep",
            model=self._grid.base.spec.model.served_as,
            where=self._deployer.where,
            simulated=any(self._deployer.is_simulated(trial.pool) for trial in self._trials if trial.pool),
            complete=not self.pending,
            points=tuple(filter(None, self._points)),
        )

    async def run(self, progress: Progress) -> None:
        check_traces(self.pending)
        with _locked(self._folder):
            write_results(self._folder, self.results)
            while self.pending:
                await self._deploy_next(progress)

    async def _deploy_next(self, progress: Progress) -> None:
        """Measures the pending points of one pool, and stops early where a failure may have harmed it."""
        waiting = [(index, trial) for index, trial in enumerate(self._trials) if not self._points[index]]
        _, first = waiting[0]
        pool = first.pool
        assert pool
        waiting = [(index, trial) for index, trial in waiting if trial.pool == pool]
        logs = self._point_folder(first.point) / "logs"
        async with AsyncExitStack() as stack:
            try:
                deployment = await stack.enter_async_context(self._deployer.deploy(pool, logs, progress))
            except TeardownError:
                raise
            except BatonError as error:
                for index, trial in waiting:
                    self._finish(index, trial.point.model_copy(update={"error": str(error)}), pool, progress)
                return
            for index, trial in waiting:
                try:
                    point = await self._measure(index, trial.point, pool, deployment, progress)
                except BatonError as error:
                    point = trial.point.model_copy(update={"error": str(error)})
                finally:
                    await deployment.save_logs(self._point_folder(trial.point) / "logs")
                self._finish(index, point, pool, progress)
                if not point.summary or point.summary.failed:
                    return

    async def _measure(
        self, index: int, point: Point, pool: InferencePool, deployment: Deployment, progress: Progress
    ) -> Point:
        title = f"[{index + 1}/{len(self._trials)}] {point.name}"
        requests = point.workload.build()
        seed = point.workload.seed
        rounds = self._grid.rounds
        # An engine's first step and a pair's first transfer are slow.
        warmup = warmup_requests(requests, 2 * sum(pool.spec.counts().values()))
        await deployment.play(warmup, seed, Progress())
        runs = []
        for number in range(rounds):
            progress.stage(title + (f", round {number + 1}" if rounds > 1 else ""), request_count(requests))
            runs.append(await deployment.play(requests, seed + number, progress))
        write_requests(self._point_folder(point), [(point, runs)], pool.spec.objectives)
        return point.model_copy(update={"gpus": deployment.gpus}).measured(runs, pool.spec.objectives)

    def _finish(self, index: int, point: Point, pool: InferencePool, progress: Progress) -> None:
        self._points[index] = point
        write(self._point_folder(point) / "pool.yaml", to_yaml(pool.manifest()))
        alone = self.results.model_copy(update={"points": (point,), "complete": True})
        write(self._point_folder(point) / _POINT, alone.model_dump_json(indent=2) + "\n")
        write_results(self._folder, self.results)
        progress.point(point)

    def _with_folder(self, trial: Trial) -> Trial:
        """Names the point's folder after all that its figures depend on, so that no stale ones are resumed."""
        if not trial.pool:
            return trial
        workload = trial.point.workload
        inputs = (
            trial.pool.spec.model_dump_json(exclude_defaults=True),
            workload.model_dump_json(exclude_defaults=True, exclude={"trace"}),
            self._trace_digests[workload.trace],
            self._grid.rounds,
            self._deployer.fingerprint,
        )
        slug = re.sub(r"[^A-Za-z0-9.=]+", "-", trial.point.name)[:_SLUG_CHARACTERS].strip("-.")
        folder = f"points/{slug}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:10]}"
        return Trial(trial.point.model_copy(update={"folder": folder}), trial.pool)

    def _saved_point(self, trial: Trial) -> Point | None:
        if not trial.pool:
            return trial.point
        # A new axis in the grid renames a point without changing it, so it is found by its digest alone.
        digest = self._point_folder(trial.point).name.rpartition("-")[2]
        for path in self._folder.glob(f"points/*-{digest}/{_POINT}"):
            try:
                [point] = Results.model_validate_json(path.read_bytes()).points
            except (OSError, ValueError):
                continue
            if not point.error:
                return point.model_copy(update={"deployment": trial.point.deployment, "traffic": trial.point.traffic})
        return None

    def _point_folder(self, point: Point) -> Path:
        assert point.folder
        return self._folder / point.folder


def _trace_digest(trace: Path) -> str:
    return "".join(map(_file_digest, trace_files(trace)))


def _file_digest(path: Path) -> str:
    with errors_naming(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = folder / ".lock"
    if not lock.exists():
        if (folder / RESULTS).exists() and not (folder / "points").is_dir():
            raise InputError(f"{folder} holds results that are not a sweep's; choose another folder")
        write(lock, "")
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatonError(f"another sweep is running in {folder}") from None
        except OSError:
            pass  # some shared file systems have no locks
        yield
