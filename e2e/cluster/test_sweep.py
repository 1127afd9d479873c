"""`baton sweep` against a real API server and operator, with simulated engines."""

import json
import signal
import subprocess
import sys

import pytest

from baton_core.documents import to_yaml
from e2e.cluster.kube import wait_for

POOL = {
    "apiVersion": "baton.dev/v1alpha1",
    "kind": "InferencePool",
    "metadata": {"name": "swept"},
    "spec": {
        "model": {"name": "sim"},
        "engine": {"simulate": True},
        "router": {"disaggregate": "always", "apiKeysSecret": {"name": "keys", "key": "keys"}},
    },
}
SWEEP = {
    "pool": "pool.yaml",
    "workload": {"inputTokens": 600, "outputTokens": 8, "concurrency": 4, "requests": 24},
    "grid": {"decode": {"replicas": [1, 2]}},
}


@pytest.mark.timeout(480)
def test_a_two_point_sweep_is_interrupted_leaves_nothing_and_resumes(namespace, tmp_path):
    namespace.kubectl("create", "secret", "generic", "keys", "--from-literal=keys=first-key\nsecond-key")
    (tmp_path / "pool.yaml").write_text(to_yaml(POOL))
    (tmp_path / "sweep.yaml").write_text(to_yaml(SWEEP))
    command = [sys.executable, "-m", "baton", "sweep", "sweep.yaml", "--on", "cluster", "-n", namespace.name, "--json"]

    def second_pool_exists():
        return any(pool["spec"]["decode"]["replicas"] == 2 for pool in namespace.list("pdpool"))

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            wait_for(lambda: process.poll() is not None or second_pool_exists(), "the second point", 240)
        finally:
            process.send_signal(signal.SIGINT)
        [first] = json.load(process.stdout)["points"]
    assert process.returncode == 130
    assert namespace.list("pdpool,pods") == []

    points = json.loads(subprocess.check_output(command, cwd=tmp_path))["points"]
    assert namespace.list("pdpool,pods") == []
    assert points[0] == first
    assert [(p["gpus"], p["summary"]["requests"], p["summary"]["failed"]) for p in points] == [(2, 24, 0), (3, 24, 0)]
    folder = tmp_path / "sweep-results" / points[1]["folder"]
    assert "-prefill-0" in (folder / "requests.csv").read_text()
    assert len(list(folder.glob("logs/*.vllm.log"))) == 3
    assert "/v1/completions" in next(folder.glob("logs/*.router.log")).read_text()
