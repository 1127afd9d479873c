from tests.router.scheduling.rig import Rig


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
