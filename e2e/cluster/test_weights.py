"""Weights and adapters that change in place, on pools of simulated engines."""

import httpx
import pytest

import baton
from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from e2e.cluster.kube import wait_for
from e2e.cluster.pools import MODEL, Pool, is_ready, operator_down, simulated
from e2e.cluster.traffic import SteadyLoad

pytestmark = pytest.mark.timeout(600)

# A simulated engine reads no file, so any directory of its image will do for a checkpoint.
PATHS = {"default": "", "1": "/usr", "2": "/etc"}
TOKENS = 20


def create(namespace, **spec):
    pool = Pool.create(namespace, "w", simulated(model={"name": MODEL, "updatable": True}, **spec))
    pool.settle()
    return pool


def check_versions(load, *versions):
    assert {reply.version for reply in load.replies} == set(versions)
    for reply in load.replies:
        body = {"prompt": reply.prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        assert reply.text == expected_reply(COMPLETIONS, body, adapter=PATHS[reply.version]).text


def restarts(pool):
    return {name: pod["status"]["containerStatuses"][0]["restartCount"] for name, pod in pool.pods().items()}


def test_python_changes_a_pool_under_load_and_a_missing_checkpoint_changes_nothing(namespace):
    pool = create(namespace, router={"replicas": 2})
    before = pool.uids()
    assert namespace.get("networkpolicy", "w-engines")
    url = namespace.url("w")
    with (
        SteadyLoad(url, MODEL, max_tokens=TOKENS) as load,
        baton.Pool(url, name="w", namespace=namespace.name) as client,
    ):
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
    check_versions(load, "default", "1")
    assert pool.status()["weights"]["lastGood"]["adapters"] == [{"name": "sql", "path": "/var"}]


@pytest.mark.alone
def test_an_update_outlives_the_operator_and_an_engine(namespace):
    pool = create(namespace, decode={"replicas": 2})
    before = pool.uids()

    def state_of(name):
        engines = httpx.get(f"{namespace.pod_url(*pool.pods('router'), 9000)}/engines", trust_env=False).json()[
            "engines"
        ]
        return next(((each["state"], each["weights"]["version"]) for each in engines if each["name"] == name), None)

    # An engine finishes its own requests before it reloads, so this one holds the update at its second engine.
    endless = {"prompt": "Hello", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    held_url = namespace.pod_url("w-decode-1", 8200)
    with SteadyLoad(namespace.url("w"), MODEL, max_tokens=TOKENS) as load:
        with httpx.stream("POST", held_url + COMPLETIONS, json=endless, timeout=120, trust_env=False) as holding:
            pool.change(model={"checkpoint": {"path": PATHS["2"], "version": "2"}})
            wait_for(lambda: httpx.get(f"{held_url}/is_paused", trust_env=False).json()["is_paused"], "the second load")
            assert pool.wait("WeightsLoaded", "Updating").startswith("1 of 3 engines have version 2")
            with operator_down():
                holding.close()
                namespace.kubectl("exec", "w-prefill-0", "--", "sh", "-c", "kill 1")
                wait_for(lambda: restarts(pool)["w-prefill-0"] and is_ready(pool.pods()["w-prefill-0"]), "the restart")
                wait_for(lambda: state_of("w-prefill-0") == ("updating", "default"), "the router to hold it back")
                assert {(reply.prefill, reply.decode) for reply in load.wait_for_replies(6)[3:]} == {
                    (None, "w-decode-0")
                }
        namespace.kubectl("wait", "pdpool/w", "--for=condition=WeightsLoaded", "--timeout=240s")
        assert {reply.version for reply in load.wait_for_replies(6)[3:]} == {"2"}
    check_versions(load, "default", "2")
    assert pool.status()["weights"]["version"] == "2"
    assert (pool.uids(), restarts(pool)) == (before, {"w-prefill-0": 1, "w-decode-0": 0, "w-decode-1": 0})
