"""Kubernetes quantities, such as `16Gi`, as numbers of bytes."""

import math
import re
from fractions import Fraction

QUANTITY_PATTERN = r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$"
_BINARY_UNITS = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)}
_DECIMAL_UNITS = {prefix: 1000**power for power, prefix in enumerate("kMGTPE", start=1)}
_UNITS: dict[str, int | Fraction] = {**_BINARY_UNITS, **_DECIMAL_UNITS, "m": Fraction(1, 1000), "": 1}


def parse_bytes(quantity: str) -> int:
    """Rounded up, as Kubernetes does."""
    match = re.fullmatch(QUANTITY_PATTERN, quantity)
    if not match:
        raise ValueError(f"{quantity} is not a size, such as 512Mi or 64Gi")
    unit = match[2] or ""
    return math.ceil(Fraction(quantity.removesuffix(unit)) * _UNITS[unit])


def format_bytes(size: int) -> str:
    """The inverse of `parse_bytes`, in the largest binary unit that needs no fraction."""
    for unit, unit_bytes in reversed(_BINARY_UNITS.items()):
        if size and size % unit_bytes == 0:
            return f"{size // unit_bytes}{unit}"
    return str(size)
