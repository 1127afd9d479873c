import pytest

from baton_core.errors import InputError
from baton_lab.workloads import messages

QUESTION = {"role": "user", "content": "Rain?"}
ANSWER = {"role": "assistant", "content": "Soon"}
LONG = "word" * 100


@pytest.mark.parametrize(
    "fields",
    [
        {"system": LONG},
        {"system": [{"type": "text", "text": LONG}]},
        {"tools": LONG},
        {"tools": [{"description": LONG[:380]}]},
        {"system": LONG[:200], "functions": LONG[:199]},
    ],
)
def test_a_system_field_and_tools_open_the_prompt(load, fields):
    [request] = load([{"messages": [QUESTION, ANSWER]} | fields])
    assert request.input_tokens == 100 + 2
    assert [message.role for message in messages(request)] == ["system", "user"]


@pytest.mark.parametrize(
    "answer",
    [
        [ANSWER | {"reasoning_content": LONG}],
        [ANSWER | {"reasoning_content": LONG, "reasoning": LONG}],
        [ANSWER | {"content": [{"type": "thinking", "thinking": LONG[1:]}, {"type": "text", "text": "Soon"}]}],
        [{"from": "reasoning", "value": LONG[1:]}, ANSWER],
    ],
)
def test_reasoning_is_part_of_the_answer(load, answer):
    first, second = load([{"messages": [QUESTION, *answer, QUESTION, ANSWER]}])
    assert (first.output_tokens, second.input_tokens) == (101, 2 + 101 + 2)


def test_anthropics_tool_calls_and_results_count(load):
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": {"text": LONG}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": LONG}]}]}
    first, second = load([{"messages": [QUESTION, call, result, ANSWER]}])
    assert first.output_tokens > 100
    assert second.input_tokens == 2 + first.output_tokens + 100


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": [QUESTION, ANSWER], "images": ["sky.png"]}, "images"),
        ({"messages": [QUESTION, ANSWER], "timestamp": 5}, "timestamp"),
        ({"messages": [QUESTION, ANSWER], "prompt": "Be brief"}, "prompt"),
        ({"messages": [QUESTION, ANSWER], "max_tokens": 5}, "max_tokens"),
        ({"messages": [QUESTION | {"delay": 5}, ANSWER]}, "delay"),
    ],
)
def test_a_field_that_is_not_read_is_named(load, row, field):
    with pytest.raises(InputError, match=f"line 1: .*the field '{field}'"):
        load([row])


def test_ids_and_a_repeated_question_change_nothing(load):
    labelled = {"prompt": "Rain?", "prompt_id": "a1", "messages": [QUESTION | {"messageId": 7}, ANSWER]}
    assert load([labelled]) == load([{"messages": [QUESTION, ANSWER]}])
