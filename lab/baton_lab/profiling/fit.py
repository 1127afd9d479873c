"""Fits the terms of a step's time to timings, and checks the fit on timings that it has not seen."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from baton_core.errors import InputError
from baton_lab.profiling.least_squares import Array, fit_costs
from baton_lab.profiling.timings import Timing
from baton_lab.timing import StepTime

_FOLDS = 5
_FEWEST_POINTS = 4
_SHORTEST_STEP_MS = 0.001

# The columns of a point: how often it pays each cost of a profile.
_COSTS = 6
_STEPS, _PREFILL_TOKENS, _PREFILL_PAIRS, _DECODE_REQUESTS, _CONTEXT_TOKENS, _REQUESTS = range(_COSTS)


@dataclass(frozen=True)
class Fit:
    step: StepTime
    request_ms: float
    prefill_error: float  # the mean relative error on points that were left out of the fit
    decode_error: float
    prefill_points: int
    decode_points: int


def fit(timings: Iterable[Timing], max_batched_tokens: int) -> Fit:
    terms, times = _points(timings, max_batched_tokens)
    is_prefill = terms[:, _REQUESTS] > 0
    prefill_terms = terms[is_prefill][:, [_PREFILL_TOKENS, _PREFILL_PAIRS, _REQUESTS]]
    decode_terms = terms[~is_prefill][:, [_STEPS, _DECODE_REQUESTS, _CONTEXT_TOKENS]]
    _check_spread(prefill_terms, "ttft_ms", "of three or more prompt lengths")
    _check_spread(decode_terms, "tpot_ms", "that differ in both concurrency and length")

    errors = np.zeros(len(times))
    for fold in range(_FOLDS):
        held_out = np.arange(len(times)) % _FOLDS == fold
        predicted = terms[held_out] @ fit_costs(terms[~held_out], times[~held_out])
        errors[held_out] = abs(predicted / times[held_out] - 1)

    costs_ms = [float(f"{cost:.3g}") for cost in fit_costs(terms, times)]
    step = StepTime(
        base_ms=max(costs_ms[_STEPS], _SHORTEST_STEP_MS),
        prefill_token_ms=costs_ms[_PREFILL_TOKENS],
        prefill_pair_ms=costs_ms[_PREFILL_PAIRS],
        decode_request_ms=costs_ms[_DECODE_REQUESTS],
        decode_context_ms=costs_ms[_CONTEXT_TOKENS],
    )
    return Fit(
        step=step,
        request_ms=costs_ms[_REQUESTS],
        prefill_error=float(errors[is_prefill].mean()),
        decode_error=float(errors[~is_prefill].mean()),
        prefill_points=len(prefill_terms),
        decode_points=len(decode_terms),
    )


def _points(timings: Iterable[Timing], max_batched_tokens: int) -> tuple[Array, Array]:
    """How often each point pays each cost, and its time. Repeats become one point, so that none checks itself."""
    repeats: defaultdict[tuple[float, ...], list[float]] = defaultdict(list)
    for length, output_tokens, count, ttft_ms, tpot_ms in timings:
        if ttft_ms:
            steps = math.ceil(count * length / max_batched_tokens)
            repeats[steps, count * length, count * length**2 / 2, 0, 0, 1].append(ttft_ms)
        if tpot_ms:
            repeats[1, 0, 0, count, count * (length + output_tokens / 2), 0].append(tpot_ms)
    points = sorted(repeats)
    medians = [statistics.median(repeats[point]) for point in points]
    return np.array(points, dtype=float).reshape(-1, _COSTS), np.array(medians)


def _check_spread(terms: Array, column: str, spread: str) -> None:
    if len(terms) < _FEWEST_POINTS or np.linalg.matrix_rank(terms / terms.max(axis=0)) < terms.shape[1]:
        raise InputError(f"a fit needs {column} for at least {_FEWEST_POINTS} different points, {spread}")
