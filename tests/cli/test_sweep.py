import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from baton.local_deployer import LocalDeployer
from baton.main import main
from baton.runner.sites import SiteChoice
from baton_core.documents import to_yaml
from baton_core.errors import BatonError
from baton_core.pool.spec import InferencePool
from baton_lab.progress import Progress
from baton_lab.timing import load_profile
from baton_lab.workloads import Workload
from tests.core.pools import manifest

POOL = """
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata: {name: tiny}
spec: {model: {name: tiny}, topology: %s, engine: {simulate: true}}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(grid, topology="Disaggregated"):
        (tmp_path / "pool.yaml").write_text(POOL % topology)
        workload = {"inputTokens": 4000, "outputTokens": 4, "requests": 16, "concurrency": 8}
        (tmp_path / "s.yaml").write_text(to_yaml({"pool": "pool.yaml", "workload": workload, "grid": grid}))

    return write


def sweep(*arguments):
    return CliRunner().invoke(main, ["sweep", "s.yaml", *arguments], catch_exceptions=False)


def test_the_simulator_finds_that_more_prefill_engines_answer_sooner(write, tmp_path):
    write({"prefill.replicas": [1, 4]})
    result = sweep("--on", "simulator", "--json")
    results = json.loads(result.stdout)
    few, many = results["points"]
    assert (result.exit_code, results["simulated"], few["gpus"], many["gpus"]) == (0, True, 2, 5)
    assert many["summary"]["ttftSeconds"]["mean"] < few["summary"]["ttftSeconds"]["mean"]
    assert "These figures are simulated" in (tmp_path / "s-results/report.html").read_text(encoding="utf-8")
    assert "Resuming: 2 of 2" in sweep("--on", "simulator").stderr


def test_each_role_is_simulated_with_the_profile_of_its_tensor_parallelism(write, tmp_path):
    profile = load_profile().model_dump()
    profile["step"]["prefillTokenMs"] /= 2
    (tmp_path / "two.yaml").write_text(to_yaml(profile | {"gpus": 2}))
    write({"prefill.tensorParallel": [1, 2, 4], "router.disaggregate": "always"})
    result = sweep("--on", "simulator", "--profile", "h200-llama-8b", "--profile", "two.yaml", "--json")
    one, two, four = json.loads(result.stdout)["points"]
    assert [point["gpus"] for point in (one, two, four)] == [2, 3, 2]
    assert two["summary"]["ttftSeconds"]["mean"] < 0.8 * one["summary"]["ttftSeconds"]["mean"]
    assert "prefill.tensorParallel is 1 here" in four["warnings"][0]


def test_the_simulator_names_the_hardware_settings_that_it_ignores(write):
    write({"engine.transfer.backend": "LIBFABRIC", "decode.gpuResource": "amd.com/gpu"})
    warnings = sweep("--on", "simulator").stderr
    assert "engine.transfer has no effect" in warnings and "spec.decode.gpuResource" in warnings


def test_a_warning_that_holds_for_several_points_is_printed_once(write):
    write({"prefill.expertParallel": True, "prefill.dataParallel": 2, "workload.concurrency": [1, 2, 4]})
    [warning] = [line for line in sweep("--on", "simulator").stderr.splitlines() if line.startswith("Warning")]
    assert "1 user (and 2 more): prefill.expertParallel has no effect" in warning


def test_a_failed_point_is_shown_and_sets_the_exit_code(write):
    write({"prefill.tensorParallel": 2, "decode.tensorParallel": [3, 2]})
    for arguments in (["--dry-run"], ["--on", "simulator"]):
        result = sweep(*arguments)
        assert result.exit_code == 1
        assert "must divide" in result.stdout


def test_a_dry_run_lists_the_points_as_results_would(write):
    write({"prefill.replicas": [1, 4]})
    listed = json.loads(sweep("--dry-run", "--json").stdout)
    assert listed["formatVersion"] == 1
    assert [point["deployment"] for point in listed["points"]] == [{"prefill.replicas": 1}, {"prefill.replicas": 4}]


def test_a_dry_run_reads_the_trace(write, tmp_path):
    write({})
    (tmp_path / "s.yaml").write_text("{pool: pool.yaml, grid: {workload.trace: t.jsonl}}")
    (tmp_path / "t.jsonl").write_text('{"timestamp": 0, "input_length": 5}')
    assert "t.jsonl: line 1: output_length is missing" in sweep("--dry-run").stderr


def test_a_local_pool_that_needs_a_key_and_tls_is_measured(write, tmp_path, monkeypatch):
    write({}, "Aggregated")
    (tmp_path / "keys").write_text("# a comment\nsecret-key\n")
    certify = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a -keyout key -out cert"
    subprocess.run(certify.split(), check=True, capture_output=True)
    for name, file in {"API_KEYS": "keys", "TLS_CERT": "cert", "TLS_KEY": "key"}.items():
        monkeypatch.setenv(f"BATON_{name}_FILE", str(tmp_path / file))
    [point] = json.loads(sweep("--on", "local", "--json").stdout)["points"]
    assert (point["summary"]["requests"], point["summary"]["errors"]) == (16, {})


async def test_figures_are_not_kept_from_a_pool_that_lost_an_engine(tmp_path):
    pool = InferencePool.model_validate(manifest(topology="Aggregated", replicas=2, engine={"simulate": True}))
    requests = Workload(requests=2, concurrency=1, output_tokens=2).build()
    async with LocalDeployer(SiteChoice()).deploy(pool, tmp_path, Progress()) as deployment:
        await deployment.play(requests, 0, Progress())
        os.killpg(deployment.runner.engines[1].pid, signal.SIGKILL)
        with pytest.raises(BatonError, match=r"^decode-1 went down"):
            await deployment.play(requests, 0, Progress())


def test_nothing_is_deployed_until_the_place_is_named(write):
    write({})
    assert "--on cluster" in sweep().stderr
    assert "--namespace is for --on cluster" in sweep("--on", "local", "-n", "a").stderr


def test_ctrl_c_stops_a_local_pool_and_keeps_the_finished_points(write, tmp_path):
    write({"workload.requests": [2, 50_000]}, "Aggregated")
    command = [sys.executable, "-m", "baton", "sweep", "s.yaml", "--on", "local", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("[2/2]") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        [point] = json.load(process.stdout)["points"]
    assert (process.returncode, point["summary"]["requests"], point["summary"]["failed"]) == (130, 2, 0)
    logs = tmp_path / "s-results" / point["folder"] / "logs"
    assert {"decode-0.log", "router.log"} <= {path.name for path in logs.iterdir()}
    [engine] = json.loads((logs / "router.json").read_text())["decode"]
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(engine.rpartition(":")[2]))), "the engine is still listening"
