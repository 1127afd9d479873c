"""Measured times, and the CSV file that holds them."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from baton_core.errors import InputError
from baton_lab.rows import Row, csv_rows
from baton_lab.text_files import errors_naming, open_text

_MAX_CHARACTERS = 16 << 20
_MAX_VALUE = 10**9
_NOT_TIMED = ("", "-", "na", "n/a", "nan", "null", "none")


class Timing(NamedTuple):
    """`concurrency` equal, uncached requests, sent together to an idle engine."""

    input_tokens: int
    output_tokens: int
    concurrency: int
    ttft_ms: float | None = None  # until the last of them has its first token
    tpot_ms: float | None = None  # while all of them are decoding


def to_csv(timings: Iterable[Timing]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([Timing._fields, *timings])
    return text.getvalue()


def read_timings(path: Path) -> list[Timing]:
    with errors_naming(path), open_text(path, errors="replace") as file:  # only a note could hold a letter beyond ASCII
        text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise InputError("is larger than the limit of 16 MiB")
        return [_timing(row) for row in csv_rows(io.StringIO(text), Timing._fields)]


def _timing(row: Row) -> Timing:
    def count(name: str) -> int:
        return row.whole_number(name, 1, _MAX_VALUE)

    def milliseconds(name: str) -> float | None:
        if row.text(name).lower() in _NOT_TIMED:
            return None
        value = row.number(name)
        if not 1 / _MAX_VALUE < value < _MAX_VALUE:
            row.refuse(f"{name} must be above zero and below {_MAX_VALUE}, or empty, not {value:g}")
        return value

    timing = Timing(
        input_tokens=count("input_tokens"),
        output_tokens=count("output_tokens"),
        concurrency=count("concurrency"),
        ttft_ms=milliseconds("ttft_ms"),
        tpot_ms=milliseconds("tpot_ms"),
    )
    if timing.ttft_ms is None and timing.tpot_ms is None:
        row.refuse("needs a ttft_ms or a tpot_ms")
    return timing
