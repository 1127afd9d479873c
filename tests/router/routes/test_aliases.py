"""More names for the model, which only the router knows."""

import pytest

from baton_core.vllm.request import CHAT, COUNT_TOKENS, MESSAGES
from tests.router.harness import body_for, pool_of, split_pool_of

ALIASES = {"default": "sim", "gpt-4o": "sim"}


async def test_an_alias_works_on_every_kind_of_route_and_is_listed_after_the_model():
    async with split_pool_of(aliases=ALIASES) as pool:
        for path in (MESSAGES, COUNT_TOKENS):
            assert (await pool.http.post(path, json=body_for(MESSAGES, model="gpt-4o"))).status_code == 200
        heard = await pool.http.post("/v1/audio/transcriptions", data={"model": "default"}, files={"file": b"RIFF"})
        assert heard.status_code == 200
        assert (await pool.http.post(CHAT, json=body_for(CHAT, model="other"))).status_code == 404
        cards = (await pool.http.get("/v1/models")).json()["data"]
    assert [card["id"] for card in cards] == ["sim", "default", "gpt-4o"]
    assert len({card["max_model_len"] for card in cards}) == 1


async def test_no_name_is_listed_twice_and_none_that_leads_nowhere():
    async with pool_of(0, 1, aliases={"sim": "sim", "lost": "absent"}) as pool:
        assert [card["id"] for card in (await pool.http.get("/v1/models")).json()["data"]] == ["sim"]


@pytest.mark.parametrize("padding", [0, 2**20], ids=["small", "large"])
async def test_an_alias_shares_the_models_prefixes(padding):
    body = body_for(CHAT, "A story. " * 1000, max_tokens=1, user=" " * padding)
    async with pool_of(0, 1, aliases=ALIASES) as pool:
        await pool.http.post(CHAT, json=body | {"model": "default"})
        for model in ("sim", "gpt-4o"):
            explained = (await pool.http.post(f"{pool.admin_url}/explain", json=body | {"model": model})).json()
            assert explained["candidates"][0]["cached_tokens"] > 2000
