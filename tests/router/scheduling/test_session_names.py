"""A session is a hint of where a request's prefix is, and never a pin."""

import pytest
from xxhash import xxh3_64_intdigest

from baton_core.vllm.request import CHAT
from tests.router.harness import body_for, pool_of
from tests.router.scheduling.rig import Rig, spread

SESSIONS = [xxh3_64_intdigest(b"%d" % number) for number in range(40)]


def names_of(placement):
    return placement.prefill.name, placement.decode.name


def test_two_routers_send_a_session_to_the_same_engines_and_spread_the_sessions():
    first, second = (Rig(4, 4, disaggregate="always") for _ in range(2))
    chosen = {session: names_of(first.serve(session_name=session)) for session in SESSIONS}
    assert {session: names_of(second.serve(session_name=session)) for session in reversed(SESSIONS)} == chosen
    assert len({name for names in chosen.values() for name in names}) == 8


def test_load_wins_over_a_session():
    rig = Rig(4, 4, disaggregate="always")
    rig.serve(seconds=0.2)
    jobs = [rig.submit(session_name=SESSIONS[0]) for _ in range(40)]
    assert len(spread([job for job in jobs if job.placement], "prefill")) == 4


def test_a_prefix_that_is_known_to_be_elsewhere_wins_over_a_session():
    for session in SESSIONS:
        rig = Rig(4, 4, disaggregate="always")
        earlier = rig.serve(1024, "conversation")
        assert rig.serve(4096, "conversation", session_name=session) == earlier


@pytest.mark.parametrize("hint", ["X-Session-ID", "x-claude-code-session-id", "prompt_cache_key", None])
async def test_requests_that_share_only_a_name_meet_on_one_engine(hint):
    headers = {hint: "a"} if hint and "-" in hint else {}
    fields = {"prompt_cache_key": "a" if hint == "prompt_cache_key" else None}
    async with pool_of(0, 3) as pool:
        engines = set()
        for number in range(4):
            body = body_for(CHAT, f"Story {number}. " * 2000, max_tokens=1, **fields)
            engines.add((await pool.http.post(CHAT, json=body, headers=headers)).headers["x-baton-decode"])
    assert (len(engines) == 1) == bool(hint)
