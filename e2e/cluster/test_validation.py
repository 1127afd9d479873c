"""The API server judges a pool as `baton validate` does."""

import json
import re
import subprocess

import pytest

from baton_core.documents import read_documents
from baton_core.pool.spec import InferencePool, load_pool
from tests.cli.test_validate import EXAMPLES
from tests.core.pools import BAD, GOOD, manifest


@pytest.fixture
def refusals(module_namespace, tmp_path):
    """Offers pools to the API server in one kubectl call, and returns its complaint about each, or ""."""

    def offer(pools):
        for index, pool in enumerate(pools.values()):
            (tmp_path / f"{index}.json").write_text(json.dumps(pool))
        command = ["kubectl", "create", "--namespace", module_namespace.name, "--dry-run=server", "-f", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        _, *parts = re.split(r'error when creating "[^"]*/(\d+)\.json"', done.stderr)
        complaints = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
        assert len(complaints) + len(done.stdout.splitlines()) == len(pools), done.stderr
        return {name: complaints.get(index, "") for index, name in enumerate(pools)}

    return offer


def test_each_bad_pool_is_refused_by_its_field(refusals):
    complaints = refusals({name: pool for name, (_, pool) in BAD.items()})
    assert {name: text for name, text in complaints.items() if BAD[name][0] not in text or "evaluat" in text} == {}


def test_good_pools_and_the_examples_are_accepted(refusals):
    examples = {
        path.name: pool for path in EXAMPLES for pool in read_documents(path) if pool["kind"] == "InferencePool"
    }
    assert {name: text for name, text in refusals(GOOD | examples).items() if text} == {}


def test_the_api_server_splits_a_ratio_as_the_operator_does(refusals):
    sizes = [{"ratio": ratio, "replicas": total} for ratio in ("1:1", "5:2", "chat") for total in range(1, 8)]
    complaints = refusals({index: manifest(router={"mode": "Sidecar"}, **size) for index, size in enumerate(sizes)})
    decode = [InferencePool.model_validate(manifest(**size)).spec.counts()["decode"] for size in sizes]
    assert [bool(text) for text in complaints.values()] == [count < 2 for count in decode]


def test_the_api_server_fills_in_the_same_defaults(module_namespace, tmp_path):
    pool = manifest(autoscaling={"maxReplicas": 4}, engine={"rdma": {}}, networkPolicy={})
    stored = module_namespace.kubectl("create", "--dry-run=server", "-o", "yaml", "-f", "-", stdin=json.dumps(pool))
    (tmp_path / "pool.yaml").write_text(stored)
    assert "drainTimeout: 35m" in stored
    assert load_pool(tmp_path / "pool.yaml").spec == InferencePool.model_validate(pool).spec


def test_kubectl_scale_is_refused_while_the_autoscaler_sets_the_size(module_namespace):
    paused = manifest("scaled", replicas=2, engine={"simulate": True})
    paused["metadata"]["annotations"] = {"baton.dev/paused": "true"}
    module_namespace.apply(paused)
    module_namespace.kubectl("scale", "pdpool/scaled", "--replicas=4")
    assert module_namespace.get("pdpool", "scaled")["spec"]["replicas"] == 4

    module_namespace.patch("pdpool", "scaled", {"spec": {"autoscaling": {"maxReplicas": 8}}})
    with pytest.raises(AssertionError, match=r"spec\.autoscaling sets this pool's size"):
        module_namespace.kubectl("scale", "pdpool/scaled", "--replicas=6")

    module_namespace.patch("pdpool", "scaled", {"spec": {"autoscaling": {"recommendOnly": True}}})
    module_namespace.kubectl("scale", "pdpool/scaled", "--replicas=6")
