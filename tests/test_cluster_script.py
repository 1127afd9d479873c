"""What e2e/cluster/run.sh does on a machine that cannot host the cluster."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_the_cluster_tests_are_skipped_with_advice_but_never_on_ci(tmp_path, ci, status):
    (tmp_path / "uname").write_text("#!/bin/sh\necho Darwin arm64\n")
    (tmp_path / "uname").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CI": ci}
    done = subprocess.run([Path(__file__).parents[1] / "e2e/cluster/run.sh"], env=env, capture_output=True, text=True)
    assert done.returncode == status and "it needs Linux on x86_64" in done.stderr
    assert ("SKIPPED" in done.stderr and "BATON_TEST_CONTEXT" in done.stderr) == (not ci)
