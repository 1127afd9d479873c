"""Reads vLLM's `/metrics` page.

The page is 75 KB and a router reads one per engine every scrape interval, so only the wanted lines are looked at.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(slots=True)
class Sample:
    """One data-parallel rank's figures at one moment. None means that the engine did not say, never zero."""

    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None  # 0 to 1, leased blocks included
    kv_capacity_tokens: float | None = None
    # Counters since the engine started.
    generated_tokens: float | None = None
    computed_prompt_tokens: float | None = None  # neither cached nor pulled
    steps: float | None = None
    token_gaps: float | None = None
    token_gap_seconds: float | None = None
    started_at: float | None = None  # Unix time; vLLM leaves it out when it runs several API servers


_FIELDS = {
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"kv_cache_usage_perc": "kv_usage",
    b"cache_config_info": "kv_capacity_tokens",
    b"generation_tokens_total": "generated_tokens",
    b"prompt_tokens_by_source_total": "computed_prompt_tokens",
    b"iteration_tokens_total_count": "steps",
    b"inter_token_latency_seconds_count": "token_gaps",
    b"inter_token_latency_seconds_sum": "token_gap_seconds",
}
_WANTED = re.compile(rb"\nvllm:(%b)(\{.*\})? (\S+)" % b"|".join(_FIELDS))
_RANK = re.compile(rb'[{,]engine="(\d+)"')
_CAPACITY = re.compile(rb'[{,]kv_cache_size_tokens="(\d+)"')
_STARTED = re.compile(rb"\nprocess_start_time_seconds (\S+)")


def read_samples(page: bytes) -> dict[int, Sample]:
    """The sample of each data-parallel rank."""
    page = b"\n" + page
    started = _STARTED.search(page)
    samples: defaultdict[int, Sample] = defaultdict(lambda: Sample(started_at=float(started[1]) if started else None))
    for name, labels, value in _WANTED.findall(page):
        if name == b"cache_config_info":
            value = capacity[1] if (capacity := _CAPACITY.search(labels)) else "nan"
        elif name == b"prompt_tokens_by_source_total" and b'source="local_compute"' not in labels:
            continue
        rank = _RANK.search(labels)
        number = float(value)
        setattr(samples[int(rank[1]) if rank else 0], _FIELDS[name], number if math.isfinite(number) else None)
    return dict(samples)
