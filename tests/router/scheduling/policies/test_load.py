from baton_router.scheduling import Job, Placement
from tests.router.scheduling.rig import Rig, blocks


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
