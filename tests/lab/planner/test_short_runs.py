import pytest

from baton_core.pool.scheduling import Objectives
from baton_lab.planner import Deployment, Layout
from baton_lab.planner.candidate import splits
from baton_lab.planner.closed_loop import GoodputJudge
from baton_lab.planner.open_loop import CapacityJudge
from baton_lab.simulator.sustained import sustain
from baton_lab.timing import load_profile
from baton_lab.workloads import Workload

PROFILE = load_profile()


def test_fewer_and_heavier_requests_load_an_engine_alike(monkeypatch):
    monkeypatch.setattr("baton_lab.planner.judge.SHORT_RUN_REQUESTS", 200)
    workload = Workload().changed(input_tokens="200-1000", output_tokens="200-600", duration="40s")
    judge = GoodputJudge(workload, Objectives(), users=400)
    short, full = (judge.measured(Deployment(Layout(None, PROFILE), 0, 1), in_full, 0, 0) for in_full in (False, True))

    assert short.summary.requests < full.summary.requests / 4
    assert short.rate == pytest.approx(full.rate, rel=0.1)
    assert short.summary.tpot_seconds.p50 == pytest.approx(full.summary.tpot_seconds.p50, rel=0.1)


@pytest.mark.parametrize(
    ("prefill_gpus", "decode_gpus", "expected"),
    [(1, 4, [(2, 2), (6, 1)]), (4, 1, [(1, 6), (2, 2)]), (2, 2, [(1, 4), (2, 3), (3, 2), (4, 1)]), (8, 4, [])],
)
def test_a_split_of_ten_gpus_leaves_no_room_for_another_engine(prefill_gpus, decode_gpus, expected):
    layout = Layout(*(PROFILE.model_copy(update={"gpus": gpus}) for gpus in (prefill_gpus, decode_gpus)))

    assert [(each.prefill, each.decode) for each in splits(layout, 10)] == expected


@pytest.mark.usefixtures("brief_runs")
def test_a_poor_guess_is_put_right_with_heavier_tokens_before_any_run_in_full(monkeypatch):
    kv_sizes = []

    def recording(pool, requests, profile, *args, **kwargs):
        kv_sizes.append(profile.kv_tokens)
        return sustain(pool, requests, profile, *args, **kwargs)

    monkeypatch.setattr("baton_lab.simulator.search.sustain", recording)
    workload = Workload().changed(input_tokens=1000, output_tokens=50, requests=300)
    judge = CapacityJudge(workload, Objectives(ttft="1s"), rate=None)
    found = judge.measured(Deployment(Layout(None, PROFILE), 0, 1), True, 200, 0)

    assert 30 < found.rate < 100
    assert kv_sizes[0] < kv_sizes[-1] == PROFILE.kv_tokens
    assert kv_sizes.count(PROFILE.kv_tokens) < len(kv_sizes) / 2
