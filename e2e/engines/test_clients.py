"""Other people's clients work unchanged through the router, on real vLLM."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from e2e.engines.scripted_pool import hermes_call

pytest_plugins = ["e2e.engines.agent_pool"]

HERE = Path(__file__).parent
NOTHING_LEAVES_THE_MACHINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
QUESTION = "The capital of Spain is Madrid. The capital of {{country}} is"
TASKS = {
    "pick": {
        "output_type": "multiple_choice",  # scored by log-likelihood
        "doc_to_choice": list(CAPITALS.values()),
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4},
        "filter_list": [{"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def python():
    return subprocess.check_output([HERE / "install_clients.sh"], text=True).strip()


@pytest.fixture
def run_client(python, tmp_path):
    """Runs the clients' Python with an empty home, and with none of our keys, proxies or settings."""

    def run(*args, **variables):
        env = {"HOME": str(tmp_path), "PATH": os.defpath, "OPENAI_API_KEY": "none"}
        env |= NOTHING_LEAVES_THE_MACHINE | variables
        done = subprocess.run([python, "-P", *args], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def lm_eval(run_client, tmp_path):
    """Runs both TASKS from a local file, and returns their scores."""
    rows = [json.dumps({"country": country, "capital": capital}) for country, capital in CAPITALS.items()]
    (tmp_path / "capitals.jsonl").write_text("\n".join(rows))
    dataset = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}},
        "test_split": "test",
        "doc_to_text": QUESTION,
        "doc_to_target": "capital",
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **dataset, **task}))

    def run(pool, model_args, *options):
        run_client(
            *("-m", "lm_eval", "--model", "local-completions", "--tasks", "pick.yaml,write.yaml"),
            *("--model_args", f"model={pool.model},base_url={pool.url}/v1/completions,max_retries=1,{model_args}"),
            *("--output_path", "results", *options),
        )
        (report,) = tmp_path.glob("results/*/results_*.json")
        results = json.loads(report.read_text())["results"]
        return {"pick": results["pick"]["acc,none"], "write": results["write"]["exact_match,none"]}

    return run


def transfers(pool):
    return sum(engine.metric("nixl_bytes_transferred_count") for engine in pool.engines.values())


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_agents_sdk_runs_a_tool_loop(agent_pool, run_client, api):
    calls = hermes_call("weather", city="Oslo") + hermes_call("weather", city="Zürich")
    agent_pool.say(f"<think>I need both.</think>{calls}", after_tool=["<think>-3 is less.</think>Oslo is colder."])
    before = transfers(agent_pool)

    output = run_client(HERE / "weather_agent.py", agent_pool.model, api, OPENAI_BASE_URL=f"{agent_pool.url}/v1")

    run = {"tool results": ["-3 °C", "4 °C"], "answer": "Oslo is colder.", "requests": 2}
    assert json.loads(output) == {"whole": run, "streamed": run}
    agent_pool.wait_for(lambda: transfers(agent_pool) == before + 4, "a KV transfer for each request", seconds=30)


def test_lm_eval_scores_a_real_model(pool, vllm, lm_eval):
    tokenizer = next(vllm.parents[2].glob("hf/hub/*SmolLM2*/snapshots/*"))
    scores = lm_eval(pool, f"tokenizer_backend=huggingface,tokenizer={tokenizer}", "--batch_size", "2")
    assert scores == {"pick": 1, "write": 1}


def test_lm_eval_uses_the_pools_tokenizer(agent_pool, lm_eval):
    agent_pool.say(*(f"{QUESTION.replace('{{country}}', country)} {city}." for country, city in CAPITALS.items()))
    scores = lm_eval(agent_pool, "tokenizer_backend=remote")
    assert scores["write"] == 1  # the script does not steer log-likelihoods, so "pick" scores by chance
