import json

import pytest

from baton_core.vllm.markup import Parsers, Part, read_string

HERMES = Parsers("hermes", "qwen3")
THOUGHT = Part("reasoning", "Hm")


@pytest.mark.parametrize(
    ("prompt_end", "parts", "settled"),
    [
        ("assistant\n", [THOUGHT], "<think>Hm"),
        ("assistant\n<think>\n", [THOUGHT], "Hm"),
        ("assistant\n", [THOUGHT._replace(is_closed=True)], "<think>Hm</think>"),
        ("assistant\n", [THOUGHT, Part("text", "Yes")], "<think>Hm</think>Yes"),
        ("assistant\n", [Part("text", "Yes")], "Yes"),
        ("assistant\n<think>\n", [Part("text", "Yes")], "</think>Yes"),
        ("<think>\n\n</think>\n\n", [Part("text", "Yes")], "Yes"),
    ],
)
def test_reasoning_gets_the_markers_that_the_prompt_lacks(prompt_end, parts, settled):
    assert HERMES.write(parts, prompt_end) == (settled, "")


def test_deepseek_r1_needs_the_end_of_reasoning_even_if_there_was_none():
    parsers = Parsers(reasoning="deepseek_r1")
    assert parsers.write([Part("text", "Yes")], "assistant\n").settled == "<think></think>Yes"
    assert parsers.write([Part("text", "Yes")], "</think>\n").settled == "Yes"


def test_only_the_last_call_is_written_again():
    parts = [Part("call", "{}", "a"), Part("call", '{"x": "b', "b")]
    assert Parsers("hermes").write(parts, "") == (
        '<tool_call>\n{"name": "a", "arguments": {}}\n</tool_call>\n',
        '<tool_call>\n{"name": "b", "arguments": {"x": "b',
    )


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("", ""),
        ('{"a": "x \\"y', '<parameter=a>\nx "y'),
        ('{"a": "x\\n', "<parameter=a>\nx\n\n"),
        ('{"a": [1, "é"], "b": ', '<parameter=a>\n[1, "é"]\n</parameter>\n<parameter=b>\n'),
        ('{"a": true}', "<parameter=a>\ntrue\n</parameter>\n</function>\n"),
        ("{}", "</function>\n"),
    ],
)
def test_arguments_become_qwen3_coders_parameters(arguments, text):
    markup = Parsers("qwen3_coder").write([Part("call", arguments, "f")], "")
    assert markup.last_call == f"<tool_call>\n<function=f>\n{text}"


@pytest.mark.parametrize(
    ("parsers", "parts"),
    [
        (HERMES, [Part("reasoning", "about </think> tags")]),
        (HERMES, [Part("text", "a"), THOUGHT]),
        (HERMES, [Part("call", '{"x', "a"), Part("text", "b")]),
        (Parsers("hermes"), [THOUGHT]),
        (Parsers(), [Part("call", "", "a")]),
    ],
)
def test_what_a_parser_would_not_read_back_is_refused(parsers, parts):
    with pytest.raises(ValueError):
        parsers.write(parts, "")


def test_an_untested_tool_parser_matters_only_where_it_runs():
    assert Parsers("llama3_json").are_known(has_tools=False)
    assert not Parsers("llama3_json").are_known(has_tools=True)
    assert not Parsers("openai").are_known(has_tools=False)
    assert not Parsers("hermes", "mistral").are_known(has_tools=False)


def test_a_string_that_is_cut_anywhere_gives_whole_characters():
    text = 'a"\\\n🦜é'
    quoted = json.dumps(text)[1:]
    for end in range(len(quoted)):
        begun, unread = read_string(quoted[:end])
        assert text.startswith(begun)
        assert read_string(unread + quoted[end:]) == (text.removeprefix(begun), '"')
