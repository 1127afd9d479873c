from tests.router.scheduling.rig import Rig


def test_round_robin_takes_turns_whatever_the_load():
    rig = Rig(3, 1, policy="round-robin")
    first = [rig.submit().placement.prefill for _ in range(3)]
    rig.scrape(first[0], running=100)

    assert set(first) == set(rig.prefill)
    assert [rig.serve().prefill for _ in range(6)] == first * 2
