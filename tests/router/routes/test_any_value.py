"""No value in any field or header that the router reads can harm it, or another request."""

import ast
import asyncio
import contextlib
import inspect
import json
import random

import pytest

from baton_core.errors import InputError
from baton_core.vllm import excerpts, handoff, media
from baton_core.vllm.request import CHAT, COMPLETIONS, EMBEDDINGS, GENERATE_TOKENS, MESSAGES, RESPONSES, Request
from baton_lab.engine.language import expected_reply
from baton_router.proxy.prompts import describe
from baton_router.routes import api, llumnix
from baton_router.routes.table import ROUTES
from tests.router.harness import body_for, pool_of, split_pool_of, until
from tests.router.routes.full_pool import SMALL_ENGINE, kept_full

NUMBERS = [0, 1, -1, 2, 17, 2**31, 2**63 - 1, -(2**63), 10**400, -(10**400), 0.5, -0.0, 1e308, float("nan")]
TEXTS = ["", "3", "-1", "1e400", "nan", "-inf", "true", "\ud800", "\0\r\n", "é😀", "s3://a", "x" * 5000, "y" * 30_000]
ODD_VALUES = [None, True, False, *NUMBERS, *TEXTS, [], {}, [""], [[]], [None], [{}], ["s"] * 3000, [7] * 9000]
# One route for each way to read a body.
PATHS_BY_PROTOCOL = {type(route.protocol): path for path, route in reversed(ROUTES.items()) if route.method == "POST"}
POSTED = sorted(path for path in PATHS_BY_PROTOCOL.values() if "audio" not in path)  # test_audio.py has odd forms


def literals(module, kind):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, kind)}


def words_in(*modules):
    return sorted(word for module in modules for word in literals(module, str) if word.isidentifier())


def fields_read(path):
    """The options of its request, and every word that the request's code has, since any might name a field."""
    request_type = (ROUTES[path].protocol or ROUTES[CHAT].protocol).request_type
    modules = [inspect.getmodule(kind) for kind in request_type.__mro__ if issubclass(kind, Request)]
    return sorted({*request_type.options_type.__struct_fields__, *words_in(*modules)})


INNER_KEYS = ["type", "url", "include_usage", *words_in(media, excerpts)]


def any_value(rng, depth=3):
    shape = rng.random()
    if not depth or shape < 0.6:
        return rng.choice(ODD_VALUES)
    if shape < 0.8:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(1, 3))]
    return {rng.choice(INNER_KEYS): any_value(rng, depth - 1) for _ in range(rng.randrange(1, 3))}


def plain_body(path):
    if path == RESPONSES:
        return body_for(path, max_output_tokens=2)
    if path == GENERATE_TOKENS:
        return {"token_ids": [7, 8, 9], "sampling_params": {"max_tokens": 2}}
    if path == EMBEDDINGS:
        return {"input": "Tell me a story."}
    return body_for(path if path in (CHAT, MESSAGES) else COMPLETIONS, max_tokens=2)


def odd_bodies(path, rng):
    for name in fields_read(path):
        yield plain_body(path) | {name: any_value(rng), "stream": rng.random() < 0.5}
        yield plain_body(path) | {name: rng.choice(NUMBERS)}
    for key in INNER_KEYS:
        conversation = [{"role": "user", "content": [{key: any_value(rng)}]}]
        yield plain_body(path) | {"input" if path == RESPONSES else "messages": conversation}


def test_the_fields_are_found_in_the_code():
    assert {"max_completion_tokens", "messages", "vllm_xargs", "tool_choice"} <= set(fields_read(CHAT))
    assert {"prompt", "prompt_embeds", "n", "best_of"} <= set(fields_read("/generate"))


@pytest.mark.parametrize("path", [path for path in POSTED if ROUTES[path].protocol])
def test_each_odd_value_is_refused_by_name_or_gives_the_scheduler_sane_numbers(path):
    request_type = ROUTES[path].protocol.request_type
    encoded = [json.dumps(value) for value in ODD_VALUES if value == value]  # NaN is not JSON, so no field has it
    for name in fields_read(path):
        start = json.dumps(plain_body(path))[:-1]
        for value in encoded:
            try:
                request = request_type.parse(f'{start}, "{name}": {value}}}'.encode())
            except InputError as error:
                assert name in str(error)
                continue
            assert 0 <= (request.max_tokens or 0) < 2**31
            assert 1 <= describe(request).tokens < 2**31
            assert all(request.stops)
            assert not request.is_resumable or len(request.stops) < 1000
            assert json.loads(b"".join(handoff.prefill_step(request, None)[1]))["stream"] is False


@pytest.mark.parametrize("path", [*POSTED, "/explain"])
async def test_arbitrary_values_harm_no_other_request_in_the_queue(path):
    rng = random.Random(path)
    good = [body_for(CHAT, f"Story {number}. " * 100, max_tokens=5) for number in range(4)]
    async with split_pool_of(engine=SMALL_ENGINE) as pool:
        url = pool.admin_url + path if path == "/explain" else path
        bodies = odd_bodies(CHAT if path == "/explain" else path, rng)
        async with kept_full(pool):
            waiting = [asyncio.create_task(pool.stream(CHAT, body)) for body in good[:2]]
            await until(lambda: pool.router.scheduler.queued == 2)
            odd = [asyncio.create_task(status_of(url, pool, json.dumps(body).encode())) for body in bodies]
            await until(lambda: sum(not task.done() for task in odd) <= pool.router.scheduler.queued - 2)
            waiting += [asyncio.create_task(pool.stream(CHAT, body)) for body in good[2:]]
        assert set(await asyncio.gather(*odd)) <= {200, 400, 404}
        replies = await asyncio.gather(*waiting)
        assert [reply.text for reply in replies] == [expected_reply(CHAT, body).text for body in good]
        await pool.settle()
        demand = pool.router.scheduler.demand()
        assert demand.active_requests == demand.decode_kv_tokens == demand.prefill_waiting_tokens == 0
        assert all(engine.job_tokens == engine.uncached_tokens == 0 for engine in pool.router.scheduler.engines)
        assert pool.router.api.server.body_memory.size_bytes == 0


async def status_of(url, pool, body, headers=b""):
    """Over a bare socket, since httpx is slow with hundreds of connections and will not send an odd header."""
    target = pool.http.base_url.join(url)
    reader, writer = await asyncio.open_connection(target.host, target.port)
    head = b"POST %b HTTP/1.1\r\nhost: x\r\nconnection: close\r\n%bcontent-length: %d\r\n\r\n"
    with contextlib.closing(writer):
        writer.write(head % (target.raw_path, headers, len(body)) + body)
        return int((await reader.read()).split()[1])


async def test_arbitrary_headers_get_an_answer_or_a_400():
    names = {name for module in (api, llumnix) for name in literals(module, bytes) if name.replace(b"-", b"").isalpha()}
    assert {b"x-baton-priority", b"x-llumnix-trace", b"traceparent"} <= names
    values = [b"", b"-" + b"9" * 5000, b"nan", b"\xff\xfe", b"[::1", b"%s%n", b"1, 2"]
    body = json.dumps(plain_body("/generate")).encode()
    async with pool_of() as pool:
        for name in sorted(names):
            asked = [status_of("/generate", pool, body, b"%b: %b\r\n" % (name, value)) for value in values]
            assert set(await asyncio.gather(*asked)) <= {200, 400}, name


async def test_a_hugely_negative_max_tokens_gets_a_400_while_others_wait():
    body = body_for(CHAT, "A story. " * 200, max_tokens=5)
    async with pool_of(0, 1, engine=SMALL_ENGINE) as pool:
        async with kept_full(pool):
            waiting = asyncio.create_task(pool.stream(CHAT, body))
            await until(lambda: pool.router.scheduler.queued)
            refused = await pool.http.post(CHAT, json=body_for(CHAT, max_tokens=-(10**400)))
            assert refused.status_code == 400
            assert "max_tokens" in refused.json()["error"]["message"]
        assert (await waiting).text == (await pool.stream(CHAT, body)).text == expected_reply(CHAT, body).text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"max_tokens": "5", "seed": -(2**63), "logprobs": False}),
        (CHAT, {"max_tokens": -1, "max_completion_tokens": 5}),
        (CHAT, {"max_tokens": 5, "stop": [f"stop {number}" for number in range(5000)]}),
        (COMPLETIONS, {"max_tokens": 0, "echo": True}),
        (RESPONSES, {"max_tokens": -1}),
    ],
)
async def test_an_odd_value_that_an_engine_takes_is_let_in(path, fields):
    async with pool_of() as pool:
        assert (await pool.http.post(path, json=body_for(path, **fields))).status_code == 200


@pytest.mark.parametrize(("prompt", "samples"), [("a", 10**9), ("a" * 100_000, 1000)], ids=["many", "long"])
async def test_llumnix_repeats_a_prompt_only_so_often(prompt, samples):
    async with pool_of() as pool:
        response = await pool.http.post("/generate", json={"prompt": prompt, "n": samples})
        assert response.status_code == 400
        assert not any(engine.received for engine in pool.engines.values())
