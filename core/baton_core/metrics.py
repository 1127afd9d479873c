"""Reads vLLM's `/metrics` page.

The page is 75 KB and a router reads one per engine every scrape interval, so only the wanted lines are looked at.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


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
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:generation_tokens_total": "generated_tokens",
    "vllm:iteration_tokens_total_count": "steps",
    "vllm:inter_token_latency_seconds_count": "token_gaps",
    "vllm:inter_token_latency_seconds_sum": "token_gap_seconds",
}


def series(page: bytes, name: str) -> Iterator[tuple[dict[str, str], float]]:
    """The labels and value of each line of one metric, on any Prometheus text page."""
    for match in re.finditer(rb"\n%b(\{.*\})? (\S+)" % re.escape(name.encode()), b"\n" + page):
        yield dict(_LABEL.findall((match[1] or b"").decode(errors="replace"))), float(match[2])


def total(page: bytes, name: str, **labels: str) -> float | None:
    """The sum of one metric over the lines that have these labels, or None if there is no such line."""
    values = [value for found, value in series(page, name) if labels.items() <= found.items()]
    return sum(values) if values else None


def read_samples(page: bytes) -> dict[int, Sample]:
    """The sample of each data-parallel rank."""
    samples: dict[int, Sample] = {}

    def of(labels: dict[str, str]) -> Sample:
        return samples.setdefault(int(labels.get("engine", 0)), Sample())

    for name, field in _FIELDS.items():
        for labels, value in series(page, name):
            setattr(of(labels), field, value)
    for labels, value in series(page, "vllm:prompt_tokens_by_source_total"):
        if labels.get("source") == "local_compute":
            of(labels).computed_prompt_tokens = value
    for labels, _ in series(page, "vllm:cache_config_info"):
        if labels.get("kv_cache_size_tokens", "").isdigit():
            of(labels).kv_capacity_tokens = float(labels["kv_cache_size_tokens"])
    for sample in samples.values():
        sample.started_at = total(page, "process_start_time_seconds")
    return samples
