import json

import pytest
from click.testing import CliRunner

from baton.main import main

POOL = """\
apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata: {name: demo}
spec:
  model: {name: nvidia/Llama-3.1-8B-Instruct-FP8}
  prefill: {replicas: 1, dataParallel: 2}
  decode: {replicas: 1}
"""
# Ten minutes at capacity are quick to simulate only if they have few requests.
SLOW = ["--profile", "h100-llama-70b", "--input-tokens", "30000", "--output-tokens", "10"]


@pytest.fixture
def run(tmp_path):
    def run(*arguments, pool=POOL):
        (tmp_path / "pool.yaml").write_text(pool)
        return CliRunner().invoke(main, ["simulate", str(tmp_path / "pool.yaml"), *map(str, arguments)])

    return run


def test_a_trace_gives_tables_of_latency_and_of_each_rank(run, tmp_path):
    rows = [
        {"timestamp": n * 500, "input_length": 9000, "output_length": 20, "hash_ids": [*range(18)]} for n in range(9)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = run("--trace", tmp_path / "trace.jsonl")

    assert result.exit_code == 0, result.output
    for text in ("100.0% met TTFT 3s", "Cache hits", "TPOT", "prefill-0/1", "decode-0", "8 short"):
        assert text in result.stdout
    assert "Simulating" in result.stderr


@pytest.mark.parametrize(
    ("engine", "warning"),
    [
        ("{gpuResource: amd.com/gpu}", "no effect here: spec.engine.gpuResource"),
        ("{transfer: {backend: LIBFABRIC}}", "engine.transfer has no effect"),
        ("{args: [--spec-method, ngram, --spec-tokens=3]}", "Speculative decoding has no effect"),
    ],
)
def test_a_setting_that_the_profile_overrules_is_named(run, engine, warning):
    result = run("--requests", 2, "--json", pool=f"{POOL}  engine: {engine}\n")
    [found] = json.loads(result.stdout)["warnings"]
    assert warning in found


def test_another_models_timings_get_a_warning_and_a_gpu_gives_its_own(run):
    qwen = POOL.replace("nvidia/Llama-3.1-8B-Instruct-FP8", "Qwen/Qwen3-32B")
    borrowed, own = (
        json.loads(run("--requests", 5, "--json", *gpu, pool=qwen).stdout) for gpu in ([], ["--gpu", "h100"])
    )

    assert "not of Qwen/Qwen3-32B" in borrowed["warnings"][0]
    assert (own["profile"], own["warnings"]) == ("h100-tp1", [])
    seconds_to_read_its_weights = 64e9 / 3.35e12
    assert (
        own["summary"]["tpotSeconds"]["p50"] > seconds_to_read_its_weights > borrowed["summary"]["tpotSeconds"]["p50"]
    )


def test_an_endpoint_is_said_to_be_ignored(run):
    assert "endpoint has no effect" in run("--requests", 2, pool=f"{POOL}  endpoint: {{name: llm}}\n").stderr


def test_the_hits_of_a_tier_in_cpu_memory_have_a_column(run, tmp_path):
    # Eleven prompts overflow the GPU, and then the first comes again.
    rows = [
        {"timestamp": n * 20_000, "input_length": 102_400, "output_length": 2, "hash_ids": [*range(first, first + 200)]}
        for n, first in enumerate([*range(0, 2200, 200), 0])
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pool = POOL.partition("  prefill")[0] + "  topology: Aggregated\n  engine: {kvOffload: {memory: 256Gi}}\n"

    [engine] = json.loads(run("--trace", tmp_path / "trace.jsonl", "--json", pool=pool).stdout)["engines"]
    assert engine["offloadHitRatio"] == engine["cacheHitRatio"] == pytest.approx(1 / 12, rel=0.01)
    table = run("--trace", tmp_path / "trace.jsonl", pool=pool).stdout
    assert "CPU" in table and table.count(" 8%") == 2 and "…" not in table


def test_json_has_the_flags_values_and_the_capacity(run):
    result = run("--json", "--capacity", "--policy", "kv-cost", "--ttft", "6s", "--seed", 3, "--requests", 20, *SLOW)
    found = json.loads(result.stdout)

    assert (found["formatVersion"], found["policy"], found["seed"]) == (1, "kv-cost", 3)
    assert found["summary"]["objectives"]["ttft"] == "6s"
    assert found["capacityPerSecond"] == pytest.approx(found["summary"]["requests"] / 600, rel=0.1)
    assert found["handoffShare"] == 1
    assert all(engine["meanKvUsage"] <= engine["peakKvUsage"] for engine in found["engines"])
    assert found["warnings"][0] in result.stderr


def test_an_autoscaled_pool_shows_its_decisions_and_a_plot(run, tmp_path):
    load = ["--rate", 10, "--requests", 600, "--input-tokens", 16_000, "--startup-time", "5s"]
    result = run(*load, "--json", "--plot", tmp_path / "run.svg", pool=POOL + "  autoscaling: {maxReplicas: 8}\n")
    found = json.loads(result.stdout)

    assert found["decisions"]
    assert len(found["engines"]) > 3
    assert "<svg" in (tmp_path / "run.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "fastest"], "round-robin"),
        (["--profile", "nothing"], "h200-llama-8b"),
        (["--startup-time", "5"], "--startup-time"),
        (["--plot", "run.doc"], ".svg"),
        (["--plot", "missing/run.svg"], "there is no folder missing"),
        (["--capacity", "--concurrency", "2"], "rate"),
        (["--capacity", "--ttft", "1ms", "--requests", "5", *SLOW], "at no rate"),
    ],
)
def test_a_mistake_is_named(run, arguments, message):
    result = run(*arguments)

    assert isinstance(result.exception, SystemExit)
    assert message in result.stderr
