import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_lab.load.reply import Reply, ReplyError
from baton_lab.results import Gaps, Record


def event(finish_reason=None, **delta):
    return (
        f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish_reason}]}, ensure_ascii=False)}\n\n"
    )


USAGE = (
    'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": null}}\n\n'
)
DONE = "data: [DONE]\n\n"
CHAT = [event(role="assistant", content=""), event(reasoning="é"), event(content=""), event(content="b"), event("stop")]


def read(pieces):
    """Piece n arrives at time n."""
    record, gaps = Record(0, 5), Gaps()
    reply = Reply(record, gaps)
    for now, piece in enumerate(pieces, 1):
        reply.feed(piece.encode() if isinstance(piece, str) else piece, now)
    reply.end_stream(99)
    return record, gaps


def test_the_clock_runs_from_the_first_token_to_the_finish_and_usage_gives_the_counts():
    record, gaps = read([*CHAT, USAGE, DONE])
    assert record == Record(0, 9, 4, first_token_at=2, finished_at=5)
    assert gaps.counts == {1_000_000: 2}


def test_the_last_event_counts_without_its_blank_line():
    assert read([*CHAT, USAGE.strip()])[0].output_tokens == 4


def test_without_usage_the_chunks_are_counted():
    assert read([*CHAT, DONE])[0].output_tokens == 3


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 500), max_size=12), st.sampled_from(["\n", "\r\n"]))
def test_any_split_of_the_bytes_gives_the_same_count(cuts, newline):
    data = "".join([": keep-alive\n\n", *CHAT, DONE]).replace("\n", newline).encode()
    edges = [0, *sorted(cuts), len(data)]
    assert read([data[edges[n] : edges[n + 1]] for n in range(len(edges) - 1)])[0].output_tokens == 3


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (CHAT[:3], "ended before the answer"),
        ([DONE], "no tokens"),
        ([*CHAT[:2], 'data: {"error": {"message": "transfer failed"}}\n\n', DONE], "^transfer failed$"),
        ([*CHAT[:2], event("error"), DONE], "finish_reason error"),
        (["data: <html>\n"], "not in OpenAI's format"),
    ],
)
def test_a_stream_with_status_200_can_still_fail(pieces, message):
    with pytest.raises(ReplyError, match=message):
        read(pieces)
