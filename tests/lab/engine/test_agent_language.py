import json
import re

import pytest

from baton_lab.engine.agent_language import BOTH_PARSERS, is_valid
from baton_lab.engine.language import expected_reply
from baton_lab.engine.parsers import markup
from baton_lab.engine.settings import Parsers
from baton_lab.engine.tokens import encode
from benchmarks.router.agent_requests import PATHS, agent_request
from tests.lab.engine.contract import CHAT, MESSAGES, RESPONSES

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "side": {"enum": ["left", "right"]}}}
GUIDED = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}}
SAMPLED = {"temperature": 1, "seed": 1}


def reply_to(body, path=CHAT):
    return expected_reply(path, body, parsers=BOTH_PARSERS)


def parts_of(output):
    texts = {part.kind: part.text for part in output.parts}
    calls = [(part.name, part.text) for part in output.parts if part.kind == "call"]
    return texts.get("reasoning", ""), texts.get("text", ""), calls


def with_calls(count, **options):
    bodies = (agent_request(CHAT, f"Task {number}", **options) for number in range(100))
    return next(body for body in bodies if len(parts_of(reply_to(body))[2]) == count)


def carried_on(body, written, tag=None, **fields):
    """The reply to a continuation of `body`, which has its tools and none of its constraints."""
    prompt = reply_to(body).prompt + encode(written)
    request = agent_request(CHAT, "dummy") | {"kv_transfer_params": {"prompt_token_ids": prompt}} | fields
    if tag:
        request["structured_outputs"] = {"structural_tag": json.dumps({"type": "structural_tag", "format": tag})}
    return reply_to(request)


def prefix(text):
    return {"type": "sequence", "elements": [{"type": "const_string", "value": text}, {"type": "any_text"}]}


def test_a_greedy_reply_is_carried_on_from_any_character():
    body = with_calls(2)
    whole = reply_to(body).text
    assert whole == markup(*parts_of(reply_to(body)))

    for cut in range(len(whole) + 1):
        assert whole[:cut] + carried_on(body, whole[:cut]).text == whole


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_forced_call_is_finished_and_others_follow(choice):
    body = with_calls(3, choice=choice)
    whole = reply_to(body).text
    start = whole.index("\n<tool_call>", whole.index("</tool_call>")) + 1

    for cut in range(start + 1, whole.index("</tool_call>", start)):
        rest = carried_on(body, whole[:start], prefix(whole[start:cut]))
        assert whole[:start] + rest.text == whole
        assert [part.call_index for part in rest.parts] == [0, 1]


@pytest.mark.parametrize("options", [{"choice": "named"}, {"single": True}])
def test_a_tag_with_an_end_allows_one_call(options):
    for number in range(6):
        body = agent_request(CHAT, f"Task {number}", **options)
        whole = reply_to(body).text
        start = whole.index("<tool_call>")
        tag = {"type": "tag", "begin": whole[start:-30], "content": {"type": "any_text"}, "end": "</tool_call>"}

        assert whole.count("<tool_call>") == 1
        assert whole[:start] + carried_on(body, whole[:start], tag).text == whole


def test_a_prompt_that_ends_inside_a_call_leaks_its_markup_as_text():
    body = with_calls(1)
    reasoning, text, calls = parts_of(carried_on(body, reply_to(body).text[:-30]))

    assert (reasoning, calls) == ("", [])
    assert text.endswith("</tool_call>")


def test_a_grammar_starts_afresh_whatever_the_prompt_holds():
    body = with_calls(1)
    assert parts_of(carried_on(body, reply_to(body).text, tool_choice="required"))[2]

    whole = reply_to(body | GUIDED).text
    assert carried_on(body, whole[:-10], **GUIDED).text.startswith('{"name": ')


def test_guided_output_is_finished_without_its_grammar_only_if_the_model_has_reasoned():
    body = agent_request(CHAT, "Who?") | GUIDED
    whole = reply_to(body).text
    start = whole.index("</think>") + len("</think>")
    assert list(json.loads(whole[start:])) == ["name", "side"]
    for cut in range(start + 1, len(whole)):
        assert whole[:cut] + carried_on(body, whole[:cut]).text == whole

    body["chat_template_kwargs"] = {"enable_thinking": False}
    whole = reply_to(body).text
    assert list(json.loads(whole)) == ["name", "side"]
    assert not carried_on(body, whole[:20]).text.endswith("}")


@pytest.mark.parametrize("path", PATHS)
def test_sampled_replies_differ_and_are_all_valid(path):
    body = agent_request(path, "Hello") | {"temperature": 1}
    replies = [reply_to(body, path) for _ in range(10)]

    assert len({reply.text for reply in replies}) == 10
    assert all(is_valid(path, body, *parts_of(reply)) for reply in replies)
    assert not is_valid(path, agent_request(path, "Hullo"), *parts_of(replies[0]))


def test_the_checker_refuses_any_dropped_or_doubled_piece():
    body = with_calls(2)
    reasoning, text, calls = parts_of(reply_to(body))

    def damaged(whole):
        pieces = re.findall(r"\s*\S+|\s+", whole)
        for index in range(len(pieces)):
            yield "".join(pieces[:index] + pieces[index + 1 :])
            yield "".join(pieces[: index + 1] + pieces[index:])

    wrong = [(each, text, calls) for each in damaged(reasoning)]
    wrong += [(reasoning, each, calls) for each in damaged(text)]
    wrong += [(reasoning, text, [calls[0], (calls[1][0], each)]) for each in damaged(calls[1][1])]
    wrong += [(reasoning, text, each) for each in ([], calls[:1], calls[1:], calls + calls[1:])]
    assert is_valid(CHAT, body, reasoning, text, calls)
    assert not any(is_valid(CHAT, body, *reply) for reply in wrong)


def test_arguments_fit_their_schema_and_have_escapes_and_wide_characters():
    replies = [reply_to(agent_request(CHAT, f"Task {number}", choice="named") | SAMPLED) for number in range(40)]
    texts = [arguments for reply in replies for _, arguments in parts_of(reply)[2]]

    assert all(isinstance(each["city"], str) and 1 <= each["days"] <= 14 for each in map(json.loads, texts))
    assert all(piece in "".join(texts) for piece in ("🦩", '\\"', "\\n", "\\u001b"))


def test_a_length_that_is_asked_for_is_reached():
    body = agent_request(CHAT, "Hello")

    assert len(reply_to(body | {"ignore_eos": True, "max_tokens": 500}).tokens) == 500
    assert len(reply_to(body | {"min_tokens": 500}).tokens) > 500


def test_each_parser_works_alone():
    body = agent_request(CHAT, "Hello")
    for parsers, kinds in [
        (Parsers(tool_call="hermes"), {"text", "call"}),
        (Parsers(reasoning="qwen3"), {"reasoning", "text"}),
    ]:
        reply = expected_reply(CHAT, body, parsers=parsers)
        assert {part.kind for part in reply.parts} == kinds
        assert is_valid(CHAT, body, *parts_of(reply), parsers=parsers)


def test_a_tool_loop_has_one_prompt_on_every_api_and_is_answered_in_text():
    question = {"role": "user", "content": "Rain?"}
    call = {"name": "weather", "arguments": '{"city":"Köln"}'}
    chat = [
        {"role": "system", "content": "Be brief."},
        question,
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "No."},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Köln"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "No."}]}
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be ", "brief.")]
    items = [
        question,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "No."},
    ]
    messages = [question, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    fields = {
        CHAT: {"messages": chat},
        MESSAGES: {"system": system, "messages": messages},
        RESPONSES: {"instructions": "Be brief.", "input": items},
    }
    replies = [reply_to(agent_request(path, "") | fields[path], path) for path in PATHS]

    assert replies[0].prompt == replies[1].prompt == replies[2].prompt
    assert [part.kind for part in replies[0].parts] == ["reasoning", "text"]
