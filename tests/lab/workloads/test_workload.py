import itertools
import os
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_core.documents import parse
from baton_core.errors import InputError
from baton_lab.workloads import Part, Request, Workload, arrival_rate, at_rate, between, prompt
from tests.lab.workloads.playing import play


@pytest.mark.parametrize("cv", [0, 0.5, 1, 2])
def test_arrivals_have_the_rate_and_variation_asked_for(cv):
    requests = Workload(rate=20, cv=cv, requests=8000).build()
    gaps = [later.at - earlier.at for earlier, later in itertools.pairwise(requests)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 20, rel=0.05)
    assert statistics.stdev(gaps) / statistics.fmean(gaps) == pytest.approx(cv, abs=0.08)


def test_a_seed_fixes_the_requests_at_every_rate():
    def lengths(**fields):
        return [(each.input_tokens, each.parts) for each in Workload(preset="chat", **fields).build()]

    assert lengths(rate=1) == lengths(rate=9) == lengths(concurrency=2) != lengths(seed=1)


def test_a_closed_loop_keeps_every_user_busy_while_there_is_work():
    spans = play(Workload(concurrency=2, requests=6).build(), lambda index: 10 if index == 0 else 1)
    assert spans == [(0, 10), (0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]


def test_a_user_finishes_a_conversation_before_starting_another():
    requests = Workload(concurrency=2, turns=3, requests=9).build()
    assert [start for start, _ in play(requests, lambda index: 1)] == [0, 1, 2, 0, 1, 2, 3, 4, 5]


def test_an_agents_context_grows_by_the_answer_and_the_new_turn():
    workload = Workload(preset="agent", input_tokens=5000, output_tokens=100, turn_tokens=400, turns=3, requests=3)
    requests = workload.build()
    assert [request.input_tokens for request in requests] == [5000, 5500, 6000]
    assert prompt(requests[2]).startswith(prompt(requests[1]))
    spans = play(requests, lambda index: 1)
    assert spans[1][0] == spans[0][1] + requests[1].at > spans[0][1]


def test_the_rate_counts_later_turns_and_compression_keeps_their_pauses():
    requests = Workload(preset="chat", rate=6, duration="20m").build()
    assert len(requests) == pytest.approx(6 * 1200, rel=0.06)
    faster = at_rate(requests, 30)
    assert arrival_rate(faster) == pytest.approx(30)
    assert [each for each in faster if each.is_follow_up] == [each for each in requests if each.is_follow_up]


def test_a_stretch_of_time_holds_whole_conversations():
    requests = between(Workload(rate=2, cv=0, turns=2, requests=8).build(), 1, 3)
    assert [(request.at, request.after) for request in requests] == [(0, None), (0, 0), (1, None), (0, 2)]


def test_prompts_share_one_of_the_prefixes_and_nothing_more():
    prompts = [prompt(each).split() for each in Workload(input_tokens=60, prefix_tokens=40, prefixes=3).build()]
    assert {len(words) for words in prompts} == {60}
    assert len({tuple(words[:40]) for words in prompts}) == 3
    assert len({tuple(words[40:]) for words in prompts}) == len(prompts)


def test_another_salt_shares_no_prefix():
    request = Workload().build()[0]
    assert prompt(request, "a")[:16] != prompt(request, "b")[:16]


PARTS = st.lists(st.builds(Part, st.integers(0, 1), st.sampled_from([8, 16, 24, 40])), min_size=1, max_size=4)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(PARTS, PARTS)
def test_the_simulators_blocks_and_the_load_generators_words_agree(one, other):
    a, b = (Request(0, sum(part.tokens for part in parts), 1, tuple(parts)) for parts in (one, other))
    shared_words = len(os.path.commonprefix([prompt(a).split(), prompt(b).split()]))  # noqa: RUF071
    assert len(a.blocks(16)) == a.input_tokens // 16
    assert len(set(a.blocks(16)) & set(b.blocks(16))) == shared_words // 16


@pytest.mark.parametrize(
    ("lengths", "cut"), [((900, 50), (900, 50)), ((5000, 100), (900, 100)), ((10, 5000), (10, 990))]
)
def test_requests_are_cut_to_a_models_context(lengths, cut):
    workload = Workload(input_tokens=lengths[0], output_tokens=lengths[1], prefix_tokens=8, requests=1)
    [whole], [short] = workload.build(), workload.changed(max_length=1000).build()
    assert (short.input_tokens, short.output_tokens) == cut
    assert prompt(short).split() == prompt(whole).split()[: cut[0]]


def test_a_file_overrides_its_preset_and_survives_being_saved():
    workload = parse(Workload, {"preset": "agent", "outputTokens": 7}, "w.yaml")
    assert {request.output_tokens for request in workload.build()} == {7}
    assert workload.prefix_tokens == 4096
    assert Workload.model_validate_json(workload.model_dump_json()) == workload


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rate": 1, "concurrency": 2}, "not both"),
        ({"rate": float("inf")}, "rate: must be a finite"),
        ({"inputTokens": "800-200"}, "inputTokens: give a whole number"),
        ({"inputTokens": 100, "prefixTokens": 200}, "includes the prefix"),
        ({"trace": "t.csv", "outputTokens": 5}, "outputTokens is for generated requests"),
        ({"rate": 1e6, "duration": "1h"}, "over 2,000,000 requests"),
    ],
)
def test_a_workload_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        parse(Workload, fields, "w.yaml").build()
