"""`baton up --on slurm`, and the Python API, on simulated engines."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

import baton
from baton.runner.slurm import network
from baton_core.errors import BatonError
from e2e.slurm.jobs import (
    ADDRESSES,
    EXAMPLES,
    OPEN_ROUTER,
    Job,
    command_lines,
    complete,
    engine_states,
    eventually,
    pool_processes,
    run,
    stream_under_way,
    write_pool,
)
from tests.core.pools import manifest

SLOW = {"env": [{"name": "BATON_SIMULATED_STEP_TIME", "value": "50ms"}]}
ENGINE_STEPS = ("prefill-0", "decode-0", "decode-0-worker-1")
ROUTER = {"disaggregate": "always"}
ONE_ENGINE = manifest("p", model={"name": "m"}, topology="Aggregated", engine=SLOW | {"simulate": True})


def serve(folder, pool):
    job = Job.submit(folder, "--gpus-per-node=4", OPEN_ROUTER, EXAMPLES / "serve.sbatch", write_pool(folder, pool))
    job.wait_for("To stop")
    return job


@contextlib.contextmanager
def up_from_login_node(job, *pools):
    """As in the shell that `salloc` gives."""
    folder = job.log.parent
    command = ["baton", "up", *(write_pool(folder, pool) for pool in pools), "--on", "slurm", "--log-dir", folder]
    command = ["env", "--default-signal=HUP", *command]  # even if the tests run under nohup
    with job.log.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"SLURM_JOB_ID": job.id})
    try:
        job.wait_for("Press Ctrl-C")
        yield process
    finally:
        process.kill()
        process.wait()


def assert_nothing_is_left(job):
    eventually(lambda: not job.steps() and not pool_processes(), pool_processes)


def engine_keys():
    keys = set()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            keys.update(re.findall(r"\0VLLM_API_KEY=(\w+)", path.read_text(errors="replace")))
    return keys


def test_a_batch_job_serves_a_pool_over_two_nodes_and_survives_a_killed_step(simulated_vllm, tmp_path):
    roles = {"prefill": {"tensorParallel": 2}, "decode": {"tensorParallel": 2, "nodes": 2}}
    job = serve(tmp_path, manifest("p", model={"name": "m"}, engine=SLOW, router=ROUTER, **roles))
    url = "http://n1:8000"
    logs = tmp_path / f"baton-{job.id}"
    assert complete(url).headers["x-baton-prefill"] == "prefill-0"
    assert "BATON_HOST opens the router to everyone" in job.output

    prefill, leader, worker = ((logs / f"{name}.log").read_text() for name in ENGINE_STEPS)
    assert "on n1 with GPUs 0,1:" in prefill and "--nnodes" not in prefill
    assert "on n1 with GPUs 2:" in leader and "--node-rank 0 --master-addr 10.99.0.1 " in leader
    assert "on n2 with GPUs 0:" in worker and "--node-rank 1 --master-addr 10.99.0.1 " in worker
    assert "--headless" in worker and "--headless" not in leader

    [key] = engine_keys()
    assert complete(job.wait_for(r"decode-0 is ready at (\S+)")[1]).status_code == 401
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert [text for text in (*command_lines(), *written) if key in text] == []

    before = job.steps()
    run("scancel", before["p-decode-0-worker-1"][0])
    job.wait_for(r"decode-0-worker-1 exited .*decode-0-worker-1.log\); restarting it")
    assert complete(url).status_code == 200
    job.wait_for(r"decode-0 is ready .*\(on n1, n2\)", count=2)
    restarted = {name for name, step in job.steps().items() if step != before[name]}
    assert restarted == {"p-decode-0", "p-decode-0-worker-1"}
    assert (logs / "decode-0.log").read_text().startswith(leader)
    eventually(lambda: complete(url).headers.get("x-baton-decode") == "decode-0")

    with stream_under_way(url, tokens=60):
        run(*shlex.split(job.wait_for("scancel .*")[0]))
    job.wait_for_end()
    assert "ExitCode=0:0" in run("scontrol", "show", "job", job.id)
    eventually(lambda: not pool_processes(), pool_processes)


def test_status_and_doctor_see_each_node_and_scancel_leaves_nothing(tmp_path):
    job = serve(tmp_path, manifest("p", model={"name": "m"}, engine=SLOW | {"simulate": True}, router=ROUTER))
    assert {name: node for name, (_, node) in job.steps().items()} == {"p-prefill-0": "n1", "p-decode-0": "n2"}
    assert complete("http://n1:8000").headers["x-baton-prefill"] == "prefill-0"

    status = job.wait_for("srun .* baton status .*")[0]
    assert "Health: healthy" in run(*shlex.split(status))
    findings = json.loads(run(*shlex.split(status.replace("status", "doctor --json"))))["findings"]
    passed = {finding["check"] for finding in findings if finding["outcome"] == "passed"}
    assert passed >= {"revisions", "layout", "side channel", "transfer", "request"}, findings

    with stream_under_way("http://n1:8000", tokens=60):
        run("scancel", job.id)
    job.wait_for_end()
    eventually(lambda: not pool_processes(), pool_processes)


def test_the_example_script_drains_the_pool_when_its_time_limit_nears(tmp_path):
    job = serve(tmp_path, ONE_ENGINE)
    with stream_under_way("http://n1:8000", tokens=700):  # for longer than the 30 s between Slurm's looks at the time
        run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    job.wait_for_end()
    assert "JobState=COMPLETED" in run("scontrol", "show", "job", job.id), job.output


def test_ctrl_c_finishes_the_streams_and_leaves_no_step(tmp_path):
    job = Job.allocate(tmp_path, "--nodes=1")
    with up_from_login_node(job, ONE_ENGINE) as up:
        with stream_under_way("http://127.0.0.1:8000", tokens=160):  # for longer than engines get to stop
            up.send_signal(signal.SIGINT)
        assert up.wait() == 0
    assert_nothing_is_left(job)
    assert "Killed" not in (tmp_path / "decode-0.log").read_text()


def test_a_hang_up_drains_too_and_a_second_signal_does_not_wait(tmp_path):
    job = Job.allocate(tmp_path, "--nodes=1")
    body = {"model": "m", "prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    endless = httpx.stream("POST", "http://127.0.0.1:8000/v1/completions", json=body, timeout=300, trust_env=False)
    with up_from_login_node(job, ONE_ENGINE) as up, endless:
        up.send_signal(signal.SIGHUP)
        job.wait_for("finishing the requests")
        up.send_signal(signal.SIGINT)
        assert up.wait() == 0
        assert_nothing_is_left(job)


def test_several_pools_share_the_nodes_and_no_step_outlives_a_command_that_is_killed_outright(tmp_path):
    job = Job.allocate(tmp_path, "--nodes=2")
    with up_from_login_node(job, ONE_ENGINE, ONE_ENGINE | {"metadata": {"name": "q"}}) as up:
        assert {name: node for name, (_, node) in job.steps().items()} == {"p-decode-0": "n1", "q-decode-0": "n2"}
        up.kill()
    assert_nothing_is_left(job)


def test_python_starts_a_pool_with_options_for_srun_on_the_gpus_that_it_is_left(simulated_vllm, tmp_path, monkeypatch):
    job = Job.allocate(tmp_path, "--nodes=2", "--gpus=7")  # four and three
    monkeypatch.setenv("SLURM_JOB_ID", job.id)
    monkeypatch.setenv("SLURM_GPUS", "7")  # as salloc sets it, and more than any one step can have
    path = write_pool(tmp_path, manifest("p", model={"name": "m", "updatable": True}, topology="Aggregated"))
    settings = {"on": "slurm", "first_gpu": 5, "srun_args": ["--label"], "log_dir": tmp_path}
    with baton.Pool.from_manifest(path, trusted_network=True, **settings) as pool:
        assert pool.generate("Hello", max_tokens=2).text
    assert "0: on n2 with GPUs 1:" in (tmp_path / "decode-0.log").read_text()
    assert_nothing_is_left(job)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        (
            {"prefill": {"tensorParallel": 4}, "decode": {"tensorParallel": 4, "nodes": 2, "replicas": 2}},
            {},
            r"needs 12 GPUs, for 1 prefill engine with 4 GPUs and 2 decode engines with 2 GPUs on each of 2 nodes,"
            r" but Slurm job \d+ has 2 nodes with 8 GPUs free \(n1: 4, n2: 4\).* --nodes=3 --gpus-per-node=4$",
        ),
        ({"decode": {"tensorParallel": 8}}, {}, "--nodes=2 --gpus-per-node=8$"),
        ({"decode": {"tensorParallel": 4, "nodes": 4}}, {"simulate": True}, "spans 4 nodes, .* has 2 nodes"),
        ({"model": {"name": "m", "updatable": True}}, {}, "spec.model.updatable: .* --trusted-network"),
        ({}, {"vllm": "false"}, r"-0 exited with status 1 \(see "),
        ({}, {"vllm": "absent", "srun_args": "--quiet"}, "exited with status 127: .*absent: not found"),
        ({}, {"simulate": True, "srun_args": "--no-such-option"}, "unrecognized option '--no-such-option'"),
    ],
)
def test_a_pool_that_cannot_run_is_refused_with_the_cause(tmp_path, monkeypatch, spec, settings, message):
    job = Job.allocate(tmp_path, "--nodes=2", "--gpus-per-node=4")
    monkeypatch.setenv("SLURM_JOB_ID", job.id)
    pool = baton.Pool.from_manifest(write_pool(tmp_path, manifest(**spec)), on="slurm", log_dir=tmp_path, **settings)
    with pytest.raises(BatonError, match=message):
        pool.start()
    assert_nothing_is_left(job)


@pytest.mark.parametrize(
    "options",
    [
        "--nodes=2 --gpus=8",
        "--nodes=2 --gres=gpu:4 --mem-per-gpu=1G --cpus-per-gpu=2",
        "--ntasks=8 --gpus-per-task=1 --cpus-per-task=2",
        "--nodes=2 --exclusive",
        "--nodes=2 --gpus-per-node=4 --array=0",
    ],
)
def test_an_engine_gets_its_gpus_however_the_job_asked_for_them(tmp_path, options):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "GPUs $CUDA_VISIBLE_DEVICES" >"$(hostname)"; exec sleep 600\n')
    (tmp_path / "vllm").chmod(0o755)
    path = write_pool(tmp_path, manifest(prefill={"tensorParallel": 4}, decode={"tensorParallel": 2}))
    command = f"exec baton up {path} --on slurm --vllm ./vllm"
    job = Job.submit(tmp_path, *options.split(), "--output=slurm-%j.out", f"--wrap={command}")

    def reports():
        return [path.read_text() for path in sorted(tmp_path.glob("n[12]")) if path.read_text()]

    eventually(lambda: len(reports()) == 2 or job.has_ended, lambda: job.output)
    assert reports() == ["GPUs 0,1,2,3\n", "GPUs 0,1\n"], job.output


def test_a_node_whose_name_resolves_to_loopback_is_given_the_address_that_others_reach():
    assert network.addresses({"login": "127.0.1.1", "n2": "n2"}) == {"login": "10.99.0.100", "n2": ADDRESSES["n2"]}


def test_a_port_that_is_in_use_on_a_node_is_not_taken_for_free():
    slurmd_port = 6818
    assert [network.is_free("n2", ADDRESSES["n2"], port) for port in (slurmd_port, 20_000)] == [False, True]


@pytest.fixture
def pull_cable():
    """Cuts n2 off without a word."""
    yield lambda: run("ip", "link", "set", "n2", "down")
    run("ip", "link", "set", "n2", "up")
    subprocess.run(["scontrol", "update", "NodeName=n2", "State=RESUME"], capture_output=True, check=False)


def test_a_lost_node_costs_only_its_engines_and_the_end_of_the_job_ends_the_command(tmp_path, pull_cable):
    job = Job.allocate(tmp_path, "--nodes=2", "--no-kill")
    with up_from_login_node(job, manifest("p", model={"name": "m"}, engine={"simulate": True}, router=ROUTER)) as up:
        assert ADDRESSES["n2"] in job.wait_for(r"decode-0 is ready at (\S+)")[1]
        before = job.steps()
        pull_cable()
        run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=silent")  # as Slurm does after SlurmdTimeout
        job.wait_for(rf"decode-0 .*; it stays down, since Slurm job {job.id} has lost n2")
        eventually(lambda: engine_states("http://127.0.0.1:9000")["decode-0"] != "ready")
        assert complete("http://127.0.0.1:8000").status_code == 200
        assert job.steps()["p-prefill-0"] == before["p-prefill-0"]

        run("scancel", job.id)
        assert up.wait() == 1
        assert re.search(rf"Error: no engine is left: Slurm job {job.id} has ended", job.output)
