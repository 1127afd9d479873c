"""`baton bench` against real vLLM, whose tokenizer and prefix cache judge the prompts."""

import csv
import subprocess
import sys

WORKLOAD = ["--concurrency", "1", "--requests", "2", "--input-tokens", "96", "--prefix-tokens", "64"]


def bench(url, folder, *flags):
    command = [sys.executable, "-m", "baton", "bench", url, *WORKLOAD, "--output-tokens", "6", *flags]
    subprocess.run([*command, "--fail-on-error", "-o", folder], check=True)
    return list(csv.DictReader((folder / "requests.csv").read_text().splitlines()))


def test_an_engine_counts_the_workloads_lengths_and_shared_prefix(pool, tmp_path):
    rows = bench(pool.engines["decode-0"].url, tmp_path, "--model", pool.model)
    counts = [(row["input_tokens"], row["cached_tokens"], row["output_tokens"]) for row in rows]
    assert counts == [("96", "0", "6"), ("96", "64", "6")]


def test_a_chat_through_the_router_is_timed_and_names_its_engines(pool, tmp_path):
    for row in bench(pool.url, tmp_path, "--api", "chat"):
        assert (row["prefill"], row["output_tokens"]) == ("prefill-0", "6")
        assert 0 < float(row["ttft_seconds"]) <= float(row["e2e_seconds"])
        assert int(row["input_tokens"]) > 96  # with the chat template's
