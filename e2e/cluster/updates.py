"""An updatable pool of simulated engines, as the cluster tests drive it."""

import contextlib

import httpx

from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from e2e.cluster.kube import wait_for
from e2e.cluster.pools import MODEL, Pool, is_ready, simulated
from e2e.cluster.traffic import SteadyLoad

# By version. A simulated engine reads no file, so any directory of its image will do for a checkpoint.
PATHS = {"default": "", "1": "/usr"}
TOKENS = 20


def updatable_pool(namespace, **spec):
    return Pool.create(namespace, "w", simulated(model={"name": MODEL, "updatable": True}, **spec))


def restarts(pool):
    return {name: pod["status"]["containerStatuses"][0]["restartCount"] for name, pod in pool.pods().items()}


@contextlib.contextmanager
def under_load_of(pool, versions):
    """Fails if a request does, or unless these versions all served and each reply has the text of its own."""
    with SteadyLoad(pool.namespace.url(pool.name), MODEL, max_tokens=TOKENS) as load:
        yield load
    assert {reply.version for reply in load.replies} == versions
    for reply in load.replies:
        body = {"prompt": reply.prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        assert reply.text == expected_reply(COMPLETIONS, body, adapter=PATHS[reply.version]).text


@contextlib.contextmanager
def update_held_midway(pool, node):
    """Of a pool with two decode engines. The update must end after the block, with no other engine restarted.

    It yields a function to call while the operator is down, which kills the one engine that has the new weights.
    """
    namespace = pool.namespace
    pool.settle()
    before = pool.uids()
    held_url = namespace.pod_url("w-decode-1", 8200)
    admin_url = namespace.pod_url(*pool.pods("router"), 9000)

    def read(url):
        return httpx.get(url, timeout=60, trust_env=False).json()

    def seen_by_router():
        return {
            (each["name"], each["state"], each["weights"]["version"])
            for each in read(f"{admin_url}/engines")["engines"]
        }

    def kill_the_updated_engine():
        holding.close()
        node.kill_container(pool.pods()["w-prefill-0"])
        wait_for(lambda: restarts(pool)["w-prefill-0"] and is_ready(pool.pods()["w-prefill-0"]), "the restart")
        wait_for(lambda: ("w-prefill-0", "updating", "default") in seen_by_router(), "the router to hold it back")
        assert {(reply.prefill, reply.decode) for reply in load.wait_for_replies(3)} == {(None, "w-decode-0")}

    # An engine finishes its own requests before it reloads, so this one holds the update at its second engine.
    endless = {"prompt": "Hello", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    with under_load_of(pool, versions={"default", "1"}) as load:
        with httpx.stream("POST", held_url + COMPLETIONS, json=endless, timeout=120, trust_env=False) as holding:
            pool.change(model={"checkpoint": {"path": PATHS["1"], "version": "1"}})
            wait_for(lambda: read(f"{held_url}/is_paused")["is_paused"], "the second engine's load")
            assert pool.wait("WeightsLoaded", "Updating").startswith("1 of 3 engines have version 1")
            yield kill_the_updated_engine
        namespace.kubectl("wait", "pdpool/w", "--for=condition=WeightsLoaded", "--timeout=240s")
        assert load.wait_for_replies(4)[-1].version == "1"
    assert pool.status()["weights"]["version"] == "1"
    assert (pool.uids(), restarts(pool)) == (before, {"w-prefill-0": 1, "w-decode-0": 0, "w-decode-1": 0})
