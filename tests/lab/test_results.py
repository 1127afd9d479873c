import pytest

from baton_core.pool.scheduling import Objectives
from baton_lab.measurement import Point
from baton_lab.results import Gaps, Record, Run, summarize
from baton_lab.workloads import Workload

OBJECTIVES = Objectives(ttft="1s", tpot="100ms")


def record(ttft=0.5, tpot=0.05, at=0.0, **fields):
    return Record(at, 100, 11, at + ttft, at + ttft + 10 * tpot, **fields)


def test_a_summary_counts_only_served_requests_in_rates_and_all_in_attainment():
    records = [
        record(at=6, cached_tokens=50),
        record(at=6, ttft=2, cached_tokens=0),
        record(at=7.5, tpot=0.2),
        record(at=7, error="cut"),
        Record(8, 100),
    ]
    summary = summarize(records, OBJECTIVES)
    assert (summary.duration_seconds, summary.attainment, summary.goodput_per_second) == (4, 0.2, 0.25)
    assert (summary.input_tokens_per_second, summary.output_tokens_per_second) == (75, 8.25)
    assert (summary.ttft_seconds.p50, summary.ttft_seconds.p99) == (0.5, 2)
    assert summary.tpot_seconds.mean == pytest.approx(0.1)
    assert summary.cache_hit_ratio == 0.25
    assert summary.errors == {"cut": 1, "unfinished": 1}


@pytest.mark.parametrize(
    ("others", "within"),
    [
        ([record(tpot=0.2)] * 11, False),
        ([record(ttft=10)] * 10, True),
        ([record(ttft=10.1)], False),
        ([record(error="refused")], False),
    ],
)
def test_capacity_needs_attainment_a_bounded_tail_and_no_failure(others, within):
    assert summarize(others + [record()] * (100 - len(others)), OBJECTIVES).within_capacity is within


def test_a_reply_that_was_not_streamed_is_judged_by_when_it_ends():
    assert Record(0, 100, 11, finished_at=1.9).meets(OBJECTIVES)
    assert not Record(0, 100, 11, finished_at=2.1).meets(OBJECTIVES)


def test_one_token_has_no_tpot_to_miss():
    single = Record(0, 100, 1, 0.5, 0.9)
    assert single.tpot_seconds is None
    assert single.meets(OBJECTIVES)


def test_no_requests_are_not_within_capacity():
    assert not summarize([], OBJECTIVES).within_capacity


def test_gaps_are_weighted_by_their_counts():
    gaps = Gaps()
    gaps.add(0.01, 98)
    gaps.add(1.0, 2)
    figures = gaps.percentiles()
    assert (figures.p90, figures.p99, figures.mean) == (0.01, 1.0, pytest.approx(0.0298))


def test_rounds_are_pooled_end_to_end():
    runs = [Run([record(), record(at=1)]), Run([record(ttft=1.5, at=0.25)])]
    point = Point(workload=Workload(), gpus=2).measured(runs, OBJECTIVES)
    assert [each.requests_per_second for each in point.rounds] == [1, 0.5]
    assert point.summary.requests_per_second == 0.75
    assert point.tokens_per_second_per_gpu == 33 / 4 / 2
    assert point.tokens_per_second_per_user == pytest.approx(20)
