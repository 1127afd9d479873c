"""Which prompts the scheduler takes for one session."""

from baton_router.scheduling import Job
from tests.router.scheduling.rig import Rig, blocks

SYSTEM_PROMPT = blocks("system", 32)


def send(rig, own_blocks):
    prompt = SYSTEM_PROMPT + own_blocks
    job = Job(256 * len(prompt), prompt)
    rig.scheduler.submit(job)
    return job


def answer(rig, *jobs):
    for job in jobs:
        rig.scheduler.finish(rig.start(job), True)
    rig.wait(1)


def rig_that_knows_the_system_prompt():
    rig = Rig(0, 4, capacity=100_000)
    rig.wait(1)
    answer(rig, send(rig, blocks("first", 40)), send(rig, blocks("second", 40)))
    return rig


def test_a_longer_prompt_continues_its_session_with_no_header():
    rig = rig_that_knows_the_system_prompt()
    first = send(rig, blocks("a", 40))
    answer(rig, first)

    assert first.session is not None
    assert send(rig, blocks("a", 50)).session is first.session


def test_a_session_outlasts_a_rewrite_of_the_end_of_its_history():
    rig = rig_that_knows_the_system_prompt()
    first = send(rig, blocks("a", 40))
    answer(rig, first)

    assert send(rig, blocks("a", 10) + blocks("summary", 5)).session is first.session


def test_a_shared_system_prompt_does_not_make_its_users_one_session():
    rig = Rig(0, 4, capacity=100_000)
    rig.wait(1)
    jobs = [send(rig, blocks(user, 40)) for user in range(6)]

    assert len({job.session for job in jobs}) == 6


def test_a_prompt_that_is_short_or_all_shared_has_no_session():
    rig = rig_that_knows_the_system_prompt()

    assert send(rig, []).session is None
    assert rig.submit(1024, "short").session is None


def test_a_session_that_has_ended_is_forgotten():
    rig = rig_that_knows_the_system_prompt()
    first = send(rig, blocks("a", 40))
    answer(rig, first)
    rig.wait(301)

    assert send(rig, blocks("a", 50)).session is not first.session
