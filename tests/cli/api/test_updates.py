"""Changing a pool's weights and adapters from Python, on simulated engines."""

import os
import signal

import httpx
import pytest

import baton
from baton.runner import Runner
from baton_core.pool.spec import InferencePool
from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from tests.core.pools import manifest

PROMPT = "Once upon a time there was a baton. " * 10
GREEDY = {"max_tokens": 8, "temperature": 0}


def text_of(weights):
    return expected_reply(COMPLETIONS, {"prompt": PROMPT, **GREEDY}, adapter=str(weights)).text


def directory(tmp_path, name):
    (tmp_path / name).mkdir()
    return tmp_path / name


@pytest.fixture(scope="module")
def pool():
    with baton.Pool.from_model("sim", updatable=True, simulate=True, disaggregate="always", timeout=120) as pool:
        yield pool


def test_new_weights_serve_from_empty_caches_and_a_missing_checkpoint_changes_nothing(pool, tmp_path, monkeypatch):
    pool.generate(PROMPT, **GREEDY)
    assert pool.generate(PROMPT, **GREEDY).usage.cached_tokens
    directory(tmp_path, "step-1")
    monkeypatch.chdir(tmp_path)
    pool.update_weights("step-1", version=1)
    output = pool.generate(PROMPT, **GREEDY)
    assert (output.weights_version, output.text, output.usage.cached_tokens) == ("1", text_of(tmp_path / "step-1"), 0)

    with pytest.raises(baton.BatonError, match=r"step-2: it has no such directory\. The pool keeps to version 1"):
        pool.update_weights("step-2", version=2)
    with pool.queue(stream=True) as queue:
        queue.submit("a", PROMPT, **GREEDY)
        pieces = list(queue)
    assert {piece.weights_version for piece in pieces} == {"1"}
    assert "".join(piece.text for piece in pieces) == output.text

    pool.update_weights(directory(tmp_path, "step-2"), version=2)
    assert pool.generate(PROMPT, **GREEDY).text == text_of(tmp_path / "step-2")


def test_adapters_come_and_go(pool, tmp_path):
    with pytest.raises(baton.BatonError, match="could not load the adapter sql"):
        pool.load_adapter("sql", tmp_path / "missing")
    pool.load_adapter("sql", tmp_path)
    assert pool.generate(PROMPT, adapter="sql", **GREEDY).text != pool.generate(PROMPT, **GREEDY).text
    with pytest.raises(baton.InputError, match="already loaded from"):
        pool.load_adapter("sql", tmp_path)
    pool.unload_adapter("sql")
    assert pool.models() == ["sim"]
    with pytest.raises(baton.InputError, match="has no adapter 'sql'"):
        pool.unload_adapter("sql")


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda pool: pool.update_weights("/", version="a b"), "checkpoint.version"),
        (lambda pool: pool.update_weights("/", version="default"), "checkpoint.version"),
        (lambda pool: pool.load_adapter("sim", "/"), "model.adapters"),
        (lambda pool: pool.load_adapter("a/b", "/"), "model.adapters"),
    ],
)
def test_a_bad_argument_is_named(pool, change, field):
    with pytest.raises(baton.InputError, match=field):
        change(pool)


@pytest.mark.parametrize("path", ["/pause", "/collective_rpc", "/update_weight_version", "/adapters"])
def test_neither_a_url_nor_the_routers_port_can_change_a_pool(pool, path):
    assert httpx.post(pool.url + path, json={}, trust_env=False).status_code == 404
    with pytest.raises(baton.InputError, match=r"use Pool\(url, name=NAME\)"):
        baton.Pool(pool.url).update_weights("/", version=9)


def test_a_pool_must_be_started_and_updatable():
    plain = baton.Pool.from_model("sim", prefill=0, simulate=True)
    with pytest.raises(baton.BatonError, match="not started"):
        plain.unload_adapter("sql")
    with plain, pytest.raises(baton.InputError, match="updatable=True"):
        plain.update_weights("/", version=1)


def runner_for(path):
    model = {"updatable": True, "checkpoint": {"path": str(path), "version": "40"}}
    return Runner(InferencePool.model_validate(manifest(model=model, topology="Aggregated")), simulate=True)


def test_a_pool_starts_with_its_checkpoint_and_a_restarted_engine_gets_it_again(tmp_path):
    runner = runner_for(tmp_path)
    with baton.Pool(lambda: runner) as pool:
        assert pool.generate(PROMPT, **GREEDY).text == text_of(tmp_path)
        os.killpg(runner.engines[0].pid, signal.SIGKILL)
        output = pool.generate(PROMPT, **GREEDY)
        assert (output.weights_version, output.text, runner.engines[0].restarts) == ("40", text_of(tmp_path), 1)


def test_a_pool_whose_checkpoint_is_missing_does_not_start(tmp_path):
    with pytest.raises(baton.BatonError, match="decode-0 could not load version 40"):
        runner_for(tmp_path / "missing").start()
