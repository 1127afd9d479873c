import asyncio
import contextlib
import errno
import json
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton_core.prometheus import total
from baton_lab.engine.language import expected_reply
from baton_lab.timing import steady_profile
from tests.lab.engine.contract import CHAT, COMPLETIONS, MESSAGES, RESPONSES, asking, choices, streamed_text, text_of
from tests.lab.engine.test_handoff import BODY, until

ENDLESS = BODY | {"max_tokens": 10_000}
SLOW = steady_profile(0.005)


@pytest.mark.parametrize(("tokens_per_event", "event_count"), [(1, 202), (3, 69)])
async def test_a_stream_carries_the_expected_reply(start, tokens_per_event, event_count):
    engine, body = await start(None), asking(CHAT, "Hello") | {"max_tokens": 200}
    engine.server.faults.tokens_per_event = tokens_per_event
    events = await engine.stream(CHAT, **body)

    assert streamed_text(events) == expected_reply(CHAT, body).text == text_of(await engine.ask(CHAT, **body))
    assert len(events) == event_count
    assert engine.server.received[-1].body == body | {"model": "sim"}


async def test_a_chat_with_tools_streams_a_call(start):
    tool = {"type": "function", "function": {"name": "find", "parameters": {"properties": {"q": {"type": "string"}}}}}
    _, *deltas = choices(await (await start(None)).stream(CHAT, **asking(CHAT, "Hello"), tools=[tool]))
    calls = [choice["delta"]["tool_calls"][0]["function"] for choice in deltas]

    assert (calls[0]["name"], deltas[-1]["finish_reason"]) == ("find", "tool_calls")
    assert list(json.loads("".join(call["arguments"] for call in calls))) == ["q"]


async def test_killing_resets_streams_and_a_restart_has_a_cold_cache(start):
    engine, body = await start("decode", profile=SLOW), {"prompt": "word" * 100, "max_tokens": 1}
    await engine.ask(COMPLETIONS, **body)
    with pytest.raises(httpx.TransportError):
        async with engine.open(COMPLETIONS, **ENDLESS) as response:
            await engine.server.kill()
            await response.aread()
    with pytest.raises(httpx.ConnectError):
        await engine.http.get("/health")

    await engine.server.start()
    assert (await engine.ask(COMPLETIONS, **body))["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("stop", [lambda server: server.kill(), lambda server: server.shut_down(0)])
async def test_a_dead_engine_keeps_its_ports_and_refuses_connections_until_it_restarts(start, stop):
    engine = await start("prefill")
    ports = engine.server.port, (await engine.prefill(COMPLETIONS, **BODY))["remote_port"]
    await stop(engine.server)

    for port in ports:
        with socket.socket() as other, pytest.raises(OSError, check=lambda error: error.errno == errno.EADDRINUSE):
            other.bind(("127.0.0.1", port))
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", port)
    await engine.server.start()
    assert (engine.server.port, (await engine.prefill(COMPLETIONS, **BODY))["remote_port"]) == ports


async def test_staged_faults_and_clients_that_leave_log_no_error(start, caplog):
    engine = await start(None, profile=SLOW)
    async with engine.open(COMPLETIONS, **ENDLESS):
        pass
    await until(lambda: not engine.server.in_flight)
    engine.server.faults.cut_after_bytes = 200
    with pytest.raises(httpx.TransportError):
        await engine.stream(COMPLETIONS, **ENDLESS)
    async with engine.open(COMPLETIONS, **ENDLESS):
        await engine.server.kill()

    assert (engine.server.in_flight, caplog.text) == (0, "")


async def test_a_stalled_engine_looks_healthy_and_goes_on_when_resumed(start):
    engine = await start(None)
    engine.server.stall()
    reply = asyncio.create_task(engine.ask(COMPLETIONS, **BODY))
    await until(lambda: engine.server.in_flight)

    assert (await engine.metric("num_requests_running"), reply.done()) == (1, False)
    engine.server.stall(everything=True)
    with pytest.raises(httpx.ReadTimeout):
        await engine.http.get("/health", timeout=httpx.Timeout(20, read=0.05))
    engine.server.resume()
    assert text_of(await reply) == expected_reply(COMPLETIONS, BODY).text


async def test_frozen_metrics_stay_as_they_were(start):
    engine = await start(None)
    page = await engine.page()
    engine.server.faults.frozen_metrics = True
    await engine.ask(COMPLETIONS, **BODY)

    assert await engine.page() == page


async def test_metrics_can_hang_or_be_nonsense_while_the_engine_serves(start):
    engine = await start(None)
    engine.server.faults.hanging_metrics = True
    with pytest.raises(httpx.ReadTimeout):
        await engine.http.get("/metrics", timeout=httpx.Timeout(20, read=0.05))
    await engine.ask(COMPLETIONS, **BODY)

    engine.server.faults.hanging_metrics = False
    engine.server.faults.metrics_page = b"\xff<html>"
    assert await engine.page() == b"\xff<html>"
    engine.server.faults.metrics_page = None
    assert await engine.metric("generation_tokens_total") == 4


@pytest.mark.parametrize(
    ("status", "kind"), [(400, "BadRequestError"), (429, "TooManyRequestsError"), (500, "InternalServerError")]
)
async def test_an_engine_can_refuse_every_generation_and_look_healthy(start, status, kind):
    engine = await start(None)
    engine.server.faults.error_status = status
    for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
        response = await engine.post(path, **asking(path, "a"), max_tokens=1, stream=True)
        assert (response.status_code, response.json()["error"]["type"]) == (status, kind)

    assert (await engine.http.get("/health")).status_code == 200
    assert await engine.metric("generation_tokens_total") == 0
    engine.server.faults.error_status = None
    await engine.ask(COMPLETIONS, **BODY)


async def test_a_slowed_engine_reports_longer_prefills_and_token_gaps(start):
    engine = await start(None, profile=steady_profile(0.001))

    async def totals_after_a_request(factor):
        engine.server.slow_down(factor)
        await engine.ask(COMPLETIONS, **BODY)
        return [await engine.metric(f"{name}_seconds_sum") for name in ("request_prefill_time", "inter_token_latency")]

    assert await totals_after_a_request(10) == pytest.approx([0.010, 0.030])
    assert await totals_after_a_request(1) == pytest.approx([0.011, 0.033])
    with pytest.raises(ValueError, match="above zero"):
        engine.server.slow_down(0)


async def test_slowing_down_reaches_a_request_that_is_running(start):
    engine = await start(None, profile=SLOW)
    async with engine.open(COMPLETIONS, **ENDLESS):
        await until(lambda: engine.server.held_blocks > 1)
        engine.server.slow_down(10)

        async with asyncio.timeout(20):
            while True:
                page = await engine.page()
                gaps = total(page, "vllm:inter_token_latency_seconds_count")
                if total(page, "vllm:inter_token_latency_seconds_sum") > 2 * 0.005 * gaps:
                    break
        assert engine.server.in_flight == 1


async def test_a_sleeping_engine_says_so_only_in_its_metrics_and_answers_once_woken(start):
    engine = await start(None)
    assert await engine.metric("engine_sleep_state", sleep_state="awake") == 1
    engine.server.sleep()
    reply = asyncio.create_task(engine.ask(COMPLETIONS, **BODY))
    await until(lambda: engine.server.in_flight)
    engine.server.resume()  # which ends a stall, but not sleep

    assert (await engine.http.get("/health")).status_code == 200
    assert await engine.metric("engine_sleep_state", sleep_state="awake") == 0
    assert await engine.metric("engine_sleep_state", sleep_state="weights_offloaded") == 1
    assert (await engine.metric("generation_tokens_total"), reply.done()) == (0, False)
    engine.server.wake_up()
    assert text_of(await reply) == expected_reply(COMPLETIONS, BODY).text
    assert await engine.metric("engine_sleep_state", sleep_state="awake") == 1


async def test_one_event_of_one_stream_can_be_malformed(start):
    engine = await start(None)
    engine.server.faults.malformed_after_events = 2
    response = await engine.post(COMPLETIONS, **BODY, stream=True)
    first, second, broken, last, done = (event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1])

    with pytest.raises(json.JSONDecodeError):
        json.loads(broken)
    texts = expected_reply(COMPLETIONS, BODY).texts
    assert streamed_text([*map(json.loads, (first, second, last)), done]) == texts[0] + texts[1] + texts[3]
    assert streamed_text(await engine.stream(COMPLETIONS, **BODY)) == "".join(texts)


async def test_one_stream_can_end_with_done_and_no_finish_reason(start):
    engine = await start(None, profile=SLOW)
    engine.server.faults.done_after_events = 2
    events = await engine.stream(COMPLETIONS, **ENDLESS)

    assert ([choice["finish_reason"] for choice in choices(events)], events[-1]) == ([None, None], "[DONE]")
    assert engine.server.held_blocks == 0
    assert choices(await engine.stream(COMPLETIONS, **BODY))[-1]["finish_reason"] == "length"


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_the_length_limit_is_published_and_a_prompt_over_it_is_counted_but_refused(start, path):
    engine = await start(None, max_length=50)
    (model,) = (await engine.http.get("/v1/models")).json()["data"]
    short = await engine.ask("/tokenize", **asking(path, "word" * 10))
    long = await engine.ask("/tokenize", **asking(path, "word" * 51))

    assert model["max_model_len"] == long["max_model_len"] == 50
    assert long["count"] == len(long["tokens"]) == short["count"] + 41
    served = await engine.ask(path, **asking(path, "word" * 10), max_tokens=1)
    assert served["usage"]["prompt_tokens"] == short["count"]
    refused = await engine.post(path, **asking(path, "word" * 51))
    assert refused.status_code == 400
    assert "maximum context length is 50 tokens" in refused.json()["error"]["message"]


async def test_one_reply_can_be_cut_at_any_byte(start):
    engine = await start(None)
    engine.server.faults.cut_after_bytes = 200
    reader, writer = await asyncio.open_connection("127.0.0.1", engine.server.port)
    body = json.dumps(BODY | {"stream": True}).encode()
    writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))

    assert len(await reader.read()) == 200
    writer.close()
    assert (await engine.stream(COMPLETIONS, **BODY))[-1] == "[DONE]"


async def test_a_poisonous_prompt_kills_the_server(start):
    engine = await start(None)
    engine.server.faults.poison = "tower"
    with pytest.raises(httpx.TransportError):
        await engine.post(COMPLETIONS, **BODY)

    assert not engine.server.alive


async def test_shutting_down_refuses_new_requests_and_finishes_old_ones(start):
    engine = await start(None)
    engine.server.stall()
    reply = asyncio.create_task(engine.ask(COMPLETIONS, **BODY))
    await until(lambda: engine.server.in_flight)
    stopping = asyncio.create_task(engine.server.shut_down(60))

    assert (await engine.http.get("/health")).status_code == 200
    assert (await engine.post(COMPLETIONS, **BODY)).status_code == 500
    engine.server.resume()
    assert (await reply)["choices"][0]["finish_reason"] == "length"
    await stopping


async def test_a_stream_that_outlasts_the_shutdown_timeout_is_aborted(start):
    engine = await start(None, profile=SLOW)
    events = asyncio.create_task(engine.stream(COMPLETIONS, **ENDLESS))
    await until(lambda: engine.server.held_blocks > 1)
    await engine.server.shut_down(0)

    assert choices(await events)[-1]["finish_reason"] == "abort"


async def test_the_api_key_guards_only_the_v1_routes(start):
    engine = await start(None, api_key="secret")

    assert (await engine.post(COMPLETIONS, **BODY)).json() == {"error": "Unauthorized"}
    await engine.ask(COMPLETIONS, **BODY, headers={"authorization": "Bearer secret"})
    await engine.ask("/tokenize", prompt="a")


async def test_embeddings_depend_only_on_their_input(start):
    reply = await (await start(None)).ask("/v1/embeddings", input=["one", "two", "one"])
    one, two, again = (item["embedding"] for item in reply["data"])

    assert one == again != two


async def test_prometheus_can_read_the_metrics_whatever_the_models_name(start):
    engine = await start("decode", model='a "b"\\\n', ranks=2)
    families = {family.name: family for family in text_string_to_metric_families((await engine.page()).decode())}

    assert [s.labels["model_name"] for s in families["vllm:num_requests_running"].samples] == ['a "b"\\\n'] * 2


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages", "/v1/embeddings", "/tokenize"])
async def test_an_odd_request_is_answered_or_refused_and_never_breaks_the_connection(start, path):
    engine = await start("decode")
    for odd in [
        {"tools": [{"function": "find"}]},
        {"tools": [{}], "tool_choice": {"function": 5}},
        {"response_format": {"type": "json_schema", "json_schema": []}},
        {"structured_outputs": {"choice": [1]}},
        {"structured_outputs": {"choice": "a"}},
        {"thinking": {"budget_tokens": "many"}},
        {"messages": [{"content": [None, 5, {"text": 5}]}], "prompt": [1, "a"], "input": [{}, 5]},
        {"kv_transfer_params": {"prompt_token_ids": [-1, True]}},
        {"truncate_prompt_tokens": -5, "dimensions": -1, "stop": "", "logprobs": -3, "echo": True},
    ]:
        response = await engine.post(path, **asking(CHAT, "a") | {"prompt": "a", "input": "a", "max_tokens": 2} | odd)
        assert response.status_code in (200, 400)


@pytest.mark.parametrize("turns", range(5))
async def test_killing_closes_a_connection_however_newly_it_was_accepted(start, turns):
    engine = await start("prefill")
    ports = engine.server.port, (await engine.prefill(COMPLETIONS, **BODY))["remote_port"]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=20)) for port in ports]
        for _ in range(turns):
            await asyncio.sleep(0)
        await engine.server.kill()

        for client in clients:
            with contextlib.suppress(ConnectionResetError), client.makefile("rb") as reader:
                assert len(await asyncio.to_thread(reader.read)) <= 10  # at most a greeting
