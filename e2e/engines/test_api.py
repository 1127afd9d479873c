"""The routes beyond plain generation, wherever the router depends on what vLLM does."""

import uuid

import httpx
import openai
import pytest

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.request import CHAT, COMPLETIONS, COUNT_TOKENS, GENERATE_TOKENS, MESSAGES, RESPONSES
from baton_router.config import Config
from e2e.engines.test_serving import PULLED, QUESTION
from tests.router.harness import Pool, free_ports, until


@pytest.fixture
async def http(pool):
    async with httpx.AsyncClient(base_url=pool.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
async def other(pool):
    """A second router on the same engines, which has an alias."""
    urls = {role: [e.url for e in pool.engines.values() if e.role == role] for role in ("prefill", "decode")}
    with free_ports(2) as (port, admin_port):
        settings = RouterSettings(
            **urls, port=port, admin_port=admin_port, disaggregate="always", aliases={"gpt-4o": pool.model}
        )
        router = Pool({}, Config(settings))
        async with router.router.serving(), router.http:
            await until(lambda: all(router.state(name) == "ready" for name in pool.engines))
            yield router


async def post(http, path, body):
    response = await http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def pulled_tokens(pool):
    return sum(engine.metric(**PULLED) for engine in pool.engines.values())


async def test_tokens_are_counted_and_the_billing_header_is_not_among_them(pool, http):
    body = {"model": pool.model, "system": "Be brief.", "messages": QUESTION}
    counted = await post(http, f"{COUNT_TOKENS}?beta=true", body)
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1a2b3;", "Be brief.")]
    system[1]["cache_control"] = {"type": "ephemeral"}
    reply = await post(http, MESSAGES, body | {"system": system, "max_tokens": 1, "cache_salt": uuid.uuid4().hex})
    prompt_tokens = sum(count for name, count in reply["usage"].items() if name.endswith("input_tokens"))
    assert counted["input_tokens"] == prompt_tokens


async def test_the_tokenizer_is_described(http):
    assert (await http.get("/tokenizer_info")).json()["eos_token"] == "<|im_end|>"


async def test_a_route_that_the_model_lacks_is_explained(http):
    response = await http.post("/v1/rerank", json={"query": "Which?", "documents": ["This."]})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "route_not_served")


async def test_a_chat_is_rendered_generated_with_a_handoff_and_derendered(pool, http, other):
    chat = {"model": pool.model, "messages": QUESTION, "temperature": 0, "max_tokens": 6, "min_tokens": 6}
    rendered = await post(http, f"{CHAT}/render", chat)
    before = pulled_tokens(pool)
    generated = await post(http, GENERATE_TOKENS, rendered | {"cache_salt": uuid.uuid4().hex})
    streamed = await other.stream(GENERATE_TOKENS, rendered | {"cache_salt": uuid.uuid4().hex})

    assert pulled_tokens(pool) - before >= 2 * (len(rendered["token_ids"]) - 1)
    assert "kv_transfer_params" not in generated
    assert streamed.done
    assert [token for c in streamed.choices() for token in c["token_ids"]] == generated["choices"][0]["token_ids"]
    derendered = await post(http, f"{CHAT}/derender", {"model": pool.model, "generate_response": generated})
    direct = await post(http, pool.engines["decode-0"].url + CHAT, chat)
    assert derendered["choices"][0]["message"]["content"] == direct["choices"][0]["message"]["content"]


async def test_the_other_apis_render_as_chat_does(pool, http):
    model = {"model": pool.model}
    ids = (await post(http, f"{CHAT}/render", model | {"messages": QUESTION}))["token_ids"]
    assert (await post(http, f"{MESSAGES}/render", model | {"messages": QUESTION, "max_tokens": 1}))["token_ids"] == ids
    assert (await post(http, f"{RESPONSES}/render", model | {"input": QUESTION}))["token_ids"] == ids
    assert (await post(http, f"{COMPLETIONS}/render", model | {"prompt": ids}))[0]["token_ids"] == ids


async def test_a_batch_of_chats_and_generative_scores_are_served(pool, http):
    batch = await post(http, f"{CHAT}/batch", {"model": pool.model, "messages": [QUESTION] * 2, "max_tokens": 1})
    scores = await post(http, "/generative_scoring", {"query": "Is it", "items": [" so?"], "label_token_ids": [7, 8]})
    assert (len(batch["choices"]), len(scores["data"])) == (2, 1)


async def test_a_response_on_each_decode_engine_is_fetched_and_continued_through_another_router(pool, http, other):
    body = {"model": pool.model, "input": QUESTION, "max_output_tokens": 4}
    for name, idle in (("decode-0", "decode-1"), ("decode-1", "decode-0")):
        await other.drain(idle)
        created = await other.http.post(RESPONSES, json=body | {"model": "gpt-4o"})
        await other.http.delete(f"{other.admin_url}/engines/{idle}/drain")
        first = created.json()
        assert (created.headers["x-baton-prefill"], created.headers["x-baton-decode"]) == ("prefill-0", name)
        assert (await http.get(f"{pool.engines['prefill-0'].url}{RESPONSES}/{first['id']}")).status_code == 404
        assert (await http.get(f"{RESPONSES}/{first['id']}")).json() == first

        continued = await http.post(RESPONSES, json=body | {"input": "Go on.", "previous_response_id": first["id"]})
        assert continued.headers["x-baton-decode"] == name
        assert continued.json()["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert (await http.get(f"{RESPONSES}/resp_none")).json()["error"]["code"] == "response_not_found"
    assert (await http.get(f"{RESPONSES}/{first['id']}?stream=true")).status_code == 400


async def test_a_background_stream_is_followed_and_cancelled_through_another_router(pool, other):
    body = {"model": pool.model, "input": QUESTION, "max_output_tokens": 1500, "extra_body": {"ignore_eos": True}}
    async with (
        openai.AsyncOpenAI(base_url=f"{pool.url}/v1", api_key="unused", max_retries=0) as first,
        openai.AsyncOpenAI(base_url=f"{other.url}/v1", api_key="unused", max_retries=0) as second,
    ):
        stream = await first.responses.create(**body, background=True, stream=True)
        response_id = (await anext(stream)).response.id
        async with await second.responses.retrieve(response_id, stream=True, starting_after=2) as followed:
            assert [(await anext(followed)).sequence_number for _ in range(3)] == [3, 4, 5]
        assert (await second.responses.cancel(response_id)).status == "cancelled"
        with pytest.raises(openai.APIError, match="has the status cancelled"):
            async for _ in stream:
                pass


async def test_a_request_with_tools_that_its_client_runs_gets_a_handoff(pool, http):
    tools = [{"type": "custom", "name": "apply_patch"}, {"type": "local_shell"}, {"type": "web_search"}]
    body = {"input": QUESTION, "tools": tools, "tool_choice": "none", "max_output_tokens": 2}
    before = pulled_tokens(pool)
    reply = await post(http, RESPONSES, body | {"cache_salt": uuid.uuid4().hex})
    assert pulled_tokens(pool) - before >= reply["usage"]["input_tokens"] - 1


async def test_an_alias_is_listed_with_the_models_length(pool, other):
    cards = {card["id"]: card for card in (await other.http.get("/v1/models")).json()["data"]}
    assert cards["gpt-4o"]["max_model_len"] == cards[pool.model]["max_model_len"]
