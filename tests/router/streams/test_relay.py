from baton_core.vllm.request import CHAT
from baton_router.streams import relay
from tests.router.harness import body_for
from tests.router.proxy.test_odd_engines import END, scripted


async def test_an_engine_that_keeps_sending_events_with_no_token_is_given_up_on(monkeypatch):
    monkeypatch.setattr(relay, "MAX_EVENT_BYTES", 10_000)
    opening = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
    token = {"choices": [{"index": 0, "delta": {"content": "second try"}}]}
    async with scripted([opening] * 1000 + [END], [opening, token, END]) as (pool, _):
        assert (await pool.stream(CHAT, body_for(CHAT))).text == "second try"
