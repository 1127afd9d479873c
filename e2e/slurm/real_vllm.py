"""Real vLLM in two job steps. It takes minutes and every CPU, so it runs only when it is named:

e2e/engines/install.sh && e2e/slurm/run.sh -s e2e/slurm/real_vllm.py
"""

import json

import httpx

from baton_core.prometheus import total
from e2e.engines.conftest import vllm  # noqa: F401
from e2e.engines.device import small_pool
from e2e.slurm.jobs import ADDRESSES, EXAMPLES, OPEN_ROUTER, Job, complete, eventually, pool_processes, run, write_pool

PROMPT = "Runners in a relay race pass a baton. " * 20 + "The capital of France is"


def test_kv_moves_between_two_nodes(vllm, tmp_path):  # noqa: F811
    manifest = small_pool()
    model = manifest["spec"]["model"]["name"]
    script = [EXAMPLES / "serve.sbatch", write_pool(tmp_path, manifest), "--vllm", vllm]
    job = Job.submit(tmp_path, "--gpus-per-node=1", OPEN_ROUTER, *script)
    job.wait_for("To stop")
    prefill_url = job.wait_for(r"prefill-0 is ready at (\S+)")[1]
    decode_url = job.wait_for(r"decode-0 is ready at (\S+)")[1]
    assert [httpx.URL(url).host for url in (prefill_url, decode_url)] == list(ADDRESSES.values())
    assert complete(decode_url, model).status_code == 401

    def pulled():
        page = httpx.get(f"{decode_url}/metrics", timeout=60, trust_env=False).content
        tokens = total(page, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        return total(page, "vllm:nixl_bytes_transferred_sum"), tokens

    bytes_before, tokens_before = pulled()
    reply = complete("http://n1:8000", model, prompt=PROMPT, temperature=0)
    assert reply.headers["x-baton-prefill"] == "prefill-0"
    assert "Paris" in reply.json()["choices"][0]["text"]
    eventually(lambda: pulled()[0] > bytes_before and pulled()[1] > tokens_before)
    bytes_after, tokens_after = pulled()
    print(f"\n{job.output}\nMoved {tokens_after - tokens_before:.0f} tokens, {bytes_after - bytes_before:,.0f} bytes")

    inside = ["srun", f"--jobid={job.id}", "--overlap", "--gres=none", "-N1", "-n1", "-w", "n1"]
    findings = json.loads(run(*inside, "baton", "doctor", "--json", "http://127.0.0.1:9000"))["findings"]
    print(*findings, sep="\n")
    assert {"side channel", "transfer"} <= {each["check"] for each in findings if each["outcome"] == "passed"}

    run("scancel", "--batch", "--signal=TERM", job.id)
    job.wait_for_end()
    eventually(lambda: not pool_processes(), pool_processes)
