"""The benchmark's loads. Lengths come from the Azure 2023 traces."""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from baton_core.errors import InputError
from baton_lab.workloads import Request, load_trace

WAVE_SECONDS = 7200
JUMP_SECONDS = 600


def azure_trace(folder: Path, kind: str) -> list[Request]:
    name = f"AzureLLMInferenceTrace_{kind}.csv"
    for path in (folder / name, folder / f"{name}.gz"):
        if path.exists():
            return load_trace(path)
    raise InputError(f"{folder} has no {name}, plain or gzipped. It is in data/ of Azure/AzurePublicDataset on GitHub.")


def wave(conversation: Sequence[Request], code: Sequence[Request], seed: int) -> list[Request]:
    """From 5 to 25 requests/s and back, while the share of code requests rises evenly from none to all."""
    rng = random.Random(seed)
    times = _poisson(lambda at: 15 - 10 * math.cos(2 * math.pi * at / WAVE_SECONDS), 25, WAVE_SECONDS, rng)
    return [_like(rng.choice(code if rng.random() < at / WAVE_SECONDS else conversation), at) for at in times]


def tripling(conversation: Sequence[Request], seed: int) -> list[Request]:
    """Half an hour at 5 requests/s, which becomes 15 at once after ten minutes."""
    rng = random.Random(seed)
    times = _poisson(lambda at: 5 if at < JUMP_SECONDS else 15, 15, 1800, rng)
    return [_like(rng.choice(conversation), at) for at in times]


def steady(conversation: Sequence[Request], rate: float, seconds: float, seed: int) -> list[Request]:
    rng = random.Random(seed)
    return [_like(rng.choice(conversation), at) for at in _poisson(lambda _: rate, rate, seconds, rng)]


def _poisson(rate: Callable[[float], float], peak: float, seconds: float, rng: random.Random) -> list[float]:
    """Arrivals at a changing rate, by thinning those at its peak."""
    times = []
    at = rng.expovariate(peak)
    while at < seconds:
        if rng.random() * peak < rate(at):
            times.append(at)
        at += rng.expovariate(peak)
    return times


def _like(request: Request, at: float) -> Request:
    return Request(at, request.input_tokens, request.output_tokens)
