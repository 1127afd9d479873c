"""How far estimated profiles were from measured runs. `benchmarks.measured_runs` writes the figures."""

import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from baton_lab.profiling.gpus import find_gpu

FILE = Path(__file__).with_name("known_errors.json")


@dataclass(frozen=True)
class Case:
    model: str
    gpu: str
    weights: str  # their precision
    has_experts: bool
    layers_by_width: int  # a measure of the model's size


@dataclass(frozen=True)
class Errors:
    """Of the simulated time relative to the measured one."""

    median: float
    p90: float
    bias: float  # the median with its sign, which is negative if the simulator is too fast

    def __str__(self) -> str:
        return f"{self.median:.0%} (p90 {self.p90:.0%}, mostly too {'low' if self.bias < 0 else 'high'})"


@dataclass(frozen=True)
class KnownError:
    case: Case
    runs: int
    tpot: Errors
    ttft: Errors


KNOWN_ERRORS = TypeAdapter(list[KnownError])


def of_nearest_case(case: Case) -> str:
    nearest = min(KNOWN_ERRORS.validate_json(FILE.read_bytes()), key=lambda known: _distance(case, known.case))
    return (
        f"The nearest case checked on real GPUs is {nearest.case.model} ({nearest.case.weights}) on {nearest.case.gpu}."
        f" Over {nearest.runs} aggregated runs, the median error was {nearest.tpot} on TPOT and {nearest.ttft} on TTFT."
        " docs/accuracy.md has the causes."
    )


def _distance(case: Case, other: Case) -> tuple[bool, bool, bool, float]:
    size_ratio = case.layers_by_width / other.layers_by_width
    return (
        _is_mistimed(case) != _is_mistimed(other),
        case.has_experts != other.has_experts,
        find_gpu(case.gpu).is_blackwell != find_gpu(other.gpu).is_blackwell,
        abs(math.log(size_ratio)) + (case.gpu != other.gpu) + (case.weights != other.weights),
    )


def _is_mistimed(case: Case) -> bool:
    """The times of these matrix products are far too long, whatever the model."""
    return case.weights == "fp8_block" and find_gpu(case.gpu).is_blackwell
