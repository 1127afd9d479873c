"""The routes that take a turn in the queue, and the shapes of their errors."""

import json

import anthropic
import pytest

from baton_core.vllm.request import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES
from baton_router.http import parser
from baton_router.http.sse import DONE, event_of
from baton_router.routes.cohere import Cohere, CohereRequest
from baton_router.routes.pooling import Pooling
from baton_router.routes.table import ROUTES
from baton_router.streams.relay import ReportedError
from tests.router.harness import body_for, pool_of, split_pool_of, until

OPTIONAL = [path for path, route in ROUTES.items() if isinstance(route.protocol, Pooling) and "embeddings" not in path]


async def test_each_route_is_queued_and_sent_to_the_same_path_and_says_what_an_engine_lacks():
    body = {"model": "sim", "query": "Which?", "documents": ["This."]}
    paths = [*OPTIONAL, f"{CHAT}/batch", "/cohere/v2/chat"]
    async with pool_of(0, 1) as pool:
        for path in paths:
            response = await pool.http.post(path, json=body | {"kv_transfer_params": {"do_remote_prefill": True}})
            received = pool["decode-0"].received.pop()
            assert (received.path, received.body) == (path, body)
            assert response.status_code == 404
            assert f"do not serve {path}." in response.text
            assert (ROUTES[path].requirement or "") in response.text
        await until(lambda: pool.metric("queue_seconds_count") == len(paths))


def assert_anthropic_error(response, status, kind):
    assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (status, "error", kind)


async def test_the_routers_errors_on_the_messages_routes_have_anthropics_shape(monkeypatch):
    key = {"x-api-key": "key"}
    body = body_for(MESSAGES)
    async with pool_of(0, 1, client_keys=[b"key"]) as pool:
        for path in (MESSAGES, COUNT_TOKENS):
            post = pool.http.post
            assert_anthropic_error(await post(path, json=body), 401, "authentication_error")
            assert_anthropic_error(await post(path, content=b"{", headers=key), 400, "invalid_request_error")
            assert_anthropic_error(await post(f"{path}/batches", headers=key), 404, "not_found_error")
            assert_anthropic_error(await pool.http.get(path, headers=key), 405, "invalid_request_error")
            with monkeypatch.context() as patch:
                patch.setattr(parser, "MAX_BODY_BYTES", 10)
                assert_anthropic_error(await post(path, json=body, headers=key), 413, "request_too_large")
            with monkeypatch.context() as patch:
                patch.setattr(parser, "MAX_HELD_BYTES", 10)
                assert_anthropic_error(await post(path, json=body, headers=key), 429, "rate_limit_error")
        await pool.kill("decode-0")
        await until(lambda: pool.state("decode-0") == "down")
        async with anthropic.AsyncAnthropic(base_url=pool.url, api_key="key", max_retries=0) as client:
            with pytest.raises(anthropic.InternalServerError) as raised:
                await client.messages.create(**body)
        assert_anthropic_error(raised.value.response, 503, "overloaded_error")


async def test_other_apis_keep_their_own_shapes():
    async with pool_of(0, 1, client_keys=[b"key"]) as pool:
        assert (await pool.http.post(RESPONSES)).json()["error"]["code"] == "invalid_api_key"
        assert "key" in (await pool.http.post("/cohere/v2/chat/render")).json()["message"]


CODEX_TOOLS = [
    {"type": "function", "name": "shell"},
    {"type": "custom", "name": "apply_patch"},
    {"type": "local_shell"},
    {"type": "namespace", "name": "agents", "tools": []},
    {"type": "web_search"},
    {"type": "mcp", "server_label": "docs"},
]


@pytest.mark.parametrize(
    ("tool", "is_split"),
    [
        ({"type": "tool_search"}, True),
        ({"type": "web_search_preview"}, False),
        ({"type": "code_interpreter"}, False),
        ({"type": "mcp", "server_label": "container"}, False),
    ],
)
async def test_only_a_tool_that_the_engine_runs_keeps_a_response_on_one_engine(tool, is_split):
    async with split_pool_of() as pool:
        response = await pool.http.post(RESPONSES, json=body_for(RESPONSES, tools=[*CODEX_TOOLS, tool]))
        assert response.status_code == 200
        assert ("x-baton-prefill" in response.headers) == is_split


class Written(bytearray):
    def write(self, events, source=None):
        self += events


@pytest.mark.parametrize("reason", ["COMPLETE", "ERROR", None])
def test_a_cohere_stream_is_whole_only_if_it_ends_well(reason):
    events = [event_of({"type": "message-start"}), event_of({"type": "content-delta", "delta": {}})]
    events += [event_of({"type": "message-end", "delta": {"finish_reason": reason}})] if reason else []
    stream = b"".join([*events, DONE])
    written = Written()
    relay = Cohere().relay(CohereRequest.parse(json.dumps({"stream": True}).encode()), written, None)
    relay.on_first_token = lambda is_first: None
    if reason == "COMPLETE":
        relay.feed(stream)
        assert (written, relay.finish()) == (stream, True)
    else:
        with pytest.raises(ReportedError):
            relay.feed(stream)
