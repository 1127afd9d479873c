"""Weights and adapters that change in place, on real vLLM.

A second runner manages two of the shared pool's engines, so that no engine has to start for these tests.
"""

import contextlib
import uuid
from functools import partial

import httpx
import pytest

import baton
from baton.runner import Runner
from baton.runner.health import is_healthy
from baton.runner.process import Process
from baton_core.pool.spec import InferencePool
from baton_core.pool.weights import BASE_VERSION
from baton_core.vllm import weights as vllm_routes
from e2e.cluster.traffic import SteadyLoad
from e2e.engines.adapter import write_adapter
from e2e.engines.device import ON_GPU, small_pool
from examples.rl import loop

BORROWED = ("prefill-0", "decode-0")
# Over a block of KV cache, which a stale cache would serve.
PROMPT = (
    "The night before the final, the four runners met at the old stadium to practise their handovers one last time. "
    "The coach watched from the stands in silence, and when they were done he walked down and said:"
)
TOKENS = 6


class Borrowed:
    """A site whose engines already run. The runner's own process for each only stands in for it."""

    where = "here"
    is_on_network = False

    def __init__(self, engines):
        self._engines = engines

    def place(self, pool, spec, ports, log_dir, engine_key):
        def stand_in(engine):
            log = log_dir / f"{engine.name}.log"
            probe = partial(is_healthy, engine.url)
            return Process(engine.name, engine.role, engine.url, log, ["/bin/sleep", "infinity"], {}, probe)

        return [stand_in(engine) for engine in self._engines]

    def warnings(self, spec):
        return iter(())


def post(engine, path, **body):
    return httpx.post(engine.url + path, json=body, timeout=120, trust_env=False).raise_for_status()


def uncached_text(engine, model):
    """What the engine's present weights write by themselves."""
    fields = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    return post(engine, "/v1/completions", model=model, cache_salt=uuid.uuid4().hex, **fields).json()["choices"][0][
        "text"
    ]


@pytest.fixture(scope="module")
def engines(pool, vllm):
    borrowed = [pool.engines[name] for name in BORROWED]
    yield borrowed
    for engine in borrowed:
        post(engine, vllm_routes.PAUSE)
        reload = {"weights_path": str(loop.model_directory())}
        post(engine, vllm_routes.COLLECTIVE_RPC, method="reload_weights", kwargs=reload)
        post(engine, vllm_routes.SET_VERSION, new_version=BASE_VERSION)
        post(engine, vllm_routes.RESUME)
    pool.wait_for(lambda: len({engine["revision"] for engine in pool.listing()}) == 1, "one version in the pool", 60)


@pytest.fixture(scope="module")
def updatable(engines):
    manifest = small_pool()
    manifest["spec"]["model"]["updatable"] = True
    manifest["spec"]["router"]["scrapeInterval"] = "200ms"
    with baton.Pool(lambda: Runner(InferencePool.model_validate(manifest), site=Borrowed(engines))) as client:
        yield client


def test_while_the_example_trains_each_reply_is_of_the_version_it_names_and_a_missing_checkpoint_changes_nothing(
    pool, engines, updatable, tier_folder, tmp_path
):
    pids = {name: engine.pid for name, engine in pool.engines.items()}
    cleared = tier_folder.with_name("cleared")
    cleared.write_text("")
    texts = {BASE_VERSION: uncached_text(engines[1], pool.model)}

    with SteadyLoad(updatable.url, pool.model, streams=2, max_tokens=TOKENS, prompts=[PROMPT]) as load:
        loop.train(updatable, tmp_path, steps=1)
        assert ON_GPU or len(set(cleared.read_text().split())) == len(engines), "a tier was not cleared"
        with pytest.raises(baton.BatonError, match=r"version 2 at .*/missing: it has no such directory.*to version 1"):
            updatable.update_weights(tmp_path / "missing", version=2)
        updatable.update_weights(tmp_path / "step-1", version=1)  # which only waits for the rollback
        assert any(reply.prefill for reply in load.wait_for_replies(3))

    texts["1"] = uncached_text(engines[1], pool.model)
    assert texts["1"] != texts[BASE_VERSION]
    assert {(reply.version, reply.text) for reply in load.replies} == set(texts.items())
    assert {reply.version for reply in load.replies if reply.prefill} == texts.keys()
    assert {name: engine.pid for name, engine in pool.engines.items()} == pids


def test_an_adapter_that_is_loaded_again_from_the_same_path_is_not_served_from_stale_kv(engines, updatable, tmp_path):
    def logprob(url, **fields):
        body = {"model": "new", "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0, **fields}
        reply = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
        return reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][0]

    write_adapter(tmp_path, seed=1)
    try:
        for engine in engines:
            post(engine, vllm_routes.ADAPTERS, name="new", src=str(tmp_path))
        earlier = logprob(updatable.url)
        updatable.load_adapter("new", write_adapter(tmp_path, seed=2))
        uncached = pytest.approx(logprob(engines[1].url, cache_salt=uuid.uuid4().hex), abs=1e-3)
        assert logprob(updatable.url) == uncached != earlier
    finally:
        for engine in engines:
            httpx.delete(f"{engine.url}{vllm_routes.ADAPTERS}/new", timeout=60, trust_env=False)


@contextlib.contextmanager
def paused(engine):
    post(engine, "/pause?mode=keep")
    try:
        yield
    finally:
        post(engine, vllm_routes.RESUME)


def test_engines_that_a_trainer_pauses_get_no_work_and_return_when_they_are_resumed(pool, engines):
    """Through the shared pool's own router, which is given no assignments."""
    body = {"model": pool.model, "prompt": PROMPT, "max_tokens": 2}
    with paused(pool.engines["decode-0"]), paused(pool.engines["decode-1"]):
        # The router may not have seen the pause yet, and then has to take a handoff back.
        reply = httpx.post(f"{pool.url}/v1/completions", json=body, timeout=120, trust_env=False)
        assert (reply.status_code, reply.headers["x-baton-decode"]) == (200, "prefill-0")
        assert pool.states() == {"prefill-0": "ready", "decode-0": "paused", "decode-1": "paused"}
    pool.wait_ready()
