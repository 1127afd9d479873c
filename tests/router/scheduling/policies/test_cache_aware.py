from tests.router.scheduling.rig import Rig, spread


def test_cache_aware_follows_a_good_match_until_the_load_is_far_out_of_balance():
    rig = Rig(policy="cache-aware")
    jobs = [rig.submit(prefix="hot") for _ in range(66)]

    assert sorted(spread(jobs, "prefill").values()) == [1, 65]


def test_cache_aware_ignores_a_match_of_under_three_tenths():
    rig = Rig(policy="cache-aware")
    warm = rig.submit(1024, "a").placement.prefill

    assert rig.submit(4096, "a").placement.prefill is not warm
