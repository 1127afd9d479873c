"""Sets the built-in 8B profile beside the measured runs of its model, and beside what an H200 can do at best."""

from collections.abc import Iterator

from baton_lab.timing import load_profile
from benchmarks.measured_runs.runs import MeasuredRun, replay

MODEL = "nvidia/Llama-3.1-8B-Instruct-FP8"

# Llama-3.1-8B, from its config.
_WEIGHTS_IN_LAYERS = 6.98e9
_FLOPS_PER_PAIR = 4 * 32 * 4096  # two products, in each layer, over its width
_FP8_KV_BYTES_PER_TOKEN = 65_536
# The H200's data sheet.
_FP8_FLOPS_PER_SECOND = 1979e12
_MEMORY_BYTES_PER_SECOND = 4.8e12


def table(runs: list[MeasuredRun]) -> Iterator[str]:
    profile = load_profile("h200-llama-8b")
    yield "| Tokens in, out | Users | Prompt tokens/s | Least share of the GPU | TPOT ratio | With prompts cached |"
    yield "|---|--:|--:|--:|--:|--:|"
    ours = [run for run in runs if run.model == MODEL and run.setup.parallelism.gpus == profile.gpus]
    for run in sorted(ours, key=_least_busy_share, reverse=True):
        ratios = [replay(run, profile, cached_share).tpot_ms / run.measured.tpot_ms for cached_share in (0, 1)]
        cells = [
            f"{run.input_tokens:,}, {run.output_tokens:,}",
            str(run.users_per_rank),
            f"{round(_requests_per_second(run) * run.input_tokens, -3):,.0f}",
            f"{_least_busy_share(run):.0%}",
            *(f"{ratio:.2f}" for ratio in ratios),
        ]
        yield f"| {' | '.join(cells)} |"


def _requests_per_second(run: MeasuredRun) -> float:
    request_ms = run.measured.ttft_ms + (run.output_tokens - 1) * run.measured.tpot_ms
    return 1000 * run.users_per_rank / request_ms


def _least_busy_share(run: MeasuredRun) -> float:
    """The GPU time that a second of the run needs if nothing is cached, with every kernel at its peak."""
    flops = 2 * _WEIGHTS_IN_LAYERS * (run.input_tokens + run.output_tokens) + _FLOPS_PER_PAIR * run.input_tokens**2 / 2
    bytes_read = _FP8_KV_BYTES_PER_TOKEN * run.output_tokens * (run.input_tokens + run.output_tokens / 2)
    return _requests_per_second(run) * (flops / _FP8_FLOPS_PER_SECOND + bytes_read / _MEMORY_BYTES_PER_SECOND)
