"""Reads single metrics from a Prometheus text page, without parsing the rest of it."""

import re
from collections.abc import Iterator

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def series(page: bytes, name: str) -> Iterator[tuple[dict[str, str], float]]:
    """The labels and value of each line of one metric, on any Prometheus text page."""
    for match in re.finditer(rb"\n%b(\{.*\})? (\S+)" % re.escape(name.encode()), b"\n" + page):
        yield dict(_LABEL.findall((match[1] or b"").decode(errors="replace"))), float(match[2])


def total(page: bytes, name: str, **labels: str) -> float | None:
    """The sum of one metric over the lines that have these labels, or None if there is no such line."""
    values = [value for found, value in series(page, name) if labels.items() <= found.items()]
    return sum(values) if values else None
