"""What RFC 9110 and 9112 ask of methods and of repeated headers."""

import pytest

from baton_core.vllm.request import CHAT
from tests.router.harness import body_for, pool_of
from tests.router.http.test_server import GET, on_uvloop, post, site


async def test_head_gives_the_headers_of_get_and_no_body():
    async with pool_of() as pool:
        for path in ("/v1/models", "/version", "/health", "/is_ready"):
            head = await pool.http.head(path)
            get = await pool.http.get(path)  # on the same connection, which a stray body would spoil
            assert (head.status_code, get.status_code) == (200, 200)
            assert head.headers["content-length"] == str(len(get.content))
            assert head.headers["content-type"] == get.headers["content-type"]


async def test_a_405_lists_the_methods_that_are_allowed():
    async with pool_of() as pool:
        answers = [await pool.http.head(CHAT), await pool.http.post("/v1/models")]
    assert [(answer.status_code, answer.headers["allow"]) for answer in answers] == [(405, "POST"), (405, "GET, HEAD")]


async def test_the_lines_of_a_list_header_all_reach_the_engine():
    async with pool_of(0, 1) as pool:
        await pool.http.post(CHAT, json=body_for(CHAT), headers=[("anthropic-beta", "a"), ("Anthropic-Beta", "b")])
        assert pool["decode-0"].received[-1].headers["anthropic-beta"] == "a, b"


async def test_two_content_types_are_served_since_the_router_reads_neither():
    headers = [("content-type", "application/json"), ("content-type", "application/json; charset=utf-8")]
    async with pool_of(0, 1) as pool:
        assert (await pool.http.post(CHAT, json=body_for(CHAT), headers=headers)).status_code == 200


@pytest.mark.parametrize("name", ["authorization", "x-api-key", "x-baton-priority"])
async def test_two_values_for_a_header_that_takes_one_are_refused(name):
    async with pool_of(0, 1) as pool:
        refused = await pool.http.post(CHAT, json=body_for(CHAT), headers=[(name, "1"), (name, "2")])
        assert refused.status_code == 400
        assert name in refused.json()["error"]["message"]
        assert (await pool.http.post(CHAT, json=body_for(CHAT), headers=[(name, "1"), (name, "1")])).status_code == 200


@pytest.mark.parametrize(
    "wire",
    [
        post(b"hi", headers=b"host: x\r\n"),
        post(b"hi", headers=b"content-length: 3\r\n"),
        b"POST /echo HTTP/1.1\r\nhost: x\r\ncontent-length: " + b"0" * 5000 + b"2\r\n\r\n",
    ],
    ids=["two hosts", "two lengths", "a padded length"],
)
@on_uvloop
async def test_a_head_that_could_be_read_two_ways_ends_the_connection(wire):
    async with site() as found:
        found.send(wire)
        assert await found.refusal() == (400, "invalid_request")


@on_uvloop
async def test_a_refused_head_request_gets_no_body():
    async with site() as found:
        found.send(GET.replace(b"GET", b"HEAD").replace(b"host: x", b"host: x\r\nhost: y"))
        status, _ = await found.head()
        assert (status, await found.reader.read()) == (400, b"")
