from tests.router.scheduling.rig import Rig, spread


def test_queue_depth_adds_its_dispatches_to_the_scraped_gauges():
    rig = Rig(policy="queue-depth")
    rig.scrape(rig.prefill[0], running=2, waiting=4)
    rig.scrape(rig.prefill[1])

    assert spread([rig.submit() for _ in range(10)], "prefill") == {rig.prefill[0]: 2, rig.prefill[1]: 8}
