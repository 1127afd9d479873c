from benchmarks.router import chaos


async def test_no_request_is_lost_while_engines_are_killed_stalled_drained_and_restarted():
    outcome = await chaos.run(requests=600, faults=8)
    assert outcome.clean, outcome
    assert outcome.requests == 600
    assert outcome.faults == dict.fromkeys(chaos.FAULTS, 2)
    assert outcome.failovers
