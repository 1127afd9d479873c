import subprocess
import sys
from pathlib import Path

from benchmarks.router.chunks import CASES


def test_every_kind_of_chunk_comes_through_the_router_and_is_measured():
    command = [sys.executable, "-m", "benchmarks.router.chunks", "--rounds=1", "--streams=2", "--chunks=4"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert [row.split(" | ")[0] for row in done.stdout.splitlines()[2:]] == [f"| {case.name}" for case in CASES]
