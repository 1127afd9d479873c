"""Sampled streams with reasoning and tool calls lose their engine, on real vLLM, and the official SDKs read them."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import anthropic
import httpx
import openai
import pytest

from baton_core.prometheus import total
from baton_core.vllm.request import CHAT, MESSAGES, RESPONSES
from benchmarks.router.agent_requests import PATHS, SCHEMAS, agent_request
from benchmarks.router.streams import read_stream
from e2e.engines.scripted_pool import hermes_call, qwen3_coder_call, scripted_pool
from e2e.engines.test_failover import prompt_tokens, set_drained

pytest_plugins = ["e2e.engines.agent_pool"]

QUESTION = "What is the weather like? " * 20
# Each part begins with a free choice, so a replay seldom gets as far as a cut, let alone through all of a test's cuts.
THOUGHTS = [f"{word} a < b?\nAsk." for word in ("Is", "Was", "If")]
TEXTS = [f"{word} me <b> see 🦜." for word in ("Let", "Help", "Watch")]
FIRST_CALLS = [("weather", {"city": f'{city} "Old"\n\nTown', "days": 3}) for city in ("Oslo", "Zürich")]
SECOND_CALLS = [("edit", {"lines": ["a", "b"], "path": path}) for path in ("x.py", "y/z.md")]
WRITERS = {"hermes": hermes_call, "qwen3_coder": qwen3_coder_call}
OTHER_PARSERS = [("qwen3_coder", "qwen3"), ("hermes", "deepseek_r1")]  # of tools and of reasoning
FINISH_REASONS = {CHAT: "tool_calls", MESSAGES: "tool_use", RESPONSES: "completed"}


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of a name and its arguments


REPLIES = [
    Reply(thought, text, calls)
    for thought, text, *calls in itertools.product(THOUGHTS, TEXTS, FIRST_CALLS, SECOND_CALLS)
]


def written(reply, parser="hermes", between="\n"):
    calls = [WRITERS[parser](name, **arguments) for name, arguments in reply.calls]
    return f"<think>{reply.reasoning}</think>{reply.text}{between.join(calls)}"


def through_sdk(pool, path, body, *, after=None, then=None):
    """The reply, its finish reason and its usage. `then` is called once `after` events have come."""
    url = pool.url if path == MESSAGES else f"{pool.url}/v1"
    sdk = anthropic.Anthropic if path == MESSAGES else openai.OpenAI
    body = body | {"model": pool.model}
    with sdk(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
        if path == CHAT:
            opened = client.chat.completions.stream(**body, stream_options={"include_usage": True})
        else:
            opened = (client.messages if path == MESSAGES else client.responses).stream(**body)
        with opened as stream:
            for count, _ in enumerate(stream, 1):
                if count == after:
                    then()
            return READERS[path](stream)


def read_chat(stream):
    final = stream.get_final_completion()
    message = final.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    usage = (final.usage.prompt_tokens, final.usage.completion_tokens)
    return Reply(message.reasoning, (message.content or "").strip(), calls), final.choices[0].finish_reason, usage


def read_message(stream):
    final = stream.get_final_message()
    text = "".join(block.text for block in final.content if block.type == "text")
    calls = [(block.name, block.input) for block in final.content if block.type == "tool_use"]
    cached = (final.usage.cache_read_input_tokens or 0) + (final.usage.cache_creation_input_tokens or 0)
    usage = (final.usage.input_tokens + cached, final.usage.output_tokens)
    return Reply(final.content[0].thinking, text.strip(), calls), final.stop_reason, usage


def read_response(stream):
    final = stream.get_final_response()
    calls = [(item.name, json.loads(item.arguments)) for item in final.output if item.type == "function_call"]
    usage = (final.usage.input_tokens, final.usage.output_tokens)
    return Reply(final.output[0].content[0].text, final.output_text.strip(), calls), final.status, usage


READERS = {CHAT: read_chat, MESSAGES: read_message, RESPONSES: read_response}


def counted(pool, name):
    return total(httpx.get(f"{pool.admin_url}/metrics", trust_env=False).content, f"baton_{name}_total") or 0


def tokens_in(pool, text):
    body = {"prompt": text, "add_special_tokens": False}
    return httpx.post(f"{pool.url}/tokenize", json=body, trust_env=False).json()["count"]


def raw_stream(pool, path, body):
    response = httpx.post(
        pool.url + path, json=body | {"model": pool.model, "stream": True}, timeout=120, trust_env=False
    )
    return response.content


def cut_everywhere(pool, path, body, replies, parser="hermes", *, step, separators=("\n",)):
    """Every second reply is cut again, a little further on."""
    # The grammar for required calls allows nothing between them.
    pool.say(*(written(reply, parser, between) for reply in replies for between in separators))
    pool.slow(0.002)  # or the server would put many tokens in one write
    _, finish_reason, (prompt, _) = through_sdk(pool, path, body)
    events = raw_stream(pool, path, body).count(b"\n\n")
    failovers = counted(pool, "failovers")
    cuts = range(2 + PATHS.index(path), events, step)
    for count, cut in enumerate(cuts):
        pool.cut(*([cut, 3 + cut % 17] if count % 2 else [cut]))
        reply, reason, usage = through_sdk(pool, path, body)
        assert reply in replies, cut
        assert (reason, usage[0]) == (finish_reason, prompt), cut
        # A cut can fall where the tokenizer would have joined two tokens.
        assert usage[1] == pytest.approx(tokens_in(pool, written(reply, parser)) + 1, abs=4), cut
    assert counted(pool, "failovers") - failovers >= len(cuts) - 2
    return finish_reason


@pytest.fixture(scope="module")
def other_pools(vllm, tmp_path_factory):
    """For each of OTHER_PARSERS, one engine that has the routes that render a prompt. They start side by side."""
    directory = tmp_path_factory.mktemp("parsers")

    def start(tool, reasoning):
        settings = {"tool_parser": tool, "reasoning_parser": reasoning, "args": ["--enable-scale-out"]}
        return pools.enter_context(scripted_pool(vllm, directory / tool, prefill=0, decode=1, **settings))

    with ExitStack() as pools, ThreadPoolExecutor() as threads:
        starts = {parsers: threads.submit(start, *parsers) for parsers in OTHER_PARSERS}
        yield {parsers: started.result() for parsers, started in starts.items()}


@pytest.mark.parametrize("path", PATHS)
def test_a_stream_goes_on_from_a_cut_anywhere(agent_pool, path):
    assert cut_everywhere(agent_pool, path, agent_request(path, QUESTION), REPLIES, step=7) == FINISH_REASONS[path]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("parsers", OTHER_PARSERS, ids="+".join)
def test_so_it_does_with_the_other_parsers(other_pools, parsers, path):
    pool, parser = other_pools[parsers], parsers[0]
    assert cut_everywhere(pool, path, agent_request(path, QUESTION), REPLIES, parser, step=11) == FINISH_REASONS[path]


@pytest.mark.parametrize(
    ("path", "demands"),
    [
        (CHAT, {"choice": "named"}),
        (MESSAGES, {"choice": "required", "single": True}),
        (RESPONSES, {"choice": "required", "strict": True}),
    ],
    ids=["named", "single", "strict"],
)
def test_a_forced_or_strict_call_goes_on_and_keeps_to_its_rules(agent_pool, path, demands):
    count = 2 if demands.get("strict") else 1
    second = ("edit", {"path": "x.py", "lines": ["a"]})  # a grammar wants the schema's order
    replies = [Reply(thought, "", [call, second][:count]) for thought in THOUGHTS for call in FIRST_CALLS]
    cut_everywhere(agent_pool, path, agent_request(path, QUESTION, **demands), replies, step=11, separators=("", "\n"))


def test_guided_text_goes_on_only_if_its_end_is_valid(agent_pool):
    schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMAS["weather"]}}
    body = {"messages": [{"role": "user", "content": QUESTION}], "response_format": schema}
    replies = [Reply(thought, json.dumps(call[1]), []) for thought in THOUGHTS for call in FIRST_CALLS]
    assert cut_everywhere(agent_pool, CHAT, body, replies, step=6) == "stop"

    agent_pool.say('<think>Hm.</think>{"city": "Oslo by the sea", "days": "many"}')
    agent_pool.cut(12)
    with pytest.raises(openai.APIError, match="schema"):
        through_sdk(agent_pool, CHAT, body)


def test_the_prompt_of_a_conversation_with_tool_results_is_found_without_the_render_route(agent_pool):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Zürich", "days": 1}}
    thought = {"type": "thinking", "thinking": "Ask.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain."}]}
    result["content"].append({"type": "tool_reference", "tool_name": "edit"})
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    addition = {"type": "tool_addition", "tool": removal["tool"]}
    body = agent_request(MESSAGES, QUESTION) | {"thinking": {"type": "adaptive"}}
    body["system"] = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be", " brief.")
    ]
    body["messages"] += [
        {"role": "assistant", "content": [thought, {"type": "text", "text": "On it."}, call]},
        {"role": "user", "content": [result, {"type": "text", "text": "And"}, {"type": "text", "text": "then?"}]},
        {"role": "system", "content": [{"type": "text", "text": "A reminder."}, removal, addition]},
        {"role": "user", "content": "Well?"},
    ]
    agent_pool.say(*map(written, REPLIES))
    agent_pool.slow(0.004)
    for _ in range(3):
        agent_pool.cut(25)
        assert len(read_stream(MESSAGES, raw_stream(agent_pool, MESSAGES, body)).calls) == 2


def test_a_reply_with_thinking_off_goes_on_without_markers(agent_pool):
    body = agent_request(CHAT, QUESTION) | {"chat_template_kwargs": {"enable_thinking": False}}
    name, arguments = FIRST_CALLS[0]
    agent_pool.say(*(text + hermes_call(name, **arguments) for text in TEXTS))
    agent_pool.slow(0.004)
    agent_pool.cut(4, 25)
    reply = read_stream(CHAT, raw_stream(agent_pool, CHAT, body))
    assert not reply.reasoning
    assert reply.text in TEXTS
    assert json.loads(reply.calls[0].arguments) == arguments


def on_decode_0(pool, path, then):
    """A reply that begins on decode-0. `then` is called in its reasoning, once decode-1 is in use again."""

    def act():
        set_drained(pool, "decode-1", False)
        then()

    long_replies = [reply._replace(reasoning=reply.reasoning + " And on." * 15) for reply in REPLIES]
    pool.say(*map(written, long_replies))
    pool.slow(0.03)
    set_drained(pool, "decode-1", True)
    reply, reason, _ = through_sdk(pool, path, agent_request(path, QUESTION), after=8, then=act)
    assert reply in long_replies
    assert reason == FINISH_REASONS[path]


@pytest.mark.parametrize("path", PATHS)
def test_a_drained_stream_moves_with_its_kv_cache(agent_pool, path):
    target = agent_pool.engines["decode-1"]
    pulled, computed = prompt_tokens(target, "external_kv_transfer"), prompt_tokens(target, "local_compute")
    moved, failovers = counted(agent_pool, "migrations"), counted(agent_pool, "failovers")
    transfers = target.metric("nixl_bytes_transferred_count")
    try:
        on_decode_0(agent_pool, path, lambda: set_drained(agent_pool, "decode-0", True))
    finally:
        set_drained(agent_pool, "decode-0", False)
    assert (counted(agent_pool, "migrations"), counted(agent_pool, "failovers")) == (moved + 1, failovers)
    agent_pool.wait_for(lambda: target.metric("nixl_bytes_transferred_count") > transfers, "the transfer", 30)
    assert prompt_tokens(target, "external_kv_transfer") > pulled
    assert prompt_tokens(target, "local_compute") - computed <= 1


def test_a_stream_of_a_killed_engine_goes_on(agent_pool):
    failovers = counted(agent_pool, "failovers")
    on_decode_0(agent_pool, MESSAGES, lambda: agent_pool.kill("decode-0"))
    assert counted(agent_pool, "failovers") == failovers + 1
