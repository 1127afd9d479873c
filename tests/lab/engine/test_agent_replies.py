import json
from pathlib import Path

import pytest

from baton_lab.engine.agent_language import is_valid
from benchmarks.router.agent_requests import PATHS, agent_request
from benchmarks.router.streams import ProtocolError, ReportedError, read_stream, read_whole
from tests.lab.engine.contract import CHAT, MESSAGES, RESPONSES

CALLED = {CHAT: "tool_calls", MESSAGES: "tool_use", RESPONSES: "completed"}
RECORDED = Path(__file__).parents[2] / "router/streams/recorded"
RECORDINGS = {CHAT: "chat.sse", MESSAGES: "messages.sse", RESPONSES: "responses.sse"}


@pytest.fixture
async def engine(start):
    return await start(None, tool_call_parser="hermes", reasoning_parser="qwen3")


async def streamed(engine, path, body):
    return read_stream(path, (await engine.post(path, stream=True, **body)).content)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tokens_per_event", [1, 7, 1000])
async def test_a_stream_has_the_reasoning_text_and_calls_of_the_whole_reply(engine, path, tokens_per_event):
    engine.server.faults.tokens_per_event = tokens_per_event
    body = agent_request(path, "Hello")
    whole = read_whole(path, await engine.ask(path, **body))
    reply = await streamed(engine, path, body)

    assert (reply.reasoning, reply.text, reply.calls) == (whole.reasoning, whole.text, whole.calls)
    assert reply.finish_reason == whole.finish_reason == CALLED[path]
    assert reply.reasoning and reply.text and reply.calls
    assert is_valid(path, body, reply.reasoning, reply.text, reply.calls)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("options", "has_text", "call_counts"),
    [
        ({"choice": "required"}, False, {1, 2, 3}),
        ({"choice": "named"}, False, {1}),
        ({"choice": "none"}, True, {0}),
        ({"single": True}, True, {1}),
    ],
)
async def test_the_tool_choice_is_honoured(engine, path, options, has_text, call_counts):
    body = agent_request(path, "Hello", **options) | {"temperature": 1}
    reply = await streamed(engine, path, body)

    assert bool(reply.text) == has_text
    assert len(reply.calls) in call_counts
    assert is_valid(path, body, reply.reasoning, reply.text, reply.calls)


async def test_chunks_carry_every_token_id_while_markup_is_held_back(engine):
    body = agent_request(CHAT, "Hello") | {"return_token_ids": True}
    choices = [chunk["choices"][0] for chunk in (await engine.stream(CHAT, **body))[1:-1]]
    whole = await engine.ask(CHAT, **body)

    assert choices[0]["delta"] == {}
    assert [token for choice in choices for token in choice["token_ids"]] == whole["choices"][0]["token_ids"]


async def test_hiding_the_reasoning_hides_the_token_ids(engine):
    body = agent_request(CHAT, "Hello") | {"return_token_ids": True, "include_reasoning": False}
    choices = [chunk["choices"][0] for chunk in (await engine.stream(CHAT, **body))[1:-1]]

    assert choices
    assert not any(choice["token_ids"] or "reasoning" in choice["delta"] for choice in choices)


async def test_a_call_that_the_limit_cuts_short_is_streamed_but_is_text_in_a_whole_reply(engine):
    body = agent_request(MESSAGES, "Hello", choice="named")
    body["max_tokens"] = (await engine.ask(MESSAGES, **body))["usage"]["output_tokens"] - 10
    whole = read_whole(MESSAGES, await engine.ask(MESSAGES, **body))
    reply = await streamed(engine, MESSAGES, body)

    assert reply.finish_reason == whole.finish_reason == "max_tokens"
    assert whole.text.startswith("<tool_call>") and not whole.calls
    assert not is_valid(MESSAGES, body, reply.reasoning, reply.text, reply.calls)


async def test_a_response_gives_its_prompt_ids_when_asked(engine):
    body = agent_request(RESPONSES, "Hello") | {"max_output_tokens": 1, "enable_response_messages": True}
    response = await engine.ask(RESPONSES, **body)
    tokenized = await engine.ask("/tokenize", **agent_request(CHAT, "Hello"))

    assert response["input_messages"][0]["tokens"] == tokenized["tokens"]


@pytest.mark.parametrize("tag", ["{", '{"format": {"type": "token"}}'])
async def test_an_unknown_structural_tag_is_refused(engine, tag):
    response = await engine.post(CHAT, **agent_request(CHAT, "Hello"), structured_outputs={"structural_tag": tag})

    assert (response.status_code, response.json()["error"]["param"]) == (400, "structured_outputs")


def shape(value):
    """An event without what differs between replies. The fields that repeat a request are not all simulated."""
    if isinstance(value, dict):
        skipped = ("response", "system_fingerprint", "usage")
        return {name: part if name == "type" else shape(part) for name, part in value.items() if name not in skipped}
    if isinstance(value, list):
        return [shape(part) for part in value if isinstance(part, dict)]
    return type(value).__name__


def shapes(stream):
    events = [line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data: {")]
    return {json.dumps(shape(json.loads(event)), sort_keys=True) for event in events}


@pytest.mark.parametrize("path", PATHS)
async def test_events_have_the_fields_of_those_recorded_from_vllm(engine, path):
    options = {"return_token_ids": True, "stream_options": {"include_usage": True}} if path == CHAT else {}
    response = await engine.post(path, stream=True, **agent_request(path, "Hello"), **options)

    assert shapes((RECORDED / RECORDINGS[path]).read_text()) <= shapes(response.text)


@pytest.mark.parametrize("path", PATHS)
def test_the_reader_notices_any_event_that_is_lost_or_repeated(path):
    events = (RECORDED / RECORDINGS[path]).read_bytes().split(b"\n\n")[:-1]
    whole = read_stream(path, b"\n\n".join([*events, b""]))
    assert whole.reasoning and whole.text and all(json.loads(call.arguments) for call in whole.calls)

    for index, event in enumerate(events):
        if b'"delta":{},"logprobs":null,"finish_reason":null' in event or b'"choices":[]' in event:
            continue
        for damaged in (events[:index] + events[index + 1 :], events[: index + 1] + events[index:]):
            try:
                reply = read_stream(path, b"\n\n".join([*damaged, b""]))
            except ProtocolError:
                continue
            assert path != RESPONSES
            assert (reply.reasoning, reply.text, reply.calls) != (whole.reasoning, whole.text, whole.calls)


def test_the_reader_raises_the_error_that_a_stream_ends_with():
    with pytest.raises(ReportedError, match="gone"):
        read_stream(MESSAGES, b'event: error\ndata: {"type":"error","error":{"message":"gone"}}\n\n')
