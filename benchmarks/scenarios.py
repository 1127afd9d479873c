"""The workloads, hardware and objectives on which scheduling is measured."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import click

from baton_core.pool.spec import InferencePool
from baton_lab.results import Record, Run
from baton_lab.workloads import Request, Workload, between, load_trace

ENGINES = 8
SEEDS = 3
BASELINES = ("kv-cost", "sticky", "load", "cache-aware", "queue-depth", "round-robin")
CONDITIONAL_BASELINES = ("load", "sticky", "kv-cost")  # under `disaggregate: auto`, they serve some requests whole

_MOONCAKE = "*conversation_trace.jsonl*"
_AZURE_CONVERSATION = "AzureLLMInferenceTrace_conv.csv*"
_AZURE_CODE = "AzureLLMInferenceTrace_code.csv*"
_H200 = "h200-llama-8b"
_70B = "h100-llama-70b"
# Shorter conversations than the preset's, so that new ones keep arriving for twice as long as one lasts.
_AGENTS = Workload().changed(preset="agent", turns="3-9", output_tokens="50-200", pause="500ms", requests=6000)
# Histories and pauses are each about a fifteenth of a coding agent's.
SMALL_SESSIONS = Workload().changed(
    input_tokens="5000-9000",
    prefix_tokens=1024,
    output_tokens="20-60",
    turns="20-60",
    turn_tokens="20-100",
    pause="1s",
)


def pool_of(spec: Mapping[str, object]) -> InferencePool:
    spec = {"model": {"name": "benchmark"}, **spec}
    return InferencePool.model_validate({"metadata": {"name": "benchmark"}, "spec": spec})


def served_within(run: Run, seconds: float) -> list[Record]:
    """What a timed loop is credited with, since its later turns come from fewer and fewer users."""
    return [record for record in run.records if record.ok and (record.finished_at or 0) <= seconds]


class Guess(NamedTuple):
    """Where a search begins. A good one saves time."""

    policy: str
    prefill: int
    rate: float


class Scenario(NamedTuple):
    name: str
    title: str
    trace: str | None  # a pattern for the file's name; None for generated agent conversations
    profile: str
    ttft: str
    tpot: str
    likely_baseline: Guess
    likely_latency: Guess

    def requests(self, traces: Path, half: int, seed: int = 0) -> list[Request]:
        """The first (0) or second (1) half of the trace's time. Each half and seed generates other traffic."""
        if self.trace is None:
            return _AGENTS.changed(seed=2 * seed + half).build()
        path = next(traces.glob(self.trace), None)
        if not path:
            raise click.ClickException(f"{traces} has no file like {self.trace}; docs/results.md says where it is")
        requests = load_trace(path)
        middle = requests[-1].at / 2
        return between(requests, middle, 2 * middle + 1) if half else between(requests, 0, middle)

    def pool(self, prefill: int, engines: int = ENGINES, **router: object) -> InferencePool:
        """A pool with so many prefill engines. With none it is aggregated."""
        spec: dict[str, object] = {
            "decode": {"replicas": engines - prefill},
            "objectives": {"ttft": self.ttft, "tpot": self.tpot},
            "router": router,
        }
        if prefill:
            spec["prefill"] = {"replicas": prefill}
        else:
            spec["topology"] = "Aggregated"
            router.pop("disaggregate", None)
        return pool_of(spec)


SCENARIOS = (
    Scenario(
        "mooncake",
        "Mooncake conversation",
        _MOONCAKE,
        _H200,
        "3s",
        "50ms",
        Guess("sticky", 0, 16),
        Guess("latency", 4, 18),
    ),
    Scenario(
        "azure-conversation",
        "Azure conversation",
        _AZURE_CONVERSATION,
        _H200,
        "1s",
        "50ms",
        Guess("kv-cost", 0, 202),
        Guess("latency", 3, 218),
    ),
    Scenario(
        "azure-code", "Azure code", _AZURE_CODE, _H200, "1s", "50ms", Guess("kv-cost", 6, 62), Guess("latency", 6, 88)
    ),
    Scenario(
        "agents", "Agent conversations", None, _H200, "1s", "50ms", Guess("sticky", 0, 76), Guess("latency", 0, 90)
    ),
    Scenario(
        "mooncake-70b",
        "Mooncake conversation",
        _MOONCAKE,
        _70B,
        "15s",
        "80ms",
        Guess("kv-cost", 5, 1.9),
        Guess("latency", 5, 2.2),
    ),
    Scenario(
        "azure-conversation-70b",
        "Azure conversation",
        _AZURE_CONVERSATION,
        _70B,
        "2s",
        "80ms",
        Guess("kv-cost", 5, 21.5),
        Guess("latency", 4, 24.5),
    ),
    Scenario(
        "azure-code-70b",
        "Azure code",
        _AZURE_CODE,
        _70B,
        "2s",
        "80ms",
        Guess("kv-cost", 7, 5),
        Guess("latency", 7, 10.7),
    ),
    Scenario(
        "agents-70b",
        "Agent conversations",
        None,
        _70B,
        "2s",
        "80ms",
        Guess("sticky", 4, 9.7),
        Guess("latency", 4, 10),
    ),
)
