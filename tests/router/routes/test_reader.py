import asyncio
import contextlib
import json
import os
import signal
from operator import methodcaller
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_core.errors import InputError
from baton_core.vllm import values
from baton_core.vllm.request import CHAT, COMPLETIONS, MAX_FIELDS, MESSAGES, RESPONSES
from baton_router.errors import HttpError
from baton_router.http import parser
from baton_router.proxy.prompts import describe
from baton_router.routes.chat import ChatRequest
from baton_router.routes.reader import LARGE_BYTES, BodyReader
from tests.router.harness import body_for, pool_of, split_pool_of, until
from tests.router.http.test_client import seeded
from tests.router.http.test_server import on_uvloop

PADDING = {"padding": 'é"\\' * LARGE_BYTES}


def large_chat():
    parts = [{"type": "text", "text": "word " * LARGE_BYTES}, {"type": "image_url", "image_url": {"url": "http://a"}}]
    return json.dumps(body_for(CHAT, parts, stop="end", vllm_xargs={"kv_transfer_params": 1, "kept": 2})).encode()


@on_uvloop
async def test_a_large_body_is_read_as_a_small_one_would_be_and_is_not_kept_twice():
    expected = ChatRequest.parse(large_chat())
    body = bytearray(large_chat())
    reader = BodyReader()
    request, prompt = await reader.read(ChatRequest.parse, body, {})
    await reader.close()
    assert (vars(request), prompt) == (vars(expected), describe(expected))
    assert request.whole_reason == "remote-media"
    assert not body
    (largest,) = [piece for piece in request.encode(request.fields) if len(piece) > 100]
    assert largest.obj is request.fields["messages"]


def process_id(body):
    return os.getpid()


def large():
    return bytearray(LARGE_BYTES + 1)


@contextlib.asynccontextmanager
async def started_reader():
    """With the id of its child."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))  # for `process_id`
        reader = BodyReader()
        try:
            yield reader, await reader.run(process_id, large())
        finally:
            await reader.close()


@on_uvloop
async def test_the_same_child_goes_on_after_a_bad_body_and_a_client_that_leaves():
    async with started_reader() as (reader, child):
        assert child != os.getpid()
        with pytest.raises(InputError, match="malformed"):
            await reader.read(ChatRequest.parse, large(), {})

        os.kill(child, signal.SIGSTOP)
        abandoned = asyncio.create_task(reader.run(len, large()))
        await asyncio.sleep(0.01)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        os.kill(child, signal.SIGCONT)
        assert await reader.run(len, large() * 2) == 2 * len(large())
        assert await reader.run(process_id, large()) == child


@on_uvloop
async def test_a_child_that_crashes_or_hangs_fails_one_request_and_is_replaced():
    async with started_reader() as (reader, child):
        os.kill(child, signal.SIGSTOP)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(HttpError, match="TimeoutError"):
            patch.setattr("baton_router.routes.reader.ANSWER_SECONDS", 0.01)
            await reader.run(len, large())
        with pytest.raises(HttpError, match="IncompleteReadError"):
            await reader.run(methodcaller("no_such_method"), large())
        assert await reader.run(len, large()) == len(large())


@on_uvloop
async def test_closing_ends_a_child_that_is_in_the_middle_of_a_body():
    async with started_reader() as (reader, child):
        os.kill(child, signal.SIGSTOP)
        abandoned = asyncio.create_task(reader.run(len, large()))
        await asyncio.sleep(0.01)
        abandoned.cancel()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@on_uvloop
async def test_a_prompt_full_of_source_code_does_not_wait_for_the_child_and_one_of_many_parts_does():
    code = json.dumps(body_for(CHAT, 'if (a) { return {"b": [c]}; }\n' * 15_000)).encode()
    parts = json.dumps(body_for(CHAT, [{"type": "text", "text": "a"}] * 15_000)).encode()
    async with started_reader() as (reader, child):
        assert await reader.run(process_id, bytearray(code)) == os.getpid()
        assert await reader.run(process_id, bytearray(parts)) == child


async def test_a_large_body_makes_both_steps_unchanged_on_every_route():
    async with split_pool_of() as pool:
        for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/generate"):
            body = body_for(COMPLETIONS if path == "/generate" else path, max_tokens=3) | PADDING
            response = await pool.http.post(path, json=body | {"kv_transfer_params": {"remote_host": "elsewhere"}})
            assert (response.status_code, response.headers["x-baton-prefill"]) == (200, "prefill-0")
            for engine in pool.engines.values():
                assert engine.received[-1].body["padding"] == PADDING["padding"]
                assert b"elsewhere" not in engine.received[-1].data
        explained = await pool.http.post(f"{pool.admin_url}/explain", json=body_for(CHAT) | PADDING)
        assert explained.json()["decode"] == "decode-0"


async def test_too_many_fields_or_values_get_a_400_that_says_so():
    causes = {
        "1,000 fields": {f"field{number}": 0 for number in range(MAX_FIELDS)},
        "longer than 4,096": {"x" * 5000: 0},
        "1,000,000 objects, lists and strings": {"messages": [{}] * values.MAX_VALUES},
    }
    async with pool_of() as pool:
        for cause, fields in causes.items():
            response = await pool.http.post(CHAT, json=body_for(CHAT) | fields)
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]


async def test_the_memory_limit_counts_what_a_body_has_become(monkeypatch):
    monkeypatch.setattr(parser, "MAX_HELD_BYTES", 50_000)
    many_fields = {f"{number}": 0 for number in range(900)}
    async with pool_of() as pool:
        assert (await pool.http.post(CHAT, json=body_for(CHAT, "x" * 20_000))).status_code == 200
        assert (await pool.http.post(CHAT, json=body_for(CHAT, "x" * 30_000))).status_code == 429
        assert (await pool.http.post(CHAT, json=body_for(CHAT) | many_fields)).status_code == 429
        assert (await pool.http.post("/generate", json={"prompt": "x" * 1000, "n": 100})).status_code == 429
        await until(lambda: pool.router.api.server.body_memory.size_bytes == 0)


def count_values(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_values, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(count_values, value))
    return 1 if isinstance(value, str) else 0


_texts = st.text('"\\[{a')
_documents = st.recursive(
    _texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(_texts, inner), max_leaves=8
)


@seeded
@given(st.lists(_documents, max_size=3), st.integers(1, 9))
def test_values_are_counted_exactly_wherever_a_slice_ends(document, slice_bytes):
    body = json.dumps(document).encode() + b" "
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "_SLICE_BYTES", slice_bytes)
        patch.setattr(values, "MAX_VALUES", count_values(document))
        values.check_value_count(body)
        patch.setattr(values, "MAX_VALUES", count_values(document) - 1)
        with pytest.raises(InputError):
            values.check_value_count(body)
