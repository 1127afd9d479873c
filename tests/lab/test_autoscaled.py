"""The operator's autoscaler, the router's demand figures and the engine model, together."""

import pytest

from baton_core.errors import InputError
from baton_lab.autoscaled import AutoscalingController
from baton_lab.simulator import simulate
from baton_lab.timeline import check_plot_path, plot_timeline
from baton_lab.timing import load_profile
from baton_lab.workloads import Request
from tests.operator.autoscaling.world import pool

PROFILE = load_profile("h100-llama-70b")


def evenly(rate, start, end, input_tokens, output_tokens):
    return [Request(start + index / rate, input_tokens, output_tokens) for index in range(int(rate * (end - start)))]


def play(requests, autoscaling, **spec):
    scaled = pool({"interval": "1s", **autoscaling}, **spec)
    controller = AutoscalingController(scaled.spec)
    run = simulate(scaled, requests, PROFILE, controller=controller, startup_seconds=10)
    assert all(record.ok for record in run.records)
    return run, [(size["prefill"], size["decode"]) for _, size in run.sizes]


@pytest.mark.parametrize("policy", ["latency", "round-robin", "kv-cost"])
def test_prefill_is_sized_under_any_routing_policy_without_a_profile(policy):
    requests = evenly(3.5, 0, 150, 6000, 2)  # keeps 2.3 engines busy
    router = {"policy": policy, "disaggregate": "always"}
    _, sizes = play(requests, {"scaleDownWindow": "20s"}, router=router, objectives={"ttft": "20s"})
    assert sizes[-1] in [(3, 1), (4, 1)]


def test_a_pool_grows_prefill_moves_an_engine_to_decode_sleeps_and_wakes(tmp_path):
    requests = evenly(2, 0, 30, 6000, 2) + evenly(10, 30, 100, 10, 200) + [Request(200, 10, 10)]
    settings = {"minReplicas": 0, "gpuBudget": 3, "scaleDownWindow": "1h", "idleTimeout": "20s"}
    run, sizes = play(requests, settings, objectives={"ttft": "5s", "tpot": "38ms"}, router={"disaggregate": "always"})
    assert sizes[:4] == [(1, 1), (2, 1), (1, 1), (1, 2)]
    assert sizes[-2:] == [(0, 0), (1, 1)]
    assert 10 < run.records[-1].ttft_seconds < 12

    plot_timeline(run, pool().spec.objectives, tmp_path / "run.SVG")
    plot = (tmp_path / "run.SVG").read_text()
    assert all(words in plot for words in ("Requests per second", "prefill", "decode", "met both objectives"))


def test_a_plot_of_an_unknown_kind_is_refused_before_the_run(tmp_path):
    with pytest.raises(InputError, match="must end in"):
        check_plot_path(tmp_path / "run.txt")
