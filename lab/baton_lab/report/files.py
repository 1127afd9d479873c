"""Writes results.json, results.csv, requests.csv and report.html."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from baton_core.errors import BatonError
from baton_core.pool.scheduling import Objectives
from baton_lab.measurement import Point, Results, as_text
from baton_lab.report.page import render
from baton_lab.results import Percentiles, Run

RESULTS = "results.json"
REPORT = "report.html"
REQUESTS = "requests.csv"

Row = dict[str, object]

_TOTALS = (
    "requests",
    "failed",
    "duration_seconds",
    "attainment",
    "requests_per_second",
    "goodput_per_second",
    "input_tokens_per_second",
    "output_tokens_per_second",
    "cache_hit_ratio",
)


def write_results(folder: Path, results: Results) -> None:
    write(folder / RESULTS, results.model_dump_json(indent=2) + "\n")
    names = list(dict.fromkeys(name for point in results.points for name in point.deployment | point.traffic))
    write(folder / "results.csv", _csv([_point_row(point, names) for point in results.points]))
    write(folder / REPORT, render(results))


def write_requests(folder: Path, measured: Iterable[tuple[Point, Sequence[Run]]], objectives: Objectives) -> None:
    write(folder / REQUESTS, _csv([row for point, runs in measured for row in _request_rows(point, runs, objectives)]))


def write(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="replace", newline="")
        draft.replace(path)
    except OSError as error:
        raise BatonError(f"cannot write {path}: {error.strerror}") from None


def _point_row(point: Point, setting_names: list[str]) -> Row:
    settings = point.deployment | point.traffic
    row: Row = {name: settings.get(name) for name in setting_names}
    row = {name: as_text(value) if isinstance(value, list | dict) else value for name, value in row.items()}
    row |= {"concurrency": point.workload.concurrency, "rate": point.workload.rate, "gpus": point.gpus}
    row |= {name: getattr(point.summary, name, None) for name in _TOTALS}
    row["tokens_per_second_per_user"] = point.tokens_per_second_per_user
    row["tokens_per_second_per_gpu"] = point.tokens_per_second_per_gpu
    for latency in ("ttft", "tpot", "e2e", "gap"):
        figures = getattr(point.summary, f"{latency}_seconds", None)
        row |= {f"{latency}_{name}_seconds": getattr(figures, name, None) for name in Percentiles.model_fields}
    return row | {"error": point.error, "warnings": " ".join(point.warnings), "folder": point.folder}


def _request_rows(point: Point, runs: Sequence[Run], objectives: Objectives) -> Iterator[Row]:
    name = point.name
    for number, run in enumerate(runs, 1):
        for record in run.records:
            yield {
                "point": name,
                "round": number,
                "sent_seconds": record.arrived_at,
                "input_tokens": record.input_tokens,
                "cached_tokens": record.cached_tokens,
                "output_tokens": record.output_tokens,
                "ttft_seconds": record.ttft_seconds,
                "tpot_seconds": record.tpot_seconds if record.ok else None,
                "e2e_seconds": record.e2e_seconds,
                "met_objectives": record.meets(objectives),
                "prefill": record.prefill,
                "decode": record.decode,
                "error": record.error,
            }


def _csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if rows:
        writer.writerow(map(_cell, rows[0].keys()))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
