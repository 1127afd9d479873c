import json
import time

import pytest

from baton_core.vllm.request import COMPLETIONS
from baton_lab.engine.language import expected_reply
from tests.router.harness import paced, pool_of

PROMPT = 'Say "é"\n\0\u2028'
BODY = {"prompt": PROMPT, "max_tokens": 30, "best_of": 1}
REPLY = expected_reply(COMPLETIONS, BODY)
SAMPLED = {"prompt": PROMPT, "max_tokens": 40, "n": 2, "temperature": 1}
TRACE = {"x-llumnix-trace": "True"}


async def post_and_cut(pool, path, body):
    """The decode engine's connection breaks in the middle of its reply."""
    pool["decode-0"].faults.cut_after_bytes = 300 if path == "/generate" and not body["stream"] else 3000
    reply = await pool.http.post(path, json=body)
    assert pool.metric("failovers_total") == 1
    return reply


async def test_generate_answers_the_prompt_and_its_completion_through_the_handoff():
    async with pool_of() as pool:
        reply = await pool.http.post("/generate", json=BODY | {"echo": True})
        assert reply.json() == {"text": [PROMPT + REPLY.text]}
        assert (reply.headers["content-type"], reply.headers["x-baton-prefill"]) == ("application/json", "prefill-0")
        assert pool.metric("handoffs_total") == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_there_is_an_entry_for_each_sample(stream):
    body = SAMPLED | {"seed": 3, "best_of": 2}
    async with pool_of() as pool:
        reply = await pool.http.post("/generate", json=body | {"stream": stream})
    objects = [json.loads(line) for line in reply.text.splitlines()]
    assert {len(item["text"]) for item in objects} == {2}
    assert objects[-1]["text"] == [PROMPT + expected_reply(COMPLETIONS, body, choice=n).text for n in range(2)]


@pytest.mark.parametrize(("setting", "delimiter"), [("newline", "\n"), ("nul", "\0")])
async def test_a_stream_is_cumulative_and_each_object_ends_in_the_delimiter(setting, delimiter):
    async with pool_of(generate_delimiter=setting) as pool:
        reply = await pool.http.post("/generate", json=BODY | {"stream": True})
    *objects, rest = reply.text.split(delimiter)
    assert (rest, reply.text.isascii()) == ("", True)
    assert "event-stream" not in reply.headers["content-type"]
    texts = [json.loads(item)["text"][0] for item in objects]
    assert set(texts) | {PROMPT} == {PROMPT + "".join(REPLY.texts[:count]) for count in range(31)}
    assert texts == sorted(texts, key=len)


async def test_a_stream_on_a_long_prompt_still_ends_with_the_whole_text():
    body = {"prompt": "word " * 20_000, "max_tokens": 30, "stream": True}
    async with pool_of() as pool:
        reply = await pool.http.post("/generate", json=body)
    assert json.loads(reply.text.splitlines()[-1]) == {
        "text": [body["prompt"] + expected_reply(COMPLETIONS, body).text]
    }


@pytest.mark.parametrize("disaggregate", ["always", "never"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_trace_header_adds_the_routers_times(stream, disaggregate):
    async with pool_of(disaggregate=disaggregate, engine=paced(0.01)) as pool:
        reply = await pool.http.post("/generate", json=BODY | {"stream": stream, "max_tokens": 3}, headers=TRACE)
    traces = [json.loads(line)["llumnix_trace_info"] for line in reply.text.splitlines()]
    last = traces[-1] if stream else traces[0][-1]
    arrival, dispatch, prefill, token = last["token_timestamps"].values()
    assert arrival <= dispatch < prefill <= token <= time.time()
    assert last["latencys"]["queue_latency"] == pytest.approx((dispatch - arrival) * 1000, abs=0.01)
    assert last["latencys"]["prefill_latency"] >= 9
    assert stream or len(traces[0]) == 3


@pytest.mark.parametrize("tokens_per_event", [1, 4])
async def test_generate_benchmark_has_a_pair_for_each_token_and_the_first_is_the_ttft(tokens_per_event):
    async with pool_of() as pool:
        pool["decode-0"].faults.tokens_per_event = tokens_per_event
        began, started = time.time(), time.monotonic()
        reply = (await pool.http.post("/generate_benchmark", json=BODY | {"stream": True})).json()
        elapsed_seconds = time.monotonic() - started
        await pool.settle()
        ttft_seconds = pool.metric("ttft_seconds_sum")
    times, gaps_ms = zip(*reply.pop("per_token_latency"), strict=True)
    assert reply.pop("request_id")
    assert reply == {"generated_text": REPLY.text, "num_output_tokens_cf": 30}
    assert len(times) == 30
    assert times[0] == pytest.approx(began, abs=60)
    assert 0 < ttft_seconds <= gaps_ms[0] / 1000 <= elapsed_seconds
    assert sum(gaps_ms[1:]) / 1000 == pytest.approx(times[-1] - times[0], abs=1e-5)


async def test_a_traced_benchmark_has_a_breakdown_for_each_token():
    async with pool_of() as pool:
        reply = (await pool.http.post("/generate_benchmark", json=BODY, headers=TRACE)).json()
    gaps_ms = [breakdown["token_latency"] for breakdown in reply["per_token_latency_breakdown_list"]]
    assert gaps_ms == [gap_ms for _, gap_ms in reply["per_token_latency"]]


@pytest.mark.parametrize(
    ("path", "stream"), [("/generate", False), ("/generate", True), ("/generate_benchmark", False)]
)
async def test_a_reply_survives_a_broken_engine(path, stream):
    body = BODY | {"stream": stream, "max_tokens": 80}
    async with pool_of() as pool:
        last = json.loads((await post_and_cut(pool, path, body)).text.splitlines()[-1])
    text = expected_reply(COMPLETIONS, body).text
    if path == "/generate":
        assert last == {"text": [PROMPT + text]}
    else:
        assert (last["generated_text"], last["num_output_tokens_cf"]) == (text, 80)


@pytest.mark.parametrize(
    ("path", "stream", "status", "key"),
    [
        ("/generate", False, 200, "text"),
        ("/generate", True, 200, "error"),
        ("/generate_benchmark", False, 502, "error"),
    ],
)
async def test_samples_that_cannot_be_repeated_start_again_or_end_in_an_error(path, stream, status, key):
    async with pool_of() as pool:
        reply = await post_and_cut(pool, path, SAMPLED | {"stream": stream, "max_tokens": 80})
    assert (reply.status_code, *json.loads(reply.text.splitlines()[-1])) == (status, key)


async def test_bad_requests_get_a_400_that_names_the_cause():
    causes = {
        b"{": "truncated",
        b"{}": "prompt",
        b'{"prompt": ["a", "b"]}': "prompt",
        b'{"prompt": "\xff"}': "UTF-8",
        b'{"prompt": "a", "n": 0}': ".n",
        b'{"prompt": "a", "best_of": 3}': "best_of",
        b'{"prompt": "a", "temperature": -1, "stream": true}': "temperature",
        b'{"prompt": "a", "x": ' + b"[" * 100_000: "",
    }
    async with pool_of() as pool:
        for path in ("/generate", "/generate_benchmark"):
            for body, cause in causes.items():
                reply = await pool.http.post(path, content=body)
                assert reply.status_code == 400
                assert cause in reply.json()["error"]["message"]
