import json

import pytest
from click.testing import CliRunner

from baton.main import main
from baton_core.pool.scheduling import Objectives
from baton_core.pool.spec import load_pool
from baton_lab.planner import Deployment, choices
from baton_lab.profiling.gpus import find_gpu
from baton_lab.profiling.setup import Setup
from tests.lab.planner.command import plan, run

pytestmark = pytest.mark.usefixtures("brief_runs")

QWEN = "--model Qwen/Qwen3-32B --gpu h100"
LONG_PROMPTS = "--input-tokens 16000 --output-tokens 20 --requests 60"


def test_qwen_on_16_h100s_gives_a_manifest_that_validates_and_simulates(tmp_path):
    file = tmp_path / "pool.yaml"
    result = run(f"{QWEN} --gpus 16 --quantization fp8 --kv-cache-dtype fp8 {LONG_PROMPTS} --price 2 -o {file}")
    spec = load_pool(file).spec
    validated = CliRunner().invoke(main, ["validate", str(file)])
    simulated = CliRunner().invoke(main, ["simulate", str(file), "--gpu", "h100", *LONG_PROMPTS.split(), "--json"])

    assert "is valid" in validated.stdout and "GPUs: 16" in validated.stdout
    assert (spec.model.name, spec.model.quantization, spec.model.kv_cache_dtype) == ("Qwen/Qwen3-32B", "fp8", "fp8")
    assert "First answer" in result.stderr
    assert "32.00 an hour" in result.stdout and "at 25 GB/s" in result.stdout
    assert "nearest case checked on real GPUs is meta-llama/Llama-3.1-70B (fp8) on h100" in result.stdout
    assert json.loads(simulated.stdout)["warnings"] == []


def test_a_tight_objective_gets_larger_engines():
    lax, tight = (
        plan(f"{QWEN} --gpus 8 --topology Aggregated {LONG_PROMPTS} --ttft {ttft}")["pool"]["spec"]["decode"]
        for ttft in ("10s", "500ms")
    )

    assert lax.get("tensorParallel", 1) < tight["tensorParallel"] == 8


def test_each_role_gets_its_own_parallelism():
    # Only a large engine decodes this fast, and prefill gains nothing from one.
    spec = plan(f"{QWEN} --gpus 12 --topology Disaggregated {LONG_PROMPTS} --ttft 10s --tpot 7ms")["pool"]["spec"]

    assert spec["prefill"].get("tensorParallel", 1) < spec["decode"]["tensorParallel"] == 8


def test_a_rate_that_only_the_largest_engine_serves_gets_that_engine():
    best = plan(f"{QWEN} --rate 0.1 --topology Aggregated {LONG_PROMPTS} --ttft 10s --tpot 7ms")["best"]

    assert (best["profile"], best["gpus"]) == ("h100-tp8", 8)


def test_a_slow_link_is_spread_over_more_decode_engines():
    args = f"{QWEN} --gpus 13 --concurrency 40 --duration 30s --input-tokens 8000 --tpot 25ms --ttft 8s"
    found = plan(f"{args} --link-speed 3 --topology Disaggregated")

    assert found["best"]["decode"] >= 4
    assert found["best"]["summary"]["attainment"] >= 0.9


def test_the_search_gives_up_when_more_gpus_do_not_help():
    args = "--concurrency 4 --duration 20s --input-tokens 1000-30000 --output-tokens 20 --ttft 500ms"
    result = run(f"{QWEN} {args} --topology Aggregated")

    assert "no deployment meets the objectives" in result.stderr
    assert result.stderr.count("Confirming") <= 2


def test_offload_is_chosen_only_for_sessions_that_outgrow_the_gpus():
    users = f"{QWEN} --gpus 2 --topology Aggregated --concurrency 24 --duration 3m --ttft 5s --turns 30 --pause 10s"
    large, small = (plan(f"{users} --output-tokens 20 --input-tokens {tokens}")["best"] for tokens in (20_000, 2000))

    assert large["kvOffload"] == "160Gi"
    assert small["kvOffload"] is None


def test_every_layout_of_a_model_that_spans_nodes_is_a_valid_pool():
    layouts = choices.estimated_layouts(Setup("deepseek-ai/DeepSeek-V3", find_gpu("h100")), 32)
    specs = [Deployment(layout, int(bool(layout.prefill)), 1).pool(Objectives()).spec for layout in layouts]

    assert {(spec.decode.nodes, spec.decode.gpus, spec.decode.memory) for spec in specs} == {(2, 16, "256Gi")}
    assert {(spec.decode.data_parallel, spec.decode.expert_parallel) for spec in specs} == {
        (1, False),
        (1, True),
        (16, True),
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--gpu h100 --gpus 8", "--gpu goes with --model"),
        (f"{QWEN} --gpus 8 --profile h200-llama-8b", "in place of --profile"),
        ("--gpus 8 --quantization fp8", "go with --gpu"),
        ("--model deepseek-ai/DeepSeek-V3 --gpu h100 --gpus 8", "It runs on 16 h100 (tp16), or on 8 h200"),
        (f"{QWEN} --gpus 8 --input-tokens 50000", "cut it with --max-length 40960"),
        (f"{QWEN} --gpus 1 --topology Disaggregated", "needs 2 GPUs"),
    ],
)
def test_a_plan_that_cannot_be_made_says_what_would_work(args, message):
    result = run(args)

    assert result.exit_code != 0
    assert message in result.stderr
