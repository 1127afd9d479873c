"""Tests on a real Slurm. They run on its login node, under run.sh."""

import os
import socket

import pytest

from e2e.slurm.jobs import eventually, pool_processes, run


@pytest.fixture(autouse=True)
def _idle_cluster():
    assert socket.gethostname() == "login" and "SLURM_CONF" in os.environ, "run these tests with e2e/slurm/run.sh"
    yield
    run("scancel", "--partition=test")
    eventually(lambda: not run("squeue", "--noheader") and not pool_processes(), pool_processes)


@pytest.fixture
def simulated_vllm(tmp_path, monkeypatch):
    """Puts on PATH a `vllm` that says where it runs and then is a simulated engine, so that pools are given GPUs."""
    path = tmp_path / "bin/vllm"
    path.parent.mkdir()
    path.write_text(
        """#!/bin/sh
echo "on $(hostname) with GPUs $CUDA_VISIBLE_DEVICES: $*"
shift
exec baton simulated-engine "$@"
"""
    )
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
    return path
