from tests.router.scheduling.rig import Rig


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
