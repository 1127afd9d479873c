import asyncio

import httpx
import pytest

from baton_lab.timing import steady_profile
from tests.lab.engine.contract import CHAT, COMPLETIONS, MESSAGES, PREFILL_STEP, RESPONSES, asking, text_of

BODY = {"prompt": "The tower lies near the river.", "max_tokens": 4}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.org/a.png"}}]}]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def refused(client, rule, path=COMPLETIONS, **body):
    response = await client.post(path, **BODY | body)
    assert response.status_code == 500
    assert rule in response.json()["error"]["message"]
    assert rule in client.server.misuses[-1]


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("rules 1, 5 and 8", {"prompt": "Another prompt."}),
        ("rules 1, 5 and 8", {"cache_salt": "other"}),
        ("rules 1, 5 and 8", {"model": "lora"}),
        ("rule 1", {"vllm_xargs": {"kv_transfer_params": "x"}}),
        ("rule 3", {"prompt": [BODY["prompt"], "b"]}),
        ("rule 4", {"n": 2}),
        ("rule 5", {"kv_transfer_params": {"do_remote_prefill": True}}),
    ],
)
async def test_a_misused_decode_step_fails_loudly(start, rule, changes):
    prefill, decode = await start("prefill"), await start("decode", adapters=("lora",))
    params = await prefill.prefill(COMPLETIONS, **BODY)

    await refused(decode, rule, **{"kv_transfer_params": params} | changes)


async def test_a_misused_prefill_step_fails_loudly(start):
    prefill = await start("prefill")

    await refused(prefill, "rule 3", prompt=["a", "b"], kv_transfer_params=PREFILL_STEP)
    await refused(prefill, "rule 4", n=2, kv_transfer_params=PREFILL_STEP)
    await refused(prefill, "rule 8", CHAT, messages=IMAGE, kv_transfer_params=PREFILL_STEP)
    assert b"\nbaton_simulated_misuses_total 3\n" in await prefill.page()


async def test_params_are_good_once_unchanged_and_only_for_a_consumer_of_the_same_revision(start):
    prefill, decode = await start("prefill"), await start("decode")
    params = await prefill.prefill(COMPLETIONS, **BODY)

    await refused(decode, "rule 5", kv_transfer_params=params | {"remote_block_ids": [[9]]})
    await refused(await start("decode", revision="new"), "rule 6", kv_transfer_params=params)
    await refused(await start("prefill"), "rule 7", kv_transfer_params=params)
    await decode.ask(COMPLETIONS, **BODY, kv_transfer_params=params)
    await until(lambda: prefill.server.held_blocks == 0)
    await refused(decode, "rule 2", kv_transfer_params=params)


async def test_an_unclaimed_lease_expires(start):
    prefill, decode = await start("prefill", lease_seconds=0.01), await start("decode")
    params = await prefill.prefill(COMPLETIONS, **BODY)
    await until(lambda: prefill.server.held_blocks == 0)

    await refused(decode, "rule 2", kv_transfer_params=params)
    assert await prefill.metric("nixl_num_kv_expired_reqs_total") == 1
    assert await prefill.metric("nixl_num_notifications_after_expiry_total") == 1


async def test_a_schema_error_releases_nothing_and_a_second_release_is_harmless(start):
    prefill, decode = await start("prefill"), await start("decode")
    params = await prefill.prefill(COMPLETIONS, **BODY)

    await decode.post(COMPLETIONS, prompt="a", max_tokens="many", kv_transfer_params=params)
    await decode.ask(COMPLETIONS, **BODY)
    assert prefill.server.held_blocks == 1
    for _ in range(2):
        await decode.post(COMPLETIONS, **BODY, model="unknown", kv_transfer_params=params)
    await prefill.until("nixl_num_notifications_after_expiry_total", lambda count: count == 1)
    assert (prefill.server.held_blocks, decode.server.misuses) == (0, [])


async def test_a_failed_transfer_takes_the_form_of_its_route(start):
    prefill, decode = await start("prefill"), await start("decode")
    failed = {"kv_transfer_params": await prefill.prefill(COMPLETIONS, **BODY), "max_tokens": 4}
    await prefill.server.start()
    error = {"error": {"message": "Internal server error", "type": "InternalServerError", "param": None, "code": 500}}

    assert (await decode.post(COMPLETIONS, prompt="a", **failed)).json() == error
    assert await decode.stream(COMPLETIONS, prompt="a", **failed) == [error, "[DONE]"]
    role, *rest = await decode.stream(CHAT, **asking(CHAT, "a"), **failed)
    assert (role["choices"][0]["delta"]["role"], rest) == ("assistant", [error, "[DONE]"])
    events = await decode.stream(MESSAGES, **asking(MESSAGES, "a"), **failed)
    assert [event["type"] for event in events] == ["message_start", "error"]
    with pytest.raises(httpx.RemoteProtocolError):
        await decode.stream(RESPONSES, input="a", **failed)
    assert (await decode.metric("nixl_num_failed_transfers_total"), decode.server.misuses) == (5, [])


async def test_a_closed_side_channel_fails_transfers_while_health_is_good(start):
    prefill, decode = await start("prefill"), await start("decode")
    recomputing = await start("decode", recompute=True)
    step = BODY | {"kv_transfer_params": await prefill.prefill(COMPLETIONS, **BODY)}
    await prefill.server.close_side_channel()

    assert (await prefill.http.get("/health")).status_code == 200
    assert (await decode.post(COMPLETIONS, **step)).status_code == 500
    recomputed = await recomputing.ask(COMPLETIONS, **step)
    await prefill.server.open_side_channel()
    assert text_of(await decode.ask(COMPLETIONS, **step)) == text_of(recomputed)


async def test_transfers_can_fail_for_one_pair_only(start):
    bad, good, decode = await start("prefill"), await start("prefill"), await start("decode")
    decode.server.faults.transfers_from.add(bad.server.port)

    async def status(prefill):
        params = await prefill.prefill(COMPLETIONS, **BODY)
        return (await decode.post(COMPLETIONS, **BODY, kv_transfer_params=params)).status_code

    assert (await status(bad), await status(good)) == (500, 200)


async def test_a_source_that_dies_during_a_transfer_fails_it(start):
    prefill, decode = await start("prefill"), await start("decode", profile=steady_profile(0.01))
    params = await prefill.prefill(COMPLETIONS, **BODY)
    decode.server.stall()
    reply = asyncio.create_task(decode.post(COMPLETIONS, **BODY, kv_transfer_params=params))
    await until(lambda: decode.server.held_blocks)
    await prefill.server.kill()
    await decode.page()
    decode.server.resume()

    assert (await reply).status_code == 500
    assert decode.server.held_blocks == 0


async def test_each_rank_has_its_own_side_channel_and_metrics(start):
    prefill, decode = await start("prefill", ranks=2), await start("decode", ranks=2)
    params = await prefill.prefill(COMPLETIONS, **BODY, headers={"x-data-parallel-rank": "1"})
    await decode.ask(COMPLETIONS, **BODY, kv_transfer_params=params, headers={"x-data-parallel-rank": "1"})

    assert params["remote_engine_id"].endswith("_dp1")
    assert [await decode.metric("generation_tokens_total", engine=rank) for rank in "01"] == [0, 4]
    assert (await decode.post(COMPLETIONS, **BODY, headers={"x-data-parallel-rank": "2"})).status_code == 400


async def test_an_engine_with_no_connector_ignores_a_handoff(start):
    plain = await start(None)

    assert await plain.prefill(COMPLETIONS, **BODY) is None
    assert plain.server.held_blocks == 0
