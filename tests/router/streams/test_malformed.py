"""Whatever an engine puts in a stream, the client gets the whole reply or an error."""

import json

import pytest

from baton_core.vllm.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from baton_lab.engine.language import expected_reply
from baton_router.scheduling import outliers
from benchmarks.router.streams import read_stream
from tests.router.harness import body_for, pool_of
from tests.router.proxy.test_odd_engines import END, opening, scripted, token

NOT_OBJECTS = [b'{"choices":[{"ind', b"garbage", b"[1]", b"null", b"{}", b'{"a":"\xff"}', b'{"a":' + b"[" * 5000]
USAGES = ["many", [1], {"prompt_tokens": "x"}, {"completion_tokens": -1}, {"input_tokens": 10**30}]
CHOICES = [
    1,
    {},
    {"delta": "a"},
    {"delta": {"content": 1}},
    {"delta": {"tool_calls": [1]}},
    {"text": ["a"]},
    {"text": "a", "index": [0]},
    {"text": "a", "finish_reason": {}},
    {"text": "a", "logprobs": {"text_offset": [1]}},
    {"text": "a", "logprobs": {"content": [[1]]}},
    *({"text": "a", "token_ids": ids} for ids in ("1", ["1"], [-1], [2**32], [1.5])),
    *({"text": "a", "prompt_token_ids": ids} for ids in (True, [1, "x"], [1, -1])),
]
CHUNKS = [
    *({"choices": choices} for choices in (None, "a", {"0": {}}, [])),
    *({"choices": [choice]} for choice in CHOICES),
    *({"choices": [{"text": "a"}], "usage": usage} for usage in USAGES),
    {"choices": [], "usage": {"prompt_tokens": 1}},
]
EVENTS = [
    {"type": ["message_stop"]},
    {"type": "message_delta", "delta": None},
    {"type": "content_block_delta", "delta": "a"},
    {"type": "response.output_text.delta", "delta": {}},
    {"type": "response.completed", "response": "done"},
    {"type": "content_block_stop", "index": 7, "output_index": 7},
    {"type": "content_block_start", "index": "0", "content_block": {}},
    {"type": "response.output_item.added", "output_index": 0, "item": {"name": 1}},
    *({"type": "response.completed", "response": {"usage": usage}} for usage in USAGES),
    *({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage} for usage in USAGES),
]


def spoilers(documents):
    """Each spoils an engine's next stream, after so many events."""

    def replacing(data):
        return lambda faults, after: vars(faults).update(malformed_after_events=after, malformed_data=data)

    encoded = [json.dumps(document, separators=(",", ":")).encode() for document in documents]
    found = {data[:100]: replacing(data) for data in NOT_OBJECTS + encoded}
    return found | {b"[DONE]": lambda faults, after: setattr(faults, "done_after_events", after)}


@pytest.mark.parametrize("after", [0, 6])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_malformed_chunk_or_an_early_end_fails_over(path, after):
    body = body_for(path, max_tokens=20)
    async with pool_of(0, 1) as pool:
        for count, (name, spoil) in enumerate(spoilers(CHUNKS).items(), 1):
            spoil(pool["decode-0"].faults, after)
            reply = await pool.stream(path, body)
            assert (reply.error, reply.text) == (None, expected_reply(path, body).text), name
            assert pool.metric("failovers_total") == count, name


@pytest.mark.parametrize("after", [1, 10])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_a_malformed_event_fails_over(path, after):
    body = body_for(path, stream=True)
    async with pool_of(0, 1) as pool:
        for count, (name, spoil) in enumerate(spoilers(EVENTS).items(), 1):
            spoil(pool["decode-0"].faults, after)
            reply = read_stream(path, (await pool.http.post(path, json=body)).content)
            assert (reply.usage["output_tokens"], pool.metric("failovers_total")) == (40, count), name


async def test_a_stream_of_several_choices_needs_a_finish_reason_for_each():
    body = body_for(CHAT, max_tokens=8, n=2, temperature=1, seed=1)
    async with pool_of(0, 1) as pool:
        whole = await pool.stream(CHAT, body)
        for after in range(len(whole.events)):
            pool["decode-0"].faults.done_after_events = after
            assert (await pool.stream(CHAT, body)).digest() == whole.digest(), after


async def test_an_absurd_id_is_noticed_in_a_chunk_that_is_otherwise_like_the_last():
    first = [opening(1), token("a", 2), token("b", 3), token("x", 2**40)]
    async with scripted(first, [opening(1, 2, 3), token("c", 4), END], compact=True) as (pool, _):
        assert (await pool.stream(CHAT, body_for(CHAT))).text == "abc"


async def test_an_engine_that_spoils_every_stream_in_its_middle_is_ejected(monkeypatch):
    monkeypatch.setattr(outliers, "_FIRST_EJECTION_SECONDS", 600)  # it would pass the probe
    async with pool_of(0, 2, policy="round-robin") as pool:
        for _ in range(6):
            pool["decode-0"].faults.malformed_after_events = 5
            assert (await pool.stream(CHAT, body_for(CHAT, max_tokens=20))).error is None
        assert pool.metric("failovers_total") == 3


@pytest.mark.parametrize("tokens", [-1, 10**7, 10**30])
async def test_absurd_usage_in_a_reply_teaches_the_scheduler_nothing(tokens):
    good = {"choices": [{"finish_reason": "stop"}]}
    async with scripted(good | {"usage": {"prompt_tokens": tokens, "completion_tokens": tokens}}, good) as (pool, _):
        assert (await pool.http.post(CHAT, json=body_for(CHAT))).status_code == 200
        speeds = pool.router.scheduler.speeds
        assert (speeds.output_tokens, speeds.tokens_per_estimate) == (256, 1)
