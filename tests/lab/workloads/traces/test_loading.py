import gzip
import json

import pytest

from baton_core.errors import InputError
from baton_lab.workloads import Workload, messages
from tests.lab.workloads.playing import shapes

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.5000000,374,44
2023-11-17 00:00:01.7500000,1396,109
"""
MOONCAKE = """{"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
{"timestamp": 3500, "input_length": 1024, "output_length": 7, "hash_ids": [0, 3]}
"""
CHATS = [
    {
        "conversations": [
            {"from": "gpt", "value": "An answer to nothing"},
            {"from": "system", "value": "Be brief"},
            {"from": "human", "value": "Where is it?"},
            {"from": "gpt", "value": "On the left."},
            {"from": "human", "value": "ありがとう"},
            {"from": "gpt", "value": "Sure"},
            {"from": "human", "value": "Unanswered"},
        ]
    },
    {"conversations": []},
    {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]},
]


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        gzip.compress(AZURE.encode(), mtime=0),
        AZURE.encode("utf-8-sig"),
        AZURE.encode("utf-16"),
        AZURE.encode("utf-16-le"),
        "Timestamp,2023-11-20\nA report\n\n" + AZURE,
        AZURE.replace("44\n", "44\n\ufeffTIMESTAMP,ContextTokens,GeneratedTokens\n"),
        AZURE.replace("-", "/").replace("0000,", " UTC,"),
        'TIMESTAMP;ContextTokens;GeneratedTokens;Note\n10;374;44;"two\nlines"\n12,250;1396;109;',
        AZURE.replace("\n", "\r\n"),
        AZURE.replace("\n", "\r"),
        AZURE.replace("\n", "\n\n,,\n"),
        AZURE.replace(",", "\t").lower(),
        AZURE.replace(",", ", "),
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ","),
        "\n".join(AZURE.splitlines()[i] for i in (0, 2, 1)),
        AZURE.replace("2023-11-17 00:00:01.7500000", "2023-11-17T02:00:01.75+02:00"),
        'generated_tokens,note,timestamp,context tokens\n44,"a, b",10,374.0\n109,,12.25,"1396"',
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(load, content):
    assert shapes(load(content)) == [(0, 374, 44, None), (2.25, 1396, 109, None)]


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        gzip.compress(MOONCAKE.encode("utf-8-sig"), mtime=0),
        "\n" + MOONCAKE.replace("\n", "\r\n\r\n"),
        MOONCAKE.replace("\n", "\n\ufeff"),
        MOONCAKE.replace("[0, 3]", '[0.0, "3"]'),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=2),
    ],
)
def test_mooncake_requests_share_the_blocks_that_their_hashes_name(load, content):
    first, second = requests = load(content)
    assert shapes(requests) == [(0, 1100, 5, None), (2.5, 1024, 7, None)]
    assert [a == b for a, b in zip(first.blocks(), second.blocks(), strict=True)] == [True, True, False, False]


def test_requests_without_hashes_share_nothing(load):
    blocks = [block for request in load(AZURE + AZURE.partition("\n")[2]) for block in request.blocks(16)]
    assert len(set(blocks)) == len(blocks) == 2 * (374 // 16 + 1396 // 16)


@pytest.mark.parametrize("content", [json.dumps(CHATS, indent=1), "\n".join(map(json.dumps, CHATS))])
def test_each_sharegpt_answer_is_a_turn_that_carries_what_was_said_before(load, content):
    requests = load(content)
    assert shapes(requests) == [(0, 5, 3, None), (0, 12, 1, 0), (0, 2, 1, None)]
    assert messages(requests[1]) == [
        ("system", "Be brief"),
        ("user", "Where is it?"),
        ("assistant", "On the left."),
        ("user", "ありがとう"),
    ]


def test_a_log_of_openai_chats_counts_text_parts_and_tool_calls(load):
    turns = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Rain"}, {"type": "text", "text": "now"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "sky"}]},
        {"role": "tool", "content": "Grey"},
        {"role": "AI", "content": "Soon"},
    ]
    requests = load(json.dumps({"messages": turns}))
    assert shapes(requests) == [(0, 4, 4, None), (0, 9, 1, 0)]
    assert [message.role for message in messages(requests[1])] == ["system", "user", "assistant", "user"]


def test_sharegpt_conversations_are_given_times(tmp_path):
    path = tmp_path / "chats.json"
    path.write_text(json.dumps(CHATS))
    assert [request.at for request in Workload(trace=path, rate=3, cv=0).build()] == [0, 0, 0.5]


def test_a_trace_is_compressed_to_a_rate_and_then_cut_to_a_duration(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,1,1\n1,2,1\n7,3,1\n12,4,1\n")
    assert [request.at for request in Workload(trace=path, rate=1, duration="2s").build()] == [0, 0.25, 1.75]


def test_a_limit_leaves_the_rest_of_the_file_unread(load):
    assert len(load(MOONCAKE + "damaged", limit=2)) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        (AZURE.splitlines()[0], "holds no requests"),
        ("Some notes\n1,2,3", "starts with 'Some notes'.*A trace is Azure CSV"),
        ("\nA title\n" + AZURE.replace("Generated", ""), "line 3: the header needs one column named GeneratedTokens"),
        (AZURE.replace("44", '"44'), "line 2: not valid CSV"),
        (AZURE.replace("2023-11-16 23:59:59.5000000", "1700179199500"), "line 2: .* looks like milliseconds"),
        (AZURE.replace("374", "n/a"), "line 2: ContextTokens must be a plain number.*'n/a'"),
        (AZURE.replace("374", "-3"), "line 2: ContextTokens must be"),
        (AZURE.replace("374", "1e12"), "line 2: ContextTokens must be a whole number from 0 to"),
        (AZURE.replace("1396", "1.396"), "line 3: ContextTokens .* no separators"),
        (AZURE.replace("1396", "2.000"), "line 3: ContextTokens .* no separators"),
        (AZURE.replace("1396", "1,396"), "line 3: has 4 cells"),
        (AZURE.replace(",109", ""), "line 3: GeneratedTokens is missing"),
        (AZURE.replace("2023-11-16", "01/02/2023"), "line 2: TIMESTAMP must be"),
        (MOONCAKE.replace('"output_length": 7, ', ""), "line 2: output_length is missing"),
        (MOONCAKE.replace("[0, 3]", "[0, 1, 2, 3]"), "line 2: 4 hash_ids are too many"),
        (MOONCAKE[:-9], "line 2: .*truncated"),
        ("[1]", "item 1: expected an object"),
        pytest.param("[" * 100_000, "the JSON list", id="deep"),
        ('{"conversations": [{"from": "human"}]}', "line 1: turn 1: needs"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "line 1: turn 1: .* not text"),
        ('{"conversations": [{"from": "Ann", "value": "Hi"}, {"from": "Max", "value": "Hi"}]}', "holds no answer"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-12], "cannot be read"),
        (b"\x89PNG\r\n", "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_the_place_and_the_cause(load, content, message):
    with pytest.raises(InputError, match=f"trace: {message}"):
        load(content)
