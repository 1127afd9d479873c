import json
import subprocess
import sys
from pathlib import Path

import pytest


def run_chaos(*flags):
    command = [sys.executable, "-m", "benchmarks.router.chaos", "--requests=600", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcome = json.loads(done.stdout)
    assert (outcome["requests"], outcome["failed"], outcome["wrong"], outcome["blocks_left_held"]) == (600, 0, 0, 0)
    streams = outcome["sampled_agent_streams"]
    assert (len(streams), sum(streams.values())) == (3, 300)
    return outcome


@pytest.mark.parametrize("disaggregate", ["auto", "always"])
def test_no_request_is_lost_while_engines_are_killed_stalled_drained_and_restarted(disaggregate):
    kinds = [f"--kind={kind}" for kind in ("kill", "stall", "drain", "restart")]
    outcome = run_chaos("--faults=8", "--disaggregate", disaggregate, *kinds)
    assert outcome["faults"] == {"kill": 2, "stall": 2, "drain": 2, "restart": 2}
    assert outcome["failovers"]


def test_no_request_is_lost_while_engines_are_slow_asleep_or_refusing():
    outcome = run_chaos("--faults=3", "--disaggregate=always", "--kind=sleep", "--kind=refuse", "--kind=slow")
    assert outcome["faults"] == {"slow": 1, "sleep": 1, "refuse": 1}
    assert outcome["failovers"]
