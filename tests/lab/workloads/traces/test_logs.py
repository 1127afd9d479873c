import pytest

from baton_core.errors import InputError
from baton_lab.workloads import Workload, at_rate, between, messages, prompt
from tests.lab.workloads.playing import shapes, shared_tokens, starts


def bailian(chat_id, parent, seconds, hash_ids):
    lengths = {"input_length": 16 * len(hash_ids), "output_length": 9, "hash_ids": hash_ids}
    return {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": seconds, "type": "text", "turn": 1} | lengths


BAILIAN = [
    bailian(0, -1, 0.5, [0, 1, 2]),
    bailian(1, -1, 2.5, [0, 1, 3, 4]),
    bailian(2, 0, 10.5, [0, 1, 2, 5, 6]),
    bailian(3, 2, 20.5, [0, 1, 2, 5, 6, 7]),
]
AIPERF = [
    {"session_id": "a", "timestamp": 1000, "input_length": 512, "output_length": 32, "hash_ids": [1]},
    {"session_id": "b", "timestamp": 2000, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]},
    {"session_id": "a", "delay": 2500, "input_length": 96, "output_length": 7},
    {"session_id": "a", "timestamp": 31000, "input_length": 10, "output_length": 3},
]
MOONCAKE = {"timestamp": 0, "input_length": 100, "output_length": 5}


def test_bailian_has_its_recorded_times_turns_and_prefixes(load):
    first, other, second, third = requests = load(BAILIAN)
    assert [request.after for request in requests] == [None, None, 0, 2]
    assert starts(requests) == [0, 2, 10, 20]
    assert [shared_tokens(first, other), shared_tokens(first, second), shared_tokens(second, third)] == [32, 48, 80]
    assert load(BAILIAN[::-1]) == requests


def test_a_turn_with_a_recorded_time_still_waits_for_the_last_answer(load):
    assert starts(load(BAILIAN), seconds_each=12) == [0, 2, 12, 24]


def test_a_rate_and_a_duration_apply_to_the_recorded_times_of_later_turns(load):
    requests = load(BAILIAN)
    assert starts(at_rate(requests, 2)) == [0, 1, 5, 10]
    assert starts(between(requests, 0, 15)) == [0, 2, 10]


def test_a_branch_and_a_turn_whose_parent_was_not_recorded_are_played_too(load):
    assert starts(load([*BAILIAN, bailian(4, 0, 30.5, [0]), bailian(5, 99, 40.5, [0])])) == [0, 2, 10, 20, 30, 40]


def test_the_rows_of_an_aiperf_session_are_one_growing_conversation(load):
    first, other, second, third = requests = load(AIPERF)
    assert shapes(requests) == [(0, 512, 32, None), (1, 600, 5, None), (2.5, 640, 7, 0), (0, 657, 3, 2)]
    assert starts(requests) == [0, 1, 3.5, 30]
    assert prompt(third).startswith(prompt(second))
    assert shared_tokens(first, second) == shared_tokens(other, third) == 512


def test_aiperf_rows_may_say_that_each_is_a_whole_prompt(load):
    requests = load([row | {"context_mode": "message_array_with_responses"} for row in AIPERF])
    assert [request.input_tokens for request in requests] == [512, 600, 96, 10]


def test_an_aiperf_row_with_messages_is_one_request_of_its_output_length(load):
    turns = [{"role": role, "content": "Four"} for role in ("user", "assistant", "user")]
    [request] = load([{"messages": turns, "tools": [{"name": "sky"}], "output_length": 50}])
    assert shapes([request]) == [(0, 4 + 3, 50, None)]
    assert [message.role for message in messages(request)] == ["system", "user", "assistant", "user"]


def test_rows_with_no_timestamps_get_the_default_rate(load, tmp_path):
    load([{"text_input": "Eight by", "output_length": 5}] * 2)
    assert shapes(Workload(trace=tmp_path / "trace", cv=0).build()) == [(0, 2, 5, None), (1, 2, 5, None)]


def test_a_row_may_give_its_block_size(load):
    one, other = load([MOONCAKE | {"block_size": 32, "hash_ids": ids} for ids in ([1, 2, 3], [1, 2, 9])])
    assert shared_tokens(one, other) == 64


@pytest.mark.parametrize(
    "content",
    [
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,472,18,490,Conversation log\n7.5,GPT-4,1087,0,1087,API log",
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n5,0.0,472,18\n7.5,0.0,1087,1",
        "Timestamp,Session ID,Request tokens,Response tokens\n5,NA,472,18\n7.5,NA,1087,1",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n1e-05,472,18\n2.50001,1087,1",
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens,sentiment\n5,0,472,18,good\n7.5,,1087,1,bad",
    ],
)
def test_tables_of_times_and_lengths_play(load, content):
    assert shapes(load(content)) == [(0, 472, 18, None), (2.5, 1087, 1, None)]


def test_burstgpts_sessions_are_turns_at_their_recorded_times(load):
    requests = load("Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n1,a,2,8,8\n2,,2,8,8\n9,a,2,30,8")
    assert [(request.after, request.input_tokens) for request in requests] == [(None, 8), (None, 8), (0, 30)]
    assert starts(requests) == [0, 1, 8]


def test_a_user_of_a_closed_loop_does_not_sit_out_a_recorded_hour(load, tmp_path):
    load("Timestamp,Session ID,Request tokens,Response tokens\n0,a,8,8\n3600,a,8,8\n3610,a,8,8")
    assert starts(Workload(trace=tmp_path / "trace", concurrency=1, duration="2m").build()) == [0, 60, 70, 71]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([MOONCAKE, MOONCAKE | {"tool_wait_ms": 40}], "line 2: the field 'tool_wait_ms' may change .* Mooncake"),
        ([MOONCAKE | {"extra": {"n": 4}}], "line 1: the field 'extra'"),
        ([BAILIAN[0] | {"delay": 5}], "line 1: the field 'delay' .* Bailian"),
        ("TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n0,2,5,5", "line 2: the field 'NumImages'"),
        ("arrived_at,num_prefill_tokens,num_decode_tokens,session_id\n0,5,5,7", "line 2: the field 'session_id'"),
        ("num_prefill_tokens,num_decode_tokens\n5,5", "line 1: the header needs one column named arrived_at"),
        ([{"timestamp": 0, "prompt_len": 5}], "line 1: has the fields timestamp, prompt_len. A row"),
        ([MOONCAKE | {"delay": 5}], "line 1: delay is the time since the last turn"),
        ([MOONCAKE | {"text_input": "Hi"}], "line 1: has both input_length and text_input"),
        ([MOONCAKE | {"timestamp": None, "created_at": 5}], "line 1: the field 'created_at' may be its time"),
        ([MOONCAKE | {"tools": [{}]}], "line 1: tools go with messages"),
        ([MOONCAKE | {"context_mode": "deltas_with_responses"}], "line 1: context_mode must be"),
        ([MOONCAKE, MOONCAKE | {"timestamp": None}], "line 2: timestamp is missing"),
        ([MOONCAKE | {"timestamp": None}, MOONCAKE], "line 2: has a timestamp, but the first row has none"),
        ([AIPERF[0], AIPERF[1] | {"session_id": "a"}], "line 2: .* hash_ids repeat the session's start"),
        ([MOONCAKE | {"session_id": 1, "input_length": 6_000_000}] * 2, "line 2: the prompt, with its earlier turns"),
    ],
)
def test_a_field_that_changes_times_or_lengths_is_never_dropped(load, content, message):
    with pytest.raises(InputError, match=f"trace: {message}"):
        load(content)
