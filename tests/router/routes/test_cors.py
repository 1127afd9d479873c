"""Web pages of the listed origins may call the router, and no others."""

import pytest
from pydantic import ValidationError

from baton_core.pool.routing import Routing
from baton_core.vllm.request import CHAT
from baton_router.config import load_config
from tests.router.harness import body_for, pool_of

PAGE = "https://chat.example.com"
ASKED = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-stainless-os"}


@pytest.mark.parametrize("listed", [PAGE, "*"])
async def test_a_listed_page_passes_the_preflight_with_no_key_and_reads_replies_and_errors(listed):
    origin = {"origin": PAGE}
    async with pool_of(0, 1, client_keys=[b"key"], cors_origins=[listed]) as pool:
        preflight = await pool.http.options(CHAT, headers=origin | ASKED)
        stream = await pool.stream(CHAT, body_for(CHAT), headers=origin | {"authorization": "Bearer key"})
        refused = await pool.http.post(CHAT, json=body_for(CHAT), headers=origin)
    assert (preflight.status_code, stream.status, refused.status_code) == (200, 200, 401)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    assert "POST" in preflight.headers["access-control-allow-methods"]
    for reply in (preflight, stream, refused):
        assert (reply.headers["access-control-allow-origin"], reply.headers["vary"]) == (PAGE, "origin")
    assert "x-baton-decode" in stream.headers["access-control-expose-headers"]


@pytest.mark.parametrize("listed", [[], [PAGE]])
async def test_any_other_page_is_given_no_leave(listed):
    origin = {"origin": f"{PAGE}.example.org"}
    async with pool_of(0, 1, cors_origins=listed) as pool:
        preflight = await pool.http.options(CHAT, headers=origin | ASKED)
        reply = await pool.http.get("/v1/models", headers=origin)
    assert (preflight.status_code, "corsOrigins" in preflight.text) == (403, True)
    assert not any(name.startswith("access-control") for name in (*preflight.headers, *reply.headers))


@pytest.mark.parametrize("origin", ["chat.example.com", f"{PAGE}/", "https://*.example.com", "https://Chat.com"])
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(ValidationError, match="cors"):
        Routing(cors_origins=[origin])


def test_a_variable_lists_origins(monkeypatch):
    monkeypatch.setenv("BATON_CORS_ORIGINS", f"{PAGE},http://localhost:3000")
    assert load_config(None, {"pool": "a"}).settings.cors_origins == (PAGE, "http://localhost:3000")
