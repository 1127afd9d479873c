"""Runs of aggregated vLLM on real GPUs, and their replay in the simulator."""

import csv
import functools
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from baton_core.documents import parse
from baton_core.pool.spec import InferencePool
from baton_lab.profiling.estimate import estimate_profile
from baton_lab.profiling.gpus import find_gpu
from baton_lab.profiling.setup import Parallelism, Setup
from baton_lab.simulator import simulate
from baton_lab.timing import Profile
from baton_lab.workloads import Request
from baton_lab.workloads.arrivals import closed_loop
from baton_lab.workloads.request import Part

# The file gives a model's name and a precision. These are the checkpoints, where the name alone is not one whose config
# aiconfigurator holds. Its `fp4` for gpt-oss is the model's own MXFP4.
_CHECKPOINTS = {
    ("meta-llama/Llama-3.1-70B", "fp8"): ("meta-llama/Meta-Llama-3.1-70B", "fp8"),
    ("meta-llama/Llama-3.1-70B", "fp4"): ("meta-llama/Meta-Llama-3.1-70B", "nvfp4"),
    ("nvidia/Llama-3.1-8B-Instruct-FP8", "fp8"): ("meta-llama/Meta-Llama-3.1-8B", "fp8"),
    ("Qwen/Qwen3-32B", "fp8"): ("Qwen/Qwen3-32B", "fp8"),
    ("MiniMaxAI/MiniMax-M2.5", "fp4"): ("nvidia/MiniMax-M2.5-NVFP4", None),
    ("moonshotai/Kimi-K2.5", "fp4"): ("nvidia/Kimi-K2.5-NVFP4", None),
}
_REQUESTS_PER_USER = 5


class Times(NamedTuple):
    ttft_ms: float
    tpot_ms: float


@dataclass(frozen=True)
class MeasuredRun:
    model: str
    setup: Setup
    input_tokens: int
    output_tokens: int
    users_per_rank: int
    measured: Times


def read_runs(path: Path) -> list[MeasuredRun]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [_run(row) for row in csv.DictReader(file)]


def _run(row: dict[str, str]) -> MeasuredRun:
    model = row["model_path"]
    checkpoint, quantization = _CHECKPOINTS.get((model, row["precision"]), (model, None))
    tensor = int(row["tp_size"])
    expert_gpus = int(row["moe_tp_size"]) * int(row["moe_ep_size"])
    data = int(row["attention_dp_size"] or max(1, expert_gpus // tensor))
    # The file does not give the KV cache's type. aiconfigurator takes it to be FP8 beside FP8 and NVFP4 weights.
    has_fp8_cache = row["precision"] in ("fp8", "fp4") and "gpt-oss" not in model
    setup = Setup(
        model=checkpoint,
        gpu=find_gpu(row["system"]),
        parallelism=Parallelism(tensor, data, expert=int(row["moe_ep_size"]) > 1),
        quantization=quantization,
        kv_cache_dtype="fp8" if has_fp8_cache else None,
    )
    measured = Times(float(row["silicon_ttft_ms"]), float(row["silicon_tpot_ms"]))
    return MeasuredRun(model, setup, int(row["isl"]), int(row["osl"]), int(row["batch_size"]), measured)


estimated_profile = functools.cache(estimate_profile)


def replay(run: MeasuredRun, profile: Profile, cached_share: float = 0) -> Times:
    """The mean times of one rank's users, once they are out of step and until the first of them stops."""
    users = run.users_per_rank
    shared = Part(0, int(cached_share * run.input_tokens))
    requests = []
    for index in range(users * _REQUESTS_PER_USER):
        parts = (shared, Part.unshared(index, run.input_tokens - shared.tokens))
        request = Request(0, run.input_tokens, run.output_tokens, parts)
        if index < users:  # first answers of every length spread the users out
            request = replace(request, output_tokens=max(2, run.output_tokens * (index + 1) // users))
        requests.append(request)
    records = simulate(_lone_engine(), closed_loop(requests, users), profile).records
    steady = records[2 * users : -users]
    return Times(
        1000 * statistics.fmean(_known(record.ttft_seconds) for record in steady),
        1000 * statistics.fmean(_known(record.tpot_seconds) for record in steady),
    )


def _known(seconds: float | None) -> float:
    assert seconds is not None, "a request failed"
    return seconds


def _lone_engine() -> InferencePool:
    """The measured engines had no router, and round-robin holds no request back."""
    router = {"policy": "round-robin", "scrapeInterval": "5s"}
    spec = {"model": {"name": "m"}, "topology": "Aggregated", "router": router}
    return parse(InferencePool, {"metadata": {"name": "replay"}, "spec": spec}, "the replayed pool")
