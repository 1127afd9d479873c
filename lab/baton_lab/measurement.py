"""What `baton bench` and `baton sweep` find. These models are the format of results.json."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

import numpy as np
from pydantic import Field, JsonValue

from baton_core.pool.scheduling import Objectives
from baton_core.schema import Schema
from baton_lab.results import Gaps, Record, Run, Summary, summarize
from baton_lab.workloads.workload import DEFAULT_RATE, Workload

CURVE_PERCENTS = (0, 1, *range(5, 100, 5), 97, 99, 100)

Settings = dict[str, JsonValue]


class Curves(Schema):
    """Latencies at each of `percents`."""

    percents: tuple[int, ...] = CURVE_PERCENTS
    ttft_seconds: tuple[float, ...]
    tpot_seconds: tuple[float, ...]
    e2e_seconds: tuple[float, ...] = Field(alias="e2eSeconds")


class Point(Schema):
    """One deployment under one workload."""

    deployment: Settings = Field(default_factory=dict)
    """What sets this deployment apart from the others."""
    traffic: Settings = Field(default_factory=dict)
    """What sets this workload apart from the others, other than its rate or concurrency."""
    workload: Workload
    gpus: int | None = None
    folder: str | None = None
    """Where a sweep keeps this point's manifest, logs and requests."""
    error: str | None = None
    """Why there is no measurement."""
    warnings: tuple[str, ...] = ()
    summary: Summary | None = None
    """All rounds together."""
    rounds: tuple[Summary, ...] = ()
    curves: Curves | None = None
    tokens_per_second_per_user: float | None = None
    """The inverse of the mean TPOT or, without streaming, output tokens over end-to-end time."""
    tokens_per_second_per_gpu: float | None = None
    """Output tokens, over the GPUs of both roles."""

    @property
    def load(self) -> str:
        workload = self.workload
        if workload.concurrency:
            return "1 user" if workload.concurrency == 1 else f"{workload.concurrency} users"
        if workload.trace and not workload.rate:
            return "the trace"
        return f"{workload.rate or DEFAULT_RATE:g}/s"

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [describe(self.deployment), describe(self.traffic), self.load]))

    def measured(self, runs: Sequence[Run], objectives: Objectives) -> "Point":
        """This point with the figures of its rounds."""
        whole = _joined(runs)
        summary = summarize(whole.records, objectives, whole.gaps)
        served = [record for record in whole.records if record.ok]
        figures = {
            "summary": summary,
            "rounds": tuple(summarize(run.records, objectives, run.gaps) for run in runs),
            "warnings": (*self.warnings, *whole.warnings),
            "error": None if served else f"no request succeeded: {next(iter(summary.errors), 'none finished')}",
            "curves": Curves(
                ttft_seconds=_curve([record.ttft_seconds for record in served]),
                tpot_seconds=_curve([record.tpot_seconds for record in served]),
                e2e_seconds=_curve([record.e2e_seconds for record in served]),
            ),
            "tokens_per_second_per_user": _user_speed(summary, served),
            "tokens_per_second_per_gpu": summary.output_tokens_per_second / self.gpus if self.gpus else None,
        }
        return self.model_copy(update=figures)


class Results(Schema):
    format_version: Literal[1] = 1
    baton_version: str = Field(default_factory=lambda: version("baton-inference"))
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    command: Literal["bench", "sweep"]
    model: str
    where: str
    """The endpoints, or where the sweep ran."""
    simulated: bool = False
    """The figures are known to come from a timing model."""
    complete: bool = True
    """False if the command was stopped, or is still running."""
    points: tuple[Point, ...] = ()


def describe(settings: Settings) -> str:
    return " ".join(f"{name}={as_text(value)}" for name, value in settings.items())


def as_text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _joined(runs: Sequence[Run]) -> Run:
    """The rounds end to end, with no time between them."""
    records: list[Record] = []
    gaps = Gaps()
    ended_at = 0.0
    for run in runs:
        if not run.records:
            continue
        shift = ended_at - min(record.arrived_at for record in run.records)
        records += [_shifted(record, shift) for record in run.records]
        ended_at = shift + max(record.finished_at or record.arrived_at for record in run.records)
        gaps.update(run.gaps)
    # Rounds repeat a warning with slightly different figures, so it is known by how it starts.
    warnings = {tuple(warning.split()[:2]): warning for run in runs for warning in run.warnings}
    return Run(records, gaps, list(warnings.values()))


def _shifted(record: Record, seconds: float) -> Record:
    def later(at: float | None) -> float | None:
        return None if at is None else at + seconds

    return replace(
        record,
        arrived_at=record.arrived_at + seconds,
        first_token_at=later(record.first_token_at),
        finished_at=later(record.finished_at),
    )


def _curve(values: list[float | None]) -> tuple[float, ...]:
    known = [value for value in values if value is not None]
    if not known:
        return ()
    return tuple(np.percentile(known, CURVE_PERCENTS, method="inverted_cdf").round(6).tolist())


def _user_speed(summary: Summary, served: Sequence[Record]) -> float | None:
    if summary.tpot_seconds and summary.tpot_seconds.mean > 0:
        return 1 / summary.tpot_seconds.mean
    seconds = sum(record.e2e_seconds or 0 for record in served)
    return sum(record.output_tokens for record in served) / seconds if seconds else None
