"""The CPU and memory of Baton's router as ratios to vllm-router's, in alternating rounds.

pip install vllm-router==0.1.17   # in an environment of its own
python -m benchmarks.router.cost PATH/TO/vllm-router
"""

import contextlib
import gc
import statistics
from pathlib import Path
from typing import NamedTuple

import click
import uvloop

from benchmarks.router import rig
from benchmarks.router.load import Load


class Case(NamedTuple):
    name: str
    target: float
    requests: int
    concurrency: int
    prompt_bytes: int = 0
    chunks: int = 0  # of each stream; 0 for a reply that is not streamed
    opening_seconds: float = 0  # over which the clients begin
    always_split: bool = True  # as the peer does; otherwise Baton chooses, as it does by default


CASES = [
    Case("CPU per small request (µs)", 1.25, 4000, 16),
    Case("The same, with `disaggregate: auto` (µs)", 1.25, 4000, 16, always_split=False),
    Case("CPU per request with a 100 KB prompt (µs)", 0.7, 800, 16, prompt_bytes=100_000),
    Case("The same 100 KB, with `disaggregate: auto` (µs)", 0.7, 800, 16, prompt_bytes=100_000, always_split=False),
    Case("CPU per streamed chunk, 64 streams (µs)", 1.0, 128, 64, chunks=256),
    Case("CPU per streamed chunk, 512 streams (µs)", 1.0, 512, 512, chunks=256),
]
MEMORY = "Peak memory at 512 streams (MB)"


async def measure(router: rig.Running, case: Case) -> float:
    """Microseconds of the router's CPU per request, or per chunk with the request's own cost included."""
    with contextlib.closing(Load(router.url, prompt_bytes=case.prompt_bytes, stream=bool(case.chunks))) as load:
        # The first run fills the connection pools.
        replies = await load.run(max(case.concurrency, 100), case.concurrency, 4, case.opening_seconds)
        before = router.cpu_seconds
        replies += await load.run(case.requests, case.concurrency, case.chunks or 16, case.opening_seconds)
        used = router.cpu_seconds - before
    for reply in replies:
        reply.check()
    return used * 1e6 / case.requests / (case.chunks or 1)


@click.command(help=__doc__)
@click.argument("vllm_router", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--rounds", default=5, type=click.IntRange(1))
def main(vllm_router: Path, rounds: int) -> None:
    gc.disable()
    figures: dict[str, tuple[list[float], list[float]]] = {
        name: ([], []) for name in (*(c.name for c in CASES), MEMORY)
    }
    with rig.light_engines() as strict, rig.light_engines(serve_whole=True) as lenient:
        for number in range(rounds):
            for case in CASES:
                baton = (strict, rig.ALWAYS_SPLIT) if case.always_split else (lenient, "--disaggregate=auto")
                for side in (0, 1) if number % 2 else (1, 0):
                    with rig.peer(vllm_router, strict) if side else rig.baton(*baton) as router:
                        figures[case.name][side].append(uvloop.run(measure(router, case)))
                        if case is CASES[-1]:
                            figures[MEMORY][side].append(router.memory_mb())
                    gc.collect()
    targets = {case.name: case.target for case in CASES} | {MEMORY: 1.0}
    print("| Measure | Baton | vllm-router | Ratio (range over rounds) | Target |\n|---|---|---|---|---|")
    for name, (ours, theirs) in figures.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(
            f"| {name} | {statistics.median(ours):.1f} | {statistics.median(theirs):.1f} | {ratio} | {targets[name]} |"
        )


if __name__ == "__main__":
    main()
