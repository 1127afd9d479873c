"""Measured times, and the CSV file that holds them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from baton_core.errors import InputError

_MAX_BYTES = 16 << 20
_MAX_VALUE = 1e9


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
    lines = _read_text(path).splitlines()
    start = next((n for n, line in enumerate(lines) if "inputtokens" in _key(line)), None)
    if start is None:
        raise InputError(f"{path}: found no header. It needs the columns {', '.join(Timing._fields)}")
    delimiter = max(",;\t|", key=lines[start].count)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    timings = []
    try:
        header = [_key(name) for name in next(rows)]
        for name in Timing._fields:
            if header.count(_key(name)) != 1:
                raise InputError(f"the header needs one column named {name}")
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(f"has {len(row)} cells, but the header has {len(header)}")
            if any(cell.strip() for cell in row) and [_key(cell) for cell in row] != header:
                timings.append(_timing(dict(zip(header, row, strict=False)), delimiter))
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}, line {start + rows.line_num}: {error}") from None
    return timings


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InputError(f"{path}: is larger than the limit of 16 MiB")
        return content.decode(json.detect_encoding(content), errors="replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _key(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _timing(cells: dict[str, str], delimiter: str) -> Timing:
    def count(name: str) -> int:
        text = cells.get(_key(name), "").strip()
        # 1.000 is a thousand in much of the world, so three zeros are not taken for decimals.
        if not (match := re.fullmatch(r"\+?0*([1-9][0-9]{0,8})([.,]00?)?", text)):
            raise InputError(f"{name} must be a whole number above zero, with no separators, not {text[:40]!r}")
        return int(match[1])

    def milliseconds(name: str) -> float | None:
        text = cells.get(_key(name), "").strip()
        if text.lower() in ("", "-", "na", "n/a", "nan", "null", "none"):
            return None
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text) and delimiter != ";":
            raise InputError(f"the comma in {name} {text!r} could mark thousands or decimals: write a point or none")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not 1 / _MAX_VALUE < value < _MAX_VALUE:
            raise InputError(f"{name} must be a plain number above zero, or empty, not {text[:40]!r}")
        return value

    sizes = count("input_tokens"), count("output_tokens"), count("concurrency")
    timing = Timing(*sizes, milliseconds("ttft_ms"), milliseconds("tpot_ms"))
    if timing.ttft_ms is None and timing.tpot_ms is None:
        raise InputError("needs a ttft_ms or a tpot_ms")
    return timing
