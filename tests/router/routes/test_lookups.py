"""The routes that need no GPU."""

import pytest

from baton_core.vllm.request import COUNT_TOKENS, MESSAGES
from baton_lab.engine import routes as engine_routes
from baton_router.routes.table import ROUTES
from tests.router.harness import body_for, pool_of
from tests.router.routes.full_pool import SMALL_ENGINE, kept_full

POSTED_LOOKUPS = [
    path for path, route in ROUTES.items() if route.method == "POST" and not (route.protocol or "{" in path)
]


async def test_tokens_are_counted_as_claude_code_asks_although_the_pool_is_full():
    body = body_for(MESSAGES)
    async with pool_of(0, 1, engine=SMALL_ENGINE) as pool:
        usage = (await pool.http.post(MESSAGES, json=body)).json()["usage"]
        del body["max_tokens"]
        async with kept_full(pool):
            counted = await pool.http.post(f"{COUNT_TOKENS}?beta=true", json=body)
        assert counted.json() == {"input_tokens": usage["input_tokens"]}


async def test_an_engine_describes_its_tokenizer():
    async with pool_of() as pool:
        assert (await pool.http.get("/tokenizer_info")).json()["tokenizer_class"] == "SimulatedTokenizer"


async def test_the_flag_is_named_when_engines_lack_tokenizer_info(monkeypatch):
    async def absent(request):
        raise engine_routes.HTTPException(404)

    monkeypatch.setattr(engine_routes, "_tokenizer_info", absent)
    async with pool_of() as pool:
        response = await pool.http.get("/tokenizer_info")
        assert response.status_code == 404
        assert "--enable-tokenizer-info-endpoint" in response.json()["error"]["message"]


async def test_a_lookup_that_the_model_cannot_answer_gets_the_engines_501(monkeypatch):
    async def unable(request):
        raise engine_routes.ApiError(501, "The model does not support it.")

    monkeypatch.setattr(engine_routes, "_tokenizer_info", unable)
    async with pool_of() as pool:
        response = await pool.http.get("/tokenizer_info")
        assert (response.status_code, response.json()["error"]["message"]) == (501, "The model does not support it.")


async def test_a_lookup_reaches_an_engine_without_its_transfer_params():
    smuggled = {"kv_transfer_params": {"do_remote_prefill": True}}
    body = {"prompt": "Hello", "max_tokens": "any", "vllm_xargs": {"kept": 1}}
    async with pool_of(0, 1) as pool:
        for path in POSTED_LOOKUPS:
            await pool.http.post(path, json=body | smuggled | {"vllm_xargs": smuggled | {"kept": 1}})
            received = pool["decode-0"].received.pop()
            assert (received.path, received.body) == (path, body)


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_routes_that_control_an_engine_stay_closed(method):
    closed = """
        /sleep /wake_up /pause /resume /collective_rpc /reset_prefix_cache /update_weights /abort_requests /invocations
        /inference/v1/abort_requests /v1/load_lora_adapter /v1/unload_lora_adapter /adapters /scale_elastic_ep /metrics
        /start_profile /server_info /fault_tolerance/apply /v1/responses/..%2F..%2Fsleep /v1/responses/%2E%2E/cancel
    """
    async with pool_of(0, 1, engine={"dev_mode": True}) as pool:
        for path in closed.split():
            assert (await pool.http.request(method, path)).json()["error"]["code"] == "unknown_route", path
        assert not pool["decode-0"].received
