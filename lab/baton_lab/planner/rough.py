"""Rates worked out from a workload's means, with no simulation. They only say which deployments to try first."""

import bisect
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton_core.pool.scheduling import Objectives
from baton_core.quantities import parse_bytes
from baton_lab.planner.candidate import Deployment
from baton_lab.timing import Profile
from baton_lab.workloads import Request

_USABLE_SHARE = 0.85  # of an engine's time and of its KV cache, since arrivals are uneven


@dataclass(frozen=True)
class Prompts:
    """The prefill of the mean request, and of a long one, which nine in ten are quicker than."""

    tokens: float
    pairs: float
    long_tokens: int
    long_cached_tokens: int


@dataclass(frozen=True)
class Shape:
    """What matters of a workload."""

    cached: Prompts  # if each conversation's last turn is still cached
    uncached: Prompts
    output_tokens: float
    context_tokens: float  # of a request that is decoding
    pause_seconds: float  # after a request, until its conversation's next turn
    longest_tokens: int

    @property
    def has_sessions(self) -> bool:
        return self.cached != self.uncached


def shape_of(requests: Sequence[Request]) -> Shape:
    shared = [sum(part.tokens for part in request.parts[: request.system_parts]) for request in requests]
    cached = shared.copy()
    pause_seconds = 0.0
    for index, request in enumerate(requests):
        if request.after is not None and request.is_follow_up:
            last_turn = requests[request.after]
            cached[index] = last_turn.input_tokens + last_turn.output_tokens
            pause_seconds += request.at
    outputs = [request.output_tokens for request in requests]
    return Shape(
        cached=_prompts(requests, cached),
        uncached=_prompts(requests, shared),
        output_tokens=statistics.fmean(outputs),
        context_tokens=statistics.fmean([each.input_tokens + each.output_tokens / 2 for each in requests], outputs),
        pause_seconds=pause_seconds / len(requests),
        longest_tokens=max(request.input_tokens + request.output_tokens for request in requests),
    )


def _prompts(requests: Sequence[Request], cached_tokens: list[int]) -> Prompts:
    prompts = []
    for request, known in zip(requests, cached_tokens, strict=True):
        cached = min(known, request.input_tokens - 1)
        prompts.append((request.input_tokens - cached, cached))
    long_tokens, long_cached = sorted(prompts)[len(prompts) * 9 // 10]
    return Prompts(
        tokens=statistics.fmean(tokens for tokens, _ in prompts),
        pairs=statistics.fmean(tokens * (cached + tokens / 2) for tokens, cached in prompts),
        long_tokens=long_tokens,
        long_cached_tokens=long_cached,
    )


class Load(NamedTuple):
    """One rank at its limit."""

    rate: float
    decoding: int = 0


def rough_rate(deployment: Deployment, shape: Shape, objectives: Objectives) -> float:
    """The requests a second that it may keep up."""
    prefill, decode = deployment.layout
    tier_bytes = parse_bytes(deployment.kv_offload or "0")
    decode_ranks = deployment.decode * decode.ranks
    whole_rate = decode_ranks * whole_load(decode, shape, objectives, tier_bytes).rate
    decode_rate = decode_ranks * _load(decode, shape, None, objectives).rate
    if not (prefill and decode_rate):
        return whole_rate
    prefill_rate = deployment.prefill * prefill.ranks * _prefill_rate(prefill, shape, objectives, tier_bytes)
    link_rate = _USABLE_SHARE * decode_ranks / decode.transfer_seconds(round(shape.cached.tokens))
    handoff_rate = min(prefill_rate, decode_rate, link_rate)
    return handoff_rate + whole_rate * (1 - handoff_rate / decode_rate)  # decode engines with room serve requests whole


@functools.cache
def whole_load(profile: Profile, shape: Shape, objectives: Objectives, tier_bytes: int = 0) -> Load:
    """Of a rank that serves requests whole."""
    cached = _load(profile, shape, shape.cached, objectives)
    uncached = _load(profile, shape, shape.uncached, objectives)
    rate = min(cached.rate, _rate_that_stays_cached(profile, shape, objectives, tier_bytes))
    return max(cached._replace(rate=rate), uncached)


@functools.cache
def _prefill_rate(profile: Profile, shape: Shape, objectives: Objectives, tier_bytes: int) -> float:
    def rate(prompts: Prompts) -> float:
        prompts_in_a_step = profile.max_batched_tokens / prompts.tokens
        step_seconds = profile.step.seconds(profile.max_batched_tokens, prompts.pairs * prompts_in_a_step)
        return _prefill_utilization(profile, prompts, objectives) * prompts_in_a_step / step_seconds

    cached_rate = min(rate(shape.cached), _rate_that_stays_cached(profile, shape, objectives, tier_bytes))
    return max(cached_rate, rate(shape.uncached))


def _prefill_utilization(profile: Profile, prompts: Prompts, objectives: Objectives) -> float:
    """A queue grows as utilization / (1 - utilization), and must fit in what a long prompt leaves of the TTFT."""
    seconds = profile.prefill_seconds(prompts.long_tokens + prompts.long_cached_tokens, prompts.long_cached_tokens)
    return max(0, min(1 - seconds / objectives.ttft, _USABLE_SHARE))


def _rate_that_stays_cached(profile: Profile, shape: Shape, objectives: Objectives, tier_bytes: int) -> float:
    room_tokens = max(profile.kv_tokens, tier_bytes / profile.ranks / profile.kv_bytes_per_token)
    turn_seconds = shape.pause_seconds + shape.output_tokens * objectives.tpot / 2
    return _USABLE_SHARE * room_tokens / shape.context_tokens / turn_seconds


@functools.cache
def _load(profile: Profile, shape: Shape, prompts: Prompts | None, objectives: Objectives) -> Load:
    """The largest batch that fits and meets the TPOT objective, while reading these prompts for it or none."""
    most = min(profile.max_sequences, int(_USABLE_SHARE * profile.kv_tokens / shape.context_tokens))
    decoding = bisect.bisect(
        range(1, most + 1), objectives.tpot, key=lambda batch: _token_seconds(profile, shape, prompts, batch)
    )
    if _token_seconds(profile, shape, None, 1) > objectives.tpot:
        return Load(0)
    decoding = max(decoding, 1)  # a request that is alone waits for no prompt
    seconds = _token_seconds(profile, shape, prompts, decoding)
    utilization = _prefill_utilization(profile, prompts, objectives) if prompts else _USABLE_SHARE
    return Load(utilization * decoding / (seconds * shape.output_tokens), decoding)


def _token_seconds(profile: Profile, shape: Shape, prompts: Prompts | None, decoding: int) -> float:
    """Prompts come in chunks, so some steps have one and the rest only decode."""
    context_tokens = decoding * shape.context_tokens
    decode_seconds = profile.step.seconds(decoding=decoding, context_tokens=context_tokens)
    if not prompts:
        return decode_seconds
    tokens_per_step = prompts.tokens * decoding / shape.output_tokens
    chunk = max(tokens_per_step, min(prompts.tokens, profile.max_batched_tokens))
    mixed_seconds = profile.step.seconds(chunk, prompts.pairs * chunk / prompts.tokens, decoding, context_tokens)
    return decode_seconds + (mixed_seconds - decode_seconds) * tokens_per_step / chunk
