"""Fits a profile's step to the kernel times of one setup."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from baton_lab.profiling.least_squares import fit_costs
from baton_lab.timing import StepTime

if TYPE_CHECKING:
    from baton_lab.profiling.kernels import Kernels

_CONTEXTS = (256, 1024, 4096, 16_384, 65_536)
_CACHED_TOKENS = (0, 4096, 32_768)
_MIXED_REQUESTS = (8, 64)
_MIXED_CONTEXT = 2048
# Kernels are timed at powers of two, which fill their tiles. Most real steps do not, so other sizes count as much.
_SIZES_PER_DOUBLING = 3


class _Step(NamedTuple):
    ms: float
    prefill_tokens: int = 0
    prefill_pairs: float = 0
    decoding: int = 0
    context_tokens: int = 0


class KernelFit(NamedTuple):
    step: StepTime
    error: float  # the mean relative error on the steps that it was fitted to


def fit_step(kernels: "Kernels", kv_tokens: int, max_sequences: int, max_batched_tokens: int) -> KernelFit:
    """Over the steps that an engine with these limits can take."""
    steps = [*_decode_steps(kernels, kv_tokens, max_sequences), *_prompt_steps(kernels, max_batched_tokens)]
    doublings = (max_batched_tokens - 1).bit_length() or 1
    terms = np.array([_terms(step, doublings) for step in steps])
    times = np.array([step.ms for step in steps])
    costs = fit_costs(terms, times)
    base_ms, pair_ms, request_ms, context_ms, *rises_ms = costs
    step = StepTime(
        base_ms=_rounded(base_ms or times.min()),
        prefill_pair_ms=_rounded(pair_ms),
        decode_request_ms=_rounded(request_ms),
        decode_context_ms=_rounded(context_ms),
        batch_ms=tuple(map(_rounded, itertools.accumulate(rises_ms, initial=0))),
    )
    return KernelFit(step, float(np.mean(abs(terms @ costs / times - 1))))


def _decode_steps(kernels: "Kernels", kv_tokens: int, max_sequences: int) -> Iterator[_Step]:
    for requests, context in itertools.product(_sizes(max_sequences), _CONTEXTS):
        if requests * context <= kv_tokens or context == _CONTEXTS[0]:
            yield _Step(kernels.decode_ms(requests, context), decoding=requests, context_tokens=requests * context)


def _prompt_steps(kernels: "Kernels", max_batched_tokens: int) -> Iterator[_Step]:
    for tokens in _sizes(max_batched_tokens):
        if tokens < min(_CONTEXTS[0], max_batched_tokens // 2):
            continue  # so few tokens are nearly always a decode step
        for cached in _CACHED_TOKENS:
            yield _Step(kernels.prefill_ms(tokens, cached), tokens, tokens * (cached + tokens / 2))
        for requests in _MIXED_REQUESTS:
            ms = kernels.mixed_ms(tokens, requests, _MIXED_CONTEXT)
            yield _Step(ms, tokens, tokens**2 / 2, requests, requests * _MIXED_CONTEXT)


def _sizes(largest: int) -> list[int]:
    count = _SIZES_PER_DOUBLING * largest.bit_length()
    return sorted({min(round(2 ** (index / _SIZES_PER_DOUBLING)), largest) for index in range(count)})


def _terms(step: _Step, doublings: int) -> list[float]:
    """A step pays the whole rise of the curve over each doubling that it is past, and part of the one that it is in."""
    tokens = step.prefill_tokens + step.decoding
    rises = [max(tokens / 2**doubling - 1, 0) for doubling in range(doublings)]
    capped_rises = [min(rise, 1) for rise in rises[:-1]]
    return [1, step.prefill_pairs, step.decoding, step.context_tokens, *capped_rises, rises[-1]]


def _rounded(cost: float) -> float:
    return float(f"{cost:.4g}")
