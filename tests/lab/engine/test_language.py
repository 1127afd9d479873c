import json

from hypothesis import given, settings
from hypothesis import strategies as st

from baton_lab.engine.language import expected_reply
from baton_lab.engine.tokens import EOS, decode, encode
from tests.lab.engine.contract import CHAT, COMPLETIONS, asking

HELLO = asking(CHAT, "Hello")


@given(st.text())
@settings(derandomize=True, max_examples=50, database=None)
def test_any_text_survives_the_tokenizer_at_four_bytes_a_token(text):
    assert decode(encode(text)) == text
    assert len(encode(text)) == -(-len(text.encode()) // 4)


def test_a_reply_resumed_at_any_token_continues_to_the_same_natural_end():
    whole = expected_reply(CHAT, HELLO)
    assert (whole.finish_reason, whole.tokens[-1]) == ("stop", EOS)

    for cut in range(len(whole.tokens)):
        resumed = HELLO | {"kv_transfer_params": {"prompt_token_ids": whole.prompt + whole.tokens[:cut]}}
        assert expected_reply(CHAT, resumed).tokens == whole.tokens[cut:]


def test_a_lost_or_repeated_token_changes_what_follows():
    whole = expected_reply(COMPLETIONS, {"prompt": "Once", "max_tokens": 20})

    for damaged in (whole.tokens[1:10], whole.tokens[:1] + whole.tokens[:10]):
        rest = expected_reply(COMPLETIONS, {"prompt": whole.prompt + damaged, "max_tokens": 10})
        assert rest.tokens != whole.tokens[10:]


def test_characters_are_split_over_tokens_and_sent_whole():
    reply = expected_reply(CHAT, HELLO | {"max_tokens": 400})

    assert "" in reply.texts
    assert "🦩" in reply.text
    assert "\ufffd" not in reply.text


def test_min_tokens_and_ignore_eos_put_off_the_end():
    natural = len(expected_reply(CHAT, HELLO).tokens)

    assert len(expected_reply(CHAT, HELLO | {"min_tokens": natural}).tokens) > natural
    endless = expected_reply(CHAT, HELLO | {"ignore_eos": True}, max_length=1000)
    assert len(endless.prompt + endless.tokens) == 1000


def test_only_a_temperature_with_no_seed_is_random():
    def repeats(**sampling):
        return expected_reply(CHAT, HELLO | sampling).text == expected_reply(CHAT, HELLO | sampling).text

    assert repeats() and repeats(temperature=0) and repeats(temperature=1, seed=7)
    assert not repeats(temperature=1)


def test_an_adapter_changes_the_reply():
    assert expected_reply(CHAT, HELLO, adapter="sql").text != expected_reply(CHAT, HELLO).text


def test_guided_output_follows_its_schema():
    schema = {"type": "object", "properties": {"age": {"type": "integer"}, "side": {"enum": ["left"]}}}
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    answer = json.loads(expected_reply(CHAT, HELLO | {"response_format": form}).text)

    assert (type(answer["age"]), answer["side"]) == (int, "left")
