import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pydantic
import pytest

import baton
from tests.cli.api.canned import completion, echo, pool_of, prompt_of, refusal

HELLO = [{"role": "user", "content": "hi"}]


def sent_by(method, *args, **options):
    requests = []
    getattr(pool_of(lambda request: requests.append(request) or completion("")), method)(*args, **options)
    return requests[0], json.loads(requests[0].content)


def test_results_keep_the_order_of_the_inputs_when_the_first_ends_last():
    last_arrived = asyncio.Event()

    async def handler(request):
        if prompt_of(request) == "a":
            await last_arrived.wait()
        elif prompt_of(request) == "c":
            last_arrived.set()
        return echo(request)

    outputs = pool_of(handler, concurrency=2).generate(["a", "b", "c"])
    assert [(output.id, output.text) for output in outputs] == [("0", "a"), ("1", "b"), ("2", "c")]


@pytest.mark.parametrize(
    ("prompts", "texts"),
    [
        ("a", "a"),
        ([1, 2], "[1, 2]"),
        (np.array([1, 2]), "[1, 2]"),
        ([np.int64(1), np.int64(2)], "[1, 2]"),
        (["a"], ["a"]),
        ([], []),
        (("a", [1]), ["a", "[1]"]),
        (np.array([[1], [2]]), ["[1]", "[2]"]),
        ([np.array([1]), np.array([2, 3])], ["[1]", "[2, 3]"]),
        (np.array(["a", "b"]), ["a", "b"]),
    ],
)
def test_one_input_gives_one_output_and_many_give_a_list(prompts, texts):
    result = pool_of(echo).generate(prompts)
    assert ([output.text for output in result] if isinstance(result, list) else result.text) == texts


def test_a_generator_of_inputs_may_itself_call_the_pool():
    pool = pool_of(echo)
    assert [output.text for output in pool.generate(pool.generate(text).text for text in "ab")] == ["a", "b"]


def test_a_failed_item_keeps_the_rest_and_cannot_be_mistaken_for_empty_text():
    replies = {
        "long": refusal(400, "too long"),
        "odd": httpx.Response(200, json={}),
        "page": httpx.Response(200, text="<html>"),
    }
    pool = pool_of(lambda request: replies.get(prompt_of(request)) or echo(request))
    first, long, odd, page, none, last = pool.generate(["a", "long", "odd", "page", None, "b"])
    assert (first.text, last.text) == ("a", "b")
    assert (long.error.status, long.finish_reason) == (400, "error")
    for output, message in [(long, "too long"), (odd, "format"), (page, "JSON"), (none, "text or a list of token ids")]:
        with pytest.raises(baton.BatonError, match=message):
            _ = output.text


def test_a_single_input_raises_its_failure():
    with pytest.raises(baton.RequestError, match="HTTP 400: too long"):
        pool_of(lambda _: refusal(400, "too long")).generate("a")


def test_a_failed_embedding_has_no_vector():
    [failed] = pool_of(lambda _: refusal(400, "too long")).embed(["a"])
    with pytest.raises(baton.RequestError, match="too long"):
        _ = failed.vector


async def test_concurrency_is_bounded_across_calls():
    running = most = 0
    full = asyncio.Event()

    async def handler(request):
        nonlocal running, most
        running += 1
        most = max(most, running)
        if running == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running -= 1
        return echo(request)

    pool = pool_of(handler, baton.AsyncPool, concurrency=3)
    await asyncio.gather(pool.generate(["a"] * 10), pool.generate(["b"] * 10), pool.generate("c"))
    assert most == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"guided_json": {}}, "structured_outputs={'json'"),
        ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'"),
        ({"structured_outputs": "a+"}, "is a dict"),
        ({"chat_template": "x"}, "unknown option 'chat_template'"),
        ({"stop": object()}, "cannot be sent as JSON"),
        ({"priority": "high"}, "priority must be an integer"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_sent(options, message):
    with pytest.raises(baton.InputError, match=message):
        pool_of(lambda _: pytest.fail("sent")).generate(["a"], **options)


def test_options_become_the_fields_that_vllm_takes():
    class City(pydantic.BaseModel):
        name: str

    request, body = sent_by(
        "chat",
        HELLO,
        adapter="sql",
        logprobs=0,
        logit_bias={5: -1.0},
        structured_outputs={"json": City},
        continue_final_message=True,
        priority=-1,
        extra_body={"user": "me"},
    )
    assert request.headers["x-baton-priority"] == "-1"
    assert body == {
        "messages": HELLO,
        "model": "sql",
        "logprobs": True,
        "top_logprobs": 0,
        "logit_bias": {"5": -1.0},
        "structured_outputs": {"json": City.model_json_schema()},
        "continue_final_message": True,
        "add_generation_prompt": False,
        "return_token_ids": True,
        "user": "me",
    }


@pytest.mark.parametrize("messages", ["hi", HELLO[0]])
def test_chat_says_what_a_conversation_is(messages):
    with pytest.raises(baton.InputError, match="list"):
        pool_of(echo).chat(messages)


async def test_the_blocking_pool_works_inside_a_running_loop():
    assert pool_of(echo).generate("a").text == "a"


def test_threads_can_share_a_pool():
    pool, texts = pool_of(echo, concurrency=2), list(map(str, range(20)))
    with ThreadPoolExecutor(5) as threads:
        assert [output.text for output in threads.map(pool.generate, texts)] == texts


def test_an_async_pool_outlives_its_event_loop():
    async def handler(request):
        await asyncio.sleep(0)
        return echo(request)

    async def both():
        return [output.text for output in await asyncio.gather(pool.generate("a"), pool.generate("b"))]

    pool = pool_of(handler, baton.AsyncPool, concurrency=1)
    with ThreadPoolExecutor(1) as thread:
        assert [thread.submit(asyncio.run, both()).result() for _ in range(2)] == [["a", "b"]] * 2


def test_ctrl_c_aborts_the_requests_and_leaves_the_pool_usable():
    aborted = []

    async def handler(request):
        if prompt_of(request) == "endless":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            try:
                await asyncio.Event().wait()
            finally:
                aborted.append(True)
        return echo(request)

    pool = pool_of(handler, concurrency=1)
    with pytest.raises(KeyboardInterrupt):
        pool.generate(["endless", "never sent"])
    assert pool.generate("a").text == "a"
    assert aborted == [True]


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"), [("1", True, True), ("1", False, False), ("0", True, False)]
)
def test_progress_is_shown_on_a_terminal_only(monkeypatch, capsys, terminal, progress, shown):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    pool_of(echo, progress=progress).generate(["a", "b", None])
    out, err = capsys.readouterr()
    assert (out, "3/3" in err, "1 failed" in err) == ("", shown, shown)
