"""Estimates the engine time that a workload needs, which tells a search where to begin."""

from collections.abc import Sequence
from typing import NamedTuple

from baton_core.pool.scheduling import Objectives
from baton_lab.timing import Profile
from baton_lab.workloads import Request

_LIKELY_UTILIZATION = 0.85


class Work(NamedTuple):
    """The engine time of the mean request."""

    prefill_seconds: float
    seconds: float

    @property
    def likely_rate_per_engine(self) -> float:
        return _LIKELY_UTILIZATION / self.seconds


def estimate_work(requests: Sequence[Request], profile: Profile, objectives: Objectives) -> Work:
    """With full batches, and with each conversation's last prompt cached."""
    step = profile.step
    base_seconds = step.seconds()
    prefill_seconds = 0.0
    decode_seconds = 0.0
    for request in requests:
        prompt = request.input_tokens
        output = request.output_tokens
        uncached = prompt
        if request.after is not None and request.is_follow_up:
            uncached = max(1, prompt - requests[request.after].input_tokens)
        prefill_seconds += step.seconds(prefill_tokens=uncached, prefill_pairs=uncached * (prompt - uncached / 2))
        prefill_seconds -= base_seconds * max(0, 1 - uncached / profile.max_batched_tokens)
        decode_seconds += step.seconds(decoding=output, context_tokens=output * (prompt + output / 2))
        decode_seconds -= base_seconds * max(0, 1 - output / profile.max_sequences)
    useful_share_of_step = max(0.1, 1 - base_seconds / objectives.tpot)
    seconds = prefill_seconds + decode_seconds / useful_share_of_step
    return Work(prefill_seconds / len(requests), seconds / len(requests))
