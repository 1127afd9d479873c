"""Does a measured profile predict a real engine? Profiles vLLM, then plays workloads that the profile has not seen.

    python -m benchmarks.prediction examples/cpu.yaml --vllm PATH

The pool is run as one aggregated engine. The workloads suit a CPU engine, and the machine must be otherwise idle.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
import uvloop

from baton.runner import Runner
from baton_core.pool.spec import InferencePool, load_pool
from baton_lab.load import Target, run_load
from baton_lab.results import format_seconds, summarize
from baton_lab.simulator import simulate
from baton_lab.timing import load_profile
from baton_lab.workloads import Workload

_WORKLOADS = {
    "Poisson arrivals": {"rate": 0.25, "requests": 20, "input_tokens": "100-500", "output_tokens": "10-40"},
    "4 users": {"concurrency": 4, "requests": 20, "input_tokens": "100-400", "output_tokens": "20-60"},
}


@click.command(help=__doc__)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--vllm", type=click.Path(exists=True, path_type=Path))
def main(file: Path, vllm: Path | None) -> None:
    manifest = load_pool(file).manifest()
    spec = {name: value for name, value in manifest["spec"].items() if name not in ("prefill", "router")}
    pool = InferencePool.model_validate(manifest | {"spec": spec | {"topology": "Aggregated"}})
    with Runner(pool, port=0, vllm=vllm) as runner, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "measured.yaml"
        limit = ["--max-batched-tokens", str(pool.spec.decode.max_batched_tokens or 8192), "--max-length", "1024"]
        subprocess.run(
            [sys.executable, "-m", "baton", "profile", runner.engines[0].url, *limit, "-o", path], check=True
        )
        profile = load_profile(path)
        click.echo(f"{path.read_text()}\n| Workload | Median | Real | Simulated | Error |\n{'|---' * 5}|")
        for title, fields in _WORKLOADS.items():
            requests = Workload().changed(**fields).build()
            run = uvloop.run(run_load(Target(runner.url, pool.spec.model.served_as), requests))
            real = summarize(run.records, pool.spec.objectives)
            predicted = summarize(simulate(pool, requests, profile).records, pool.spec.objectives)
            if real.failed:
                raise click.ClickException(f"requests failed: {real.errors}")
            for name in ("ttft", "tpot"):
                real_seconds = getattr(real, f"{name}_seconds").p50
                predicted_seconds = getattr(predicted, f"{name}_seconds").p50
                times = f"{format_seconds(real_seconds)} | {format_seconds(predicted_seconds)}"
                click.echo(f"| {title} | {name.upper()} | {times} | {predicted_seconds / real_seconds - 1:+.0%} |")


if __name__ == "__main__":
    main()
