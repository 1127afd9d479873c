from baton_router.scheduling import Job, Placement
from tests.router.scheduling.rig import Rig, blocks, spread


def test_round_robin_takes_turns_whatever_the_load():
    rig = Rig(3, 1, policy="round-robin")
    first = [rig.submit().placement.prefill for _ in range(3)]
    rig.scrape(first[0], running=100)

    assert set(first) == set(rig.prefill)
    assert [rig.serve().prefill for _ in range(6)] == first * 2


def test_queue_depth_adds_its_dispatches_to_the_scraped_gauges():
    rig = Rig(policy="queue-depth")
    rig.scrape(rig.prefill[0], running=2, waiting=4)
    rig.scrape(rig.prefill[1])

    assert spread([rig.submit() for _ in range(10)], "prefill") == {rig.prefill[0]: 2, rig.prefill[1]: 8}


def test_cache_aware_follows_a_good_match_until_the_load_is_far_out_of_balance():
    rig = Rig(policy="cache-aware")
    jobs = [rig.submit(prefix="hot") for _ in range(66)]

    assert sorted(spread(jobs, "prefill").values()) == [1, 65]


def test_cache_aware_ignores_a_match_of_under_three_tenths():
    rig = Rig(policy="cache-aware")
    warm = rig.submit(1024, "a").placement.prefill

    assert rig.submit(4096, "a").placement.prefill is not warm


def test_sticky_stays_with_a_warm_engine_until_it_is_18_seconds_behind():
    def chooses_warm(backlog_tokens):
        rig = Rig(policy="sticky", disaggregate="always")
        warm = rig.serve(prefix="a", seconds=0.5).prefill  # about 10,000 tokens a second
        rig.submit(backlog_tokens, prefill_hint=warm)
        return rig.submit(prefix="a").placement.prefill is warm

    assert chooses_warm(100_000)
    assert not chooses_warm(250_000)


def test_sticky_skips_the_prefill_engine_only_for_a_prompt_that_decode_has_cached():
    rig = Rig(1, 1, policy="sticky")

    assert [rig.serve(tokens, "a").reason for tokens in (4096, 4096, 5000)] == [None, "short", None]


def test_kv_cost_weighs_tokens_in_flight_against_the_prefix():
    rig = Rig(policy="kv-cost", disaggregate="always")
    warm = rig.serve(prefix="a").prefill
    rig.submit(3000, prefill_hint=warm)
    assert rig.serve(prefix="a").prefill is warm

    rig.submit(3000, prefill_hint=warm)
    assert rig.serve(prefix="a").prefill is not warm


def test_kv_cost_prefills_on_decode_when_little_of_a_mostly_cached_prompt_is_new():
    rig = Rig(1, 1, policy="kv-cost")

    assert [rig.serve(tokens, "a").reason for tokens in (1024, 2048, 8192)] == [None, "short", None]


def test_load_has_two_measures():
    def choice(measure):
        rig = Rig(capacity=100_000, policy="load", load={"decode": measure})
        rig.scrape(rig.decode[0], running=1, kv_usage=0.6)
        rig.scrape(rig.decode[1], running=20, kv_usage=0.2)
        return rig.serve().decode.name

    assert (choice("remaining-steps"), choice("kv-blocks-ratio")) == ("decode-0", "decode-1")


def test_load_picks_at_random_among_the_best_k():
    rig = Rig(4, 1, capacity=100_000, policy="load", load={"top_k": 2})
    for number, engine in enumerate(rig.prefill):
        rig.scrape(engine, running=1, kv_usage=0.1 * number)

    assert {rig.serve().prefill for _ in range(30)} == set(rig.prefill[:2])


def test_load_lends_an_engine_when_the_other_role_is_busy():
    for busy, lent in ((0, 1), (1, 0)):
        rig = Rig(1, 1, capacity=100_000, policy="load")
        rig.scrape(rig.scheduler.engines[busy], running=5, kv_usage=1.0)
        job = Job(1000, blocks("a", 3))
        rig.scheduler.submit(job)

        assert job.placement == Placement(None, rig.scheduler.engines[lent], "lent")
