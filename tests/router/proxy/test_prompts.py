import json

import pytest

from baton_router.proxy.prompts import describe
from baton_router.routes.chat import ChatRequest
from baton_router.routes.completions import CompletionRequest
from baton_router.routes.messages import MessagesRequest


def described(prompt, **style):
    return describe(CompletionRequest.parse(json.dumps({"prompt": prompt}, **style).encode()))


def test_token_ids_are_counted_exactly_and_hash_the_same_however_they_are_spaced():
    ids = list(range(5000))
    assert described(ids) == described(ids, separators=(",", ":")) == described(ids, indent="\t")
    assert described(ids).tokens == 5000


def test_a_longer_list_of_token_ids_has_the_blocks_of_its_start_and_no_others():
    start, longer, other = (described(ids).blocks for ids in ([*range(3000)], [*range(5000)], [*range(1, 5000)]))
    assert len(start) > 5
    assert longer[: len(start)] == start
    assert not set(other) & set(longer)


def text_block(text, **more):
    return {"type": "text", "text": text, **more}


def agents_turn(turn, *, instructions="Be brief. "):
    """As Claude Code sends it: a new billing header, and only the last message in a block, which has the marker."""
    billing = f"x-anthropic-billing-header: cch={turn:05x};"
    messages = [{"role": "system", "content": billing}]
    messages += [{"role": "user", "content": f"File {number}. " * 500} for number in range(turn)]
    messages[-1]["content"] = [text_block(messages[-1]["content"], cache_control={"type": "ephemeral"})]
    body = {"system": [text_block(billing), text_block(instructions * 500)], "messages": messages}
    return describe(MessagesRequest.parse(json.dumps(body).encode()))


def test_an_agents_next_turn_has_every_block_of_the_last_whatever_the_engine_drops():
    earlier = agents_turn(2).blocks
    assert len(earlier) > 10
    assert agents_turn(3).blocks[: len(earlier)] == earlier
    assert not set(agents_turn(2, instructions="Be kind. ").blocks) & set(earlier)


def test_a_system_prompt_that_is_one_text_counts_whole_as_it_does_for_the_engine():
    body = {"system": "x-anthropic-billing-header: cch=1;\n" + "Be brief. " * 500, "messages": []}
    assert describe(MessagesRequest.parse(json.dumps(body).encode())).tokens > 1000


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"sort_keys": True}])
def test_a_cache_marker_in_a_chat_changes_no_hash(style):
    def chat(**marker):
        body = {"messages": [{"role": "user", "content": [text_block("Hello. ", **marker), text_block("Bye. " * 500)]}]}
        return describe(ChatRequest.parse(json.dumps(body, **style).encode()))

    assert chat(cache_control={"type": "ephemeral", "ttl": "1h"}) == chat()
