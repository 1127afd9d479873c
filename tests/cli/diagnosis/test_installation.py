"""The checks of an installation, on canned objects. e2e/cluster/test_doctor.py runs them on a real cluster."""

import contextlib

import pytest

from baton.diagnosis.access import ClusterAccess
from baton.diagnosis.checks.installation import check_operator
from baton_core.pool.names import PAUSE_ANNOTATION

OPERATOR = {
    "metadata": {"namespace": "baton-system", "name": "baton"},
    "spec": {"template": {"spec": {"serviceAccountName": "baton", "containers": [{}]}}},
    "status": {"availableReplicas": 1},
}


class HealthyCluster:
    async def list(self, kind, namespace, labels):
        return [OPERATOR]

    async def request(self, method, path, body):
        return '{"status": {"allowed": true}}'


@pytest.mark.parametrize(("value", "paused"), [("true", True), ("True", True), ("false", False)])
async def test_a_pool_counts_as_paused_whenever_the_operator_takes_it_so(value, paused):
    access = ClusterAccess(HealthyCluster(), "team", "qwen", contextlib.AsyncExitStack())
    metadata = {"name": "qwen", "generation": 1, "annotations": {PAUSE_ANNOTATION: value}}
    access.pool = {"metadata": metadata, "status": {"observedGeneration": 1}}
    operator, _ = await check_operator(access)
    assert operator.detail == ("the pool is paused" if paused else "baton-system/baton is running")
