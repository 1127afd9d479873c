"""The rows of traces and of timing tables, however their fields are spelt and whatever saved them."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from baton_core.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 1000
_LONGEST_HEADER_CHARACTERS = 10_000
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


class NoHeaderError(InputError):
    """No line names any of the columns, so the file may not be a table at all."""


@functools.lru_cache(1024)
def normalize(name: str) -> str:
    """A name without its case and punctuation, so that `TTFT (ms)` is `ttft_ms`."""
    return re.sub("[^a-z0-9]", "", name.lower())


class Row(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, Any]  # by their normalized names
    names: tuple[str, ...]  # as they were written
    has_decimal_commas: bool = False

    @classmethod
    def from_json(cls, place: str, item: object) -> "Row":
        if not isinstance(item, dict):
            raise InputError(f"{place}: expected an object with named fields")
        return cls(place, {normalize(name): value for name, value in item.items()}, tuple(item))

    def get(self, *names: str) -> Any:
        """The first of these fields that has a value."""
        for name in names:
            value = self.fields.get(normalize(name))
            if value is not None:
                return value
        return None

    def text(self, name: str) -> str:
        value = self.fields.get(normalize(name))
        return "" if value is None else str(value).strip()

    def number(self, name: str) -> float:
        text = self.text(name)
        if not text:
            self.refuse(f"{name} is missing")
        if "," in text and _THOUSANDS.fullmatch(text) and not self.has_decimal_commas:
            self.refuse(f"the comma in {name} {text!r} could mark thousands or decimals: write a point or none")
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number < math.inf:
            self.refuse(f"{name} must be a plain number, zero or more, not {text[:40]!r}")
        return number

    def whole_number(self, name: str, least: int, most: int) -> int:
        text = self.text(name)
        # 1.000 is a thousand in much of the world, so it is not taken for 1.
        number = math.nan if _THOUSANDS.fullmatch(text) else self.number(name)
        if not number.is_integer() or not least <= number <= most:
            self.refuse(f"{name} must be a whole number from {least} to {most}, with no separators, not {text[:40]!r}")
        return int(number)

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {problem}") from None


def csv_rows(lines: Iterable[str], *choices: Sequence[str]) -> Iterator[Row]:
    """The rows under a header with one of these sets of columns. Titles, empty rows and its repeats are passed over."""
    lines = iter(lines)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    start, columns = _find_header(top, choices)
    delimiter = max(_DELIMITERS, key=top[start].count)
    # Without `strict`, a quote that is never closed would silently swallow the rows after it.
    reader = csv.reader(itertools.chain(top[start:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {start + 1}"
    try:
        names = tuple(next(reader))
        header = [normalize(name) for name in names]
        for column in columns:
            if header.count(normalize(column)) != 1:
                raise InputError(f"{place}: the header needs one column named {column}")
        place = f"line {start + reader.line_num + 1}"
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise InputError(f"{place}: has {len(cells)} cells, but the header has {len(header)}")
            repeats_header = all(normalize(cell) == name for cell, name in zip(cells, header, strict=False))
            if "".join(cells).strip() and not repeats_header:
                yield Row(place, dict(zip(header, cells, strict=False)), names, has_decimal_commas=delimiter == ";")
            place = f"line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{place}: not valid CSV: {error}") from None


def _find_header(lines: list[str], choices: Sequence[Sequence[str]]) -> tuple[int, Sequence[str]]:
    """The first of the lines that name the most columns of one choice, and that choice."""
    best = None
    most = 0
    for number, line in enumerate(lines):
        names = set(map(normalize, re.split(f"[{_DELIMITERS}]", line[:_LONGEST_HEADER_CHARACTERS])))
        for columns in choices:
            found = len(names.intersection(map(normalize, columns)))
            if found > most:
                best = (number, columns)
                most = found
    if best is None:
        raise NoHeaderError(f"found no header. It needs the columns {', '.join(choices[0])}")
    return best
