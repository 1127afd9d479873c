"""Measures endpoints that are already up, under one load after another."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton_core.errors import InputError
from baton_core.pool.scheduling import Objectives
from baton_lab.load import Target, run_load, served_model
from baton_lab.measurement import Point, Results
from baton_lab.progress import Progress
from baton_lab.report.files import RESULTS, write_requests, write_results
from baton_lab.results import Record, Run
from baton_lab.workloads import Request, Workload, closed_loop, request_count


@dataclass
class Bench:
    targets: Sequence[Target]
    workloads: Sequence[Workload]
    objectives: Objectives
    folder: Path
    rounds: int = 1
    warmup: int = 0
    compare: bool = False
    """Measure each target by itself, instead of sharing the load among them."""
    gpus: int | None = None
    _measured: list[tuple[Point, list[Run]]] = field(default_factory=list, init=False)
    _complete: bool = field(default=False, init=False)

    @property
    def results(self) -> Results:
        return Results(
            command="bench",
            model=", ".join(dict.fromkeys(target.model for target in self.targets)),
            where=", ".join(target.url for target in self.targets),
            complete=self._complete,
            points=tuple(point for point, _ in self._measured),
        )

    async def run(self, progress: Progress) -> None:
        """If this is cancelled, the requests that had finished are still saved."""
        if (self.folder / RESULTS).exists():
            raise InputError(f"{self.folder} already holds results; choose another folder")
        loads = [(workload, workload.build()) for workload in self.workloads]
        self.targets = [replace(each, model=each.model or await served_model(each)) for each in self.targets]
        self._save()  # a folder that cannot be written should not wait for the end to show
        groups = [[target] for target in self.targets] if self.compare else [self.targets]
        _, first_requests = loads[0]
        for targets in groups:
            if self.warmup:
                progress.stage("Warming up")
                await run_load(targets, warmup_requests(first_requests, self.warmup))
            for workload, requests in loads:
                deployment = {"url": targets[0].url} if self.compare else {}
                point = Point(deployment=deployment, workload=workload, gpus=self.gpus)
                await self._measure(point, targets, requests, progress)
        self._complete = True
        self._save()

    async def _measure(
        self, point: Point, targets: Sequence[Target], requests: list[Request], progress: Progress
    ) -> None:
        runs: list[Run] = []

        def on_record(record: Record) -> None:
            runs[-1].records.append(record)
            progress.advance(1, 0 if record.ok else 1)

        try:
            for number in range(1, self.rounds + 1):
                progress.stage(point.name + (f", round {number}" if self.rounds > 1 else ""), request_count(requests))
                runs.append(Run(warnings=["Stopped early: the requests that were still open are left out."]))
                runs[-1] = await run_load(targets, requests, on_record=on_record)
        finally:
            if runs[0].records:
                measured = point.measured(runs, self.objectives)
                self._measured.append((measured, runs))
                self._save()
                progress.point(measured)

    def _save(self) -> None:
        write_requests(self.folder, self._measured, self.objectives)
        write_results(self.folder, self.results)


def warmup_requests(requests: Sequence[Request], count: int) -> list[Request]:
    """Short answers to prompts like the workload's first, all at once so that they reach different engines."""
    first = requests[0]
    return closed_loop([Request(0, first.input_tokens, min(first.output_tokens, 8)) for _ in range(count)], count)
