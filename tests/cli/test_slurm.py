"""What needs no Slurm: where engines go, and what is refused before Slurm is asked. e2e/slurm has the rest."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import baton
from baton.main import main
from baton.runner.slurm.job import without_job_options
from baton.runner.slurm.placement import Shape, needs, place
from baton.runner.slurm.step import nodes_of, step_name
from baton_core.errors import BatonError, InputError

ROOT = Path(__file__).parents[2]
POOL = str(ROOT / "examples/simulated.yaml")
SWEEP = str(ROOT / "examples/sweep/sweep.yaml")


def engines(*shapes):
    return {f"e{index}": Shape(*shape) for index, shape in enumerate(shapes)}


def nodes(*gpus):
    return {f"n{index}": count for index, count in enumerate(gpus)}


def test_engines_are_packed_and_the_widest_chooses_first():
    assert place(engines((1, 2), (1, 2)), nodes(4, 4)) == {"e0": ["n0"], "e1": ["n0"]}
    assert place(engines((1, 2), (1, 4), (1, 2)), nodes(4, 4)) == {"e0": ["n1"], "e1": ["n0"], "e2": ["n1"]}


def test_engines_are_spread_where_packing_would_leave_one_too_few_nodes():
    assert place(engines((2, 1), (2, 1), (2, 1)), nodes(2, 2, 2))
    assert place(engines((1, 2), (1, 2), (2, 1)), nodes(4, 4))


def test_engines_that_need_no_gpu_are_spread():
    assert place(engines((1, 0), (1, 0), (1, 0)), nodes(8, 0)) == {"e0": ["n0"], "e1": ["n1"], "e2": ["n0"]}


def test_an_engine_is_not_split_over_the_gpus_that_two_nodes_have_left():
    assert place(engines((1, 4)), nodes(2, 2)) is None


@pytest.mark.parametrize(
    ("shapes", "node_gpus", "needed"),
    [([(1, 1), (1, 1)], 8, (1, 2)), ([(1, 3)] * 3, 4, (3, 4)), ([(2, 8), (1, 8)], 0, (3, 8)), ([(3, 0)], 8, (3, 0))],
)
def test_the_smallest_allocation_is_named(shapes, node_gpus, needed):
    assert needs(engines(*shapes), node_gpus) == Shape(*needed)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 8)), min_size=1, max_size=8), st.integers(0, 8))
def test_the_allocation_that_is_named_holds_each_engine_on_gpus_of_its_own(shapes, node_gpus):
    wanted = engines(*shapes)
    needed = needs(wanted, node_gpus)
    placement = place(wanted, nodes(*[needed.gpus_per_node] * needed.nodes))
    used = Counter()
    for name, shape in wanted.items():
        assert len(set(placement[name])) == shape.nodes
        used.update(dict.fromkeys(placement[name], shape.gpus_per_node))
    assert max(used.values()) <= needed.gpus_per_node


def test_an_engines_steps_are_found_in_the_order_of_their_ranks():
    ranks = {"decode-0-worker-10": "c", "decode-0": "a", "decode-0-worker-2": "b"}
    steps = [(step_name("p", name, 20001), node) for name, node in ranks.items()]
    assert nodes_of(20001, [*steps, (step_name("p", "decode-1", 20003), "d"), ("batch", "a")]) == ["a", "b", "c"]


def test_steps_keep_the_way_to_slurm_but_not_the_options_of_the_job():
    kept = {"PATH": "/bin", "SLURM_CONF": "/etc/slurm.conf", "SLURM_CONF_SERVER": "head"}
    assert without_job_options(kept | {"SLURM_NTASKS": "8", "SRUN_CPUS_PER_TASK": "1"}) == kept


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["up", POOL, "--on", "slurm"], "not a Slurm job"),
        (["sweep", SWEEP, "--on", "slurm"], "not a Slurm job"),
        (["up", POOL, "--srun-args", "--label"], "--srun-args is for --on slurm"),
        (["sweep", SWEEP, "--on", "local", "--trusted-network"], "--trusted-network is for --on slurm"),
        (["up", POOL, "--on", "slurm", "--srun-args", "'--label"], "options for srun cannot be read"),
        (["up", POOL, "--on", "slurm", "--srun-args", "image.sqsh"], "must be options"),
        (["up", POOL, "--on", "slurm", "--srun-args", "--label true"], "--name=value, and not 'true'"),
        (["up", POOL, "--on", "slurm", "--srun-args", "--export=HF_HOME=/x"], "would lose their key"),
        (["up", POOL, "--on", "slurm", "--srun-args", "--expo=NONE"], "would lose their key"),
        (["up", POOL, "--on", "slurm", "--srun-args", "--input=none"], "--input cannot be changed"),
    ],
)
def test_a_command_that_cannot_work_says_why_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner(env={"SLURM_JOB_ID": None}).invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_job_without_slurms_commands_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BatonError, match="`scontrol` is not on PATH"):
        baton.Pool.from_manifest(POOL, on="slurm", log_dir=tmp_path).start()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"on": "cluster"}, 'on must be "local" or "slurm"'),
        ({"srun_args": ["--label"]}, 'are for on="slurm"'),
        ({"on": "slurm", "srun_args": 5}, "srun_args must be"),
        ({"on": "slurm", "trusted_network": "no"}, "trusted_network must be True or False"),
    ],
)
def test_python_names_a_bad_setting(settings, message):
    with pytest.raises(InputError, match=message):
        baton.Pool.from_manifest(POOL, **settings)


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_the_tests_on_slurm_are_skipped_with_the_reason_but_never_on_ci(tmp_path, ci, status):
    (tmp_path / "unshare").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CI": ci}
    done = subprocess.run([ROOT / "e2e/slurm/run.sh"], env=env, capture_output=True, text=True)
    assert done.returncode == status and "the right to create namespaces" in done.stderr
    assert ("SKIPPED" in done.stderr) == (not ci)
