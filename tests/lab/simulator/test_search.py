"""Capacity, on one engine that serves one request at a time, so that the true figure is known."""

from dataclasses import replace

import pytest

from baton_core.pool.spec import InferencePool
from baton_lab.simulator import capacity
from baton_lab.simulator.sustained import sustain
from baton_lab.timing import StepTime, steady_profile
from baton_lab.workloads import Part, Request

TOKENS = 2048
ONE_A_SECOND = steady_profile().model_copy(update={"step": StepTime(base_ms=0.001, prefill_token_ms=1000 / TOKENS)})


def pool(ttft="3s"):
    spec = {
        "model": {"name": "m"},
        "topology": "Aggregated",
        "decode": {"replicas": 1, "maxSequences": 1},
        "objectives": {"ttft": ttft},
        "router": {"policy": "round-robin", "scrapeInterval": "10s", "queueTimeout": "1h"},
    }
    return InferencePool.model_validate({"metadata": {"name": "p"}, "spec": spec})


def evenly(count, tokens=TOKENS):
    return [Request(float(number), tokens, 1, (Part(number, tokens),)) for number in range(count)]


def conversations(count, turns, pause):
    """Their turns share nothing, so each takes a second."""
    return [
        Request(pause, TOKENS, 1, after=number * turns + turn - 1) if turn else Request(float(number), TOKENS, 1)
        for number in range(count)
        for turn in range(turns)
    ]


def test_a_short_trace_is_repeated_for_ten_minutes_and_never_finds_itself_cached():
    found = capacity(pool(), evenly(5), ONE_A_SECOND)

    assert found.rate == pytest.approx(1, abs=0.02)
    assert found.summary.requests == pytest.approx(600 * found.rate, abs=1)
    assert found.summary.within_capacity
    assert found.summary.cache_hit_ratio == 0
    assert "too short" in found.run.warnings[0]


def test_there_is_none_if_no_rate_will_do_or_the_rate_to_beat_is_out_of_reach():
    assert capacity(pool("500ms"), evenly(5), ONE_A_SECOND) is None
    assert capacity(pool(), evenly(5), ONE_A_SECOND, at_least=1.05) is None


def test_a_lax_objective_does_not_hide_a_queue_that_grows_throughout():
    assert sustain(pool("60s"), evenly(5), ONE_A_SECOND, 1.05).failure


def test_a_quiet_first_stretch_does_not_stand_for_a_longer_trace():
    quiet = evenly(700, tokens=100)
    heavy = [replace(request, at=request.at + 700) for request in evenly(300, tokens=2 * TOKENS)]

    assert not sustain(pool(), quiet, ONE_A_SECOND, 1).failure
    assert sustain(pool(), quiet + heavy, ONE_A_SECOND, 1).failure


def test_conversations_longer_than_ten_minutes_are_judged_at_their_full_load():
    long = conversations(3, turns=10, pause=101.3)

    assert sustain(pool("6s"), long, ONE_A_SECOND, 1.2).failure
    assert sustain(pool("6s"), long, ONE_A_SECOND, 0.5).summary.requests == pytest.approx(300, rel=0.05)


def test_conversations_too_long_to_warm_up_are_credited_with_what_they_sent():
    found = capacity(pool(), conversations(3, turns=2, pause=10_000), ONE_A_SECOND, guess=1.8, tolerance=0.2)

    assert 0.8 < found.rate <= 1
    assert "sent only" in found.run.warnings[-1]


def test_one_long_wait_fails_a_run_before_that_request_ends():
    requests = evenly(100, tokens=100)
    requests[50] = Request(50.0, 100 * TOKENS, 1)
    two_engines = pool().model_dump()
    two_engines["spec"]["decode"]["replicas"] = 2
    trial = sustain(InferencePool.model_validate(two_engines), requests, ONE_A_SECOND, 1)

    assert "arrived at 50 s waited over 30 s" in trial.failure
    assert trial.run.records[-1].arrived_at < 85


def test_another_seed_begins_elsewhere_and_still_plays_the_whole_workload():
    requests = [Request(float(number), 1 + number, 1) for number in range(700)]
    lengths = [record.input_tokens for record in sustain(pool(), requests, ONE_A_SECOND, 1, seed=1).run.records]

    assert lengths[0] > 100
    assert sorted(lengths) == list(range(1, 701))
