"""Weights and adapters that change in place. test_rollouts.py has an update that outlives the operator."""

import pytest

import baton
from e2e.cluster.kube import wait_for
from e2e.cluster.pools import MODEL
from e2e.cluster.updates import PATHS, restarts, under_load_of, updatable_pool

pytestmark = pytest.mark.timeout(600)


def test_python_changes_a_pool_under_load_and_a_missing_checkpoint_changes_nothing(namespace):
    pool = updatable_pool(namespace, router={"replicas": 2})
    pool.settle()
    before = pool.uids()
    assert namespace.get("networkpolicy", "w-engines")
    client = baton.Pool(namespace.url("w"), name="w", namespace=namespace.name)
    with under_load_of(pool, versions={"default", "1"}) as load, client:
        client.update_weights(PATHS["1"], version=1)
        assert client.generate("Hello").weights_version == "1"
        with pytest.raises(baton.BatonError, match=r"/missing: it has no such directory.*keeps to version 1"):
            client.update_weights("/missing", version=2)
        client.load_adapter("sql", "/var")
        assert client.models() == [MODEL, "sql"]
        assert pool.uids() == before
        assert not any(restarts(pool).values())

        pool.change(decode={"replicas": 2})
        wait_for(lambda: load.failures or any(r.decode == "w-decode-1" for r in load.replies), "the added engine")
        assert {reply.version for reply in load.replies if reply.decode == "w-decode-1"} == {"1"}
