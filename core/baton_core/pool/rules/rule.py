"""One rule, in its two forms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rule:
    at: str  # the path of the value that the rule reads; `*` stands for each item of a list
    field: str  # the path from there to the field that the message is about
    message: str
    cel: str
    holds: Callable[[Any], object] | None  # None for a rule about a change, which only the API server sees
