from baton_router.scheduling import Job
from tests.router.scheduling.rig import Rig, blocks


def cached(rig, hashes):
    explanation = rig.scheduler.explain(Job(256 * len(hashes) + 128, hashes))
    return {each["name"]: each["cached_tokens"] for each in explanation["candidates"] if each["cached_tokens"]}


def test_each_engine_is_credited_with_the_prefix_that_it_was_sent():
    rig = Rig(0, 3, policy="round-robin")
    first, second = rig.serve(2560, "a").decode, rig.serve(1024, "a").decode

    assert cached(rig, blocks("a", 8) + blocks("b", 4)) == {first.name: 2048, second.name: 1024}
    assert cached(rig, blocks("another model or salt", 8)) == {}


def test_the_index_holds_no_more_than_the_engines_cache_and_evicts_old_tails_first():
    rig = Rig(0, 1, capacity=25 * 256)
    for name in ("old", "used again", "used again", "new"):
        rig.serve(10 * 256 + 128, name)

    assert cached(rig, blocks("old", 10)) == {"decode-0": 5 * 256}
    assert cached(rig, blocks("used again", 10)) == {"decode-0": 10 * 256}


def test_a_restarted_engine_has_an_empty_cache():
    rig = Rig(0, 1)
    rig.serve(prefix="a")
    assert cached(rig, blocks("a", 4))

    rig.scheduler.remove(rig.decode[0])
    rig.add("decode-0", "decode")
    assert cached(rig, blocks("a", 4)) == {}
