"""Llumnix's routes, on real vLLM."""

import json
import time

import httpx
import pytest

COUNTING = {"prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 6, "temperature": 0, "best_of": 1}


def post(pool, path, body, **headers):
    response = httpx.post(f"{pool.url}{path}", json=body, headers=headers, timeout=300, trust_env=False)
    assert response.status_code == 200, response.text
    return response


def test_generate_goes_through_the_handoff_streamed_or_not(pool):
    whole = post(pool, "/generate", COUNTING)
    assert whole.json() == {"text": ["1, 2, 3, 4, 5, 6, 7, 8,"]}
    assert whole.headers["x-baton-prefill"] == "prefill-0"

    streamed = post(pool, "/generate", COUNTING | {"stream": True}, **{"x-llumnix-trace": "true"})
    *earlier, last = map(json.loads, streamed.text.splitlines())
    assert last["text"] == whole.json()["text"]
    assert earlier
    assert all(last["text"][0].startswith(line["text"][0]) for line in earlier)
    assert last["llumnix_trace_info"]["latencys"]["prefill_latency"] > 0


def test_generate_has_an_entry_for_each_sample(pool):
    body = {"prompt": "Once upon a time", "n": 2, "seed": 1, "temperature": 1.5, "max_tokens": 3}
    first, second = post(pool, "/generate", body).json()["text"]
    assert first != second
    assert first.startswith(body["prompt"])
    assert second.startswith(body["prompt"])


def test_generate_benchmark_times_each_token(pool):
    as_llumnix_sends = {"n": 1, "use_beam_search": False, "top_k": 1, "ignore_eos": True, "stream": False}
    began = time.time()
    reply = post(pool, "/generate_benchmark", COUNTING | as_llumnix_sends).json()
    assert (reply["generated_text"], reply["num_output_tokens_cf"]) == (" 7, 8,", 6)
    times, gaps_ms = zip(*reply["per_token_latency"], strict=True)
    assert len(times) == 6
    assert began < times[0] - gaps_ms[0] / 1000 < times[0] < times[-1] < time.time()
    assert sum(gaps_ms[1:]) / 1000 == pytest.approx(times[-1] - times[0], abs=1e-3)
