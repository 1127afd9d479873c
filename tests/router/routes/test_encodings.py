"""Bodies that are compressed, or are not the JSON that they should be."""

import asyncio
import gzip
import json
import random

import pytest

from baton_core.vllm.request import CHAT, TOKENIZE
from baton_lab.engine.language import expected_reply
from baton_router.http import parser
from baton_router.http.encoding import decoded_body
from tests.router.harness import body_for, pool_of

BODY = body_for(CHAT, max_tokens=5)
PLAIN = json.dumps(BODY).encode()
GZIP = {"content-encoding": "gzip"}


async def test_a_gzip_body_is_served_like_any_other():
    async with pool_of(0, 1) as pool:
        for content in (gzip.compress(PLAIN), gzip.compress(PLAIN[:20]) + gzip.compress(PLAIN[20:])):
            reply = (await pool.http.post(CHAT, content=content, headers=GZIP)).json()
            assert reply["choices"][0]["message"]["content"] == expected_reply(CHAT, BODY).text
        assert (await pool.http.post(TOKENIZE, content=gzip.compress(PLAIN), headers=GZIP)).json()["count"]


async def test_the_size_limit_holds_for_what_a_body_unpacks_to(monkeypatch):
    monkeypatch.setattr(parser, "MAX_BODY_BYTES", 2**20)
    async with pool_of(0, 1) as pool:
        response = await pool.http.post(CHAT, content=gzip.compress(PLAIN + b" " * 2**20), headers=GZIP)
        assert response.status_code == 413
        await pool.settle()
        assert pool.router.api.server.body_memory.size_bytes == 0


@pytest.mark.parametrize("plain", [bytes(4 * 2**20), random.Random(0).randbytes(4 * 2**20)], ids=["zeros", "noise"])
async def test_other_tasks_have_many_turns_while_a_body_is_unpacked(plain):
    request = parser.IncomingRequest(parser.BodyMemory())
    request.headers[b"content-encoding"] = b"GZIP"
    request.add(gzip.compress(plain, 1))
    unpacking = asyncio.create_task(decoded_body(request))
    turns = 0
    while not unpacking.done():
        await asyncio.sleep(0)
        turns += 1
    assert unpacking.result() == plain
    assert turns >= 16


async def test_another_encoding_gets_415():
    async with pool_of(0, 1) as pool:
        response = await pool.http.post(CHAT, content=PLAIN, headers={"content-encoding": "zstd"})
        assert (response.status_code, response.headers["accept-encoding"]) == (415, "gzip")


async def test_each_400_names_the_real_cause():
    cases = [
        (PLAIN, GZIP, "cannot be unpacked"),
        (gzip.compress(PLAIN)[:-4], GZIP, "cut short"),
        (gzip.compress(b"") * 200, GZIP, "more than 100 members"),
        (gzip.compress(PLAIN), {}, "lacks the header Content-Encoding"),
        (b"", {}, "empty"),
        (PLAIN.decode().encode("utf-16"), {}, "UTF-16"),
        (b"model=sim&prompt=Hello", {}, "a form"),
        (b'{"temperature": NaN}', {}, "no NaN"),
    ]
    async with pool_of(0, 1) as pool:
        for content, headers, cause in cases:
            response = await pool.http.post(CHAT, content=content, headers=headers)
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]
