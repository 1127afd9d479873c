import asyncio
import json

import httpx
import pytest

import baton
from tests.cli.api.canned import completion, echo, pool_of, prompt_of, refusal

USAGE = {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 3}}


def piece(text, index=0, finish_reason=None):
    return {"choices": [{"index": index, "text": text, "token_ids": [1], "finish_reason": finish_reason}]}


def streamed(*events, done=True, **options):
    """What the queue makes of these events, when they arrive a byte at a time."""
    lines = [f"data: {json.dumps(event, ensure_ascii=False)}" for event in events] + ["data: [DONE]"] * done

    async def body():
        for byte in "".join(f"{line}\r\n\r\n" for line in [": ping", *lines]).encode():
            yield bytes([byte])

    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=body())
    queue = pool_of(lambda _: response).queue(stream=True)
    queue.submit("a", "prompt", **options)
    return list(queue)


async def endless_or_echo(request):
    if request.method == "GET":
        return httpx.Response(200)
    if prompt_of(request) == "endless":
        await asyncio.Event().wait()
    return echo(request)


def test_outputs_come_as_they_finish_and_more_can_be_submitted_meanwhile():
    with pool_of(endless_or_echo).queue() as queue:
        queue.submit("slow", "endless")
        queue.submit("first", "a")
        seen = []
        for output in queue:
            seen.append((output.id, output.finished, output.text, output.finish_reason))
            if output.id == "first":
                queue.submit("second", "b")
            elif output.id == "second":
                assert queue.cancel("slow")
    assert seen == [("first", True, "a", "stop"), ("second", True, "b", "stop"), ("slow", True, "", "abort")]


def test_collect_waits_only_while_something_is_due():
    with pool_of(endless_or_echo).queue() as queue:
        assert queue.collect() == []
        queue.submit("slow", "endless")
        assert (queue.collect(timeout=0), queue.collect(timeout=0.01), queue.pending) == ([], [], 1)
        queue.submit("quick", "a")
        assert [output.id for output in queue.collect()] == ["quick"]


async def test_a_request_that_is_cancelled_before_it_starts_still_ends_once():
    queue = pool_of(lambda _: pytest.fail("sent"), baton.AsyncPool).queue()
    await queue.submit("a", "a")
    assert [await queue.cancel(id) for id in ("a", "a", "unknown")] == [True, False, False]
    assert [(output.id, output.finish_reason) async for output in queue] == [("a", "abort")]


def test_an_id_is_free_again_once_its_last_output_is_collected():
    queue = pool_of(echo).queue()
    queue.submit("a", "first")
    with pytest.raises(baton.InputError, match="already in the queue"):
        queue.submit("a", "clash")
    assert [output.text for output in queue] == ["first"]
    queue.submit("a", "second")
    assert [output.text for output in queue] == ["second"]


def test_a_conversation_goes_to_the_chat_route():
    queue = pool_of(lambda request: completion(request.url.path)).queue()
    queue.submit("a", [{"role": "user", "content": "hi"}])
    assert [output.text for output in queue] == ["/v1/chat/completions"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_the_last_output_of_its_id(stream):
    queue = pool_of(lambda _: refusal(400)).queue(stream=stream)
    queue.submit("a", "a")
    assert [(output.id, output.finished, output.error.status) for output in queue] == [("a", True, 400)]


def test_stopping_the_pool_aborts_its_queues():
    with pool_of(endless_or_echo) as pool:
        queue = pool.queue()
        queue.submit("slow", "endless")
    assert [output.finish_reason for output in queue] == ["abort"]


def test_only_the_last_piece_is_finished_and_it_has_the_usage():
    outputs = streamed(piece("é\u2028"), piece("b", 1, "stop"), piece("c", 0, "length"), USAGE, n=2)
    assert [(output.completions[0].index, output.text, output.finished) for output in outputs] == [
        (0, "é\u2028", False),
        (1, "b", False),
        (0, "c", True),
    ]
    assert outputs[-1].usage == baton.Usage(prompt_tokens=2, completion_tokens=3)


@pytest.mark.parametrize(
    ("ending", "done", "message"),
    [([{"error": {"message": "engine died"}}], True, "engine died"), ([], False, "ended"), ([], True, "no finish")],
)
def test_a_stream_that_breaks_ends_in_an_error(ending, done, message):
    first, last = streamed(piece("a"), *ending, done=done)
    assert (first.text, last.finished) == ("a", True)
    assert message in str(last.error)


@pytest.mark.parametrize("reset", [False, True])
def test_a_stream_that_is_cut_inside_an_event_ends_in_an_error(reset):
    async def body():
        yield f'data: {json.dumps(piece("a"))}\n\ndata: {{"choices": [{{"ind'.encode()
        if reset:
            raise httpx.ReadError("reset")

    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=body())
    queue = pool_of(lambda _: response).queue(stream=True)
    queue.submit("a", "prompt")
    first, last = queue
    assert first.text == "a"
    assert ("broke: reset" if reset else "ended before the reply did") in str(last.error)
