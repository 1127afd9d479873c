"""The example sweep, through `sbatch`, on simulated engines."""

import json
import shutil

from baton_core.documents import read_document, to_yaml
from e2e.slurm.jobs import EXAMPLES, Job, eventually, pool_processes, run


def test_the_example_sweep_resumes_after_a_cancellation(simulated_vllm, tmp_path):
    shutil.copytree(EXAMPLES / "sweep", tmp_path, dirs_exist_ok=True)
    sweep = read_document(tmp_path / "sweep.yaml")
    for part in sweep["grid"]:  # each of its pools, under one light load
        part["workload"] = {"inputTokens": 1000, "concurrency": 4, "requests": 4}
    (tmp_path / "sweep.yaml").write_text(to_yaml(sweep))
    submission = ["--nodes=2", "--gpus-per-node=2", "sweep.sbatch", "sweep.yaml"]

    def results():
        return json.loads((tmp_path / "sweep-results/results.json").read_text())

    first = Job.submit(tmp_path, *submission)
    first.wait_for(r"\[2/4\]")
    run("scancel", first.id)
    first.wait_for_end()
    eventually(lambda: not pool_processes(), pool_processes)
    kept = [point for point in results()["points"] if not point["error"]]
    assert kept and not results()["complete"]

    second = Job.submit(tmp_path, *submission)
    second.wait_for_end()
    assert f"Resuming: {len(kept)} of 4 points" in second.output and "[1/4]" not in second.output
    assert "ExitCode=0:0" in run("scontrol", "show", "job", second.id), second.output
    points = results()["points"]
    assert points[: len(kept)] == kept
    assert [(point["gpus"], point["summary"]["requests"], point["summary"]["failed"]) for point in points] == [
        (4, 4, 0)
    ] * 4
    for point in points:
        logs = (tmp_path / "sweep-results" / point["folder"] / "logs").glob("*-[0-9].log")
        places = {log.read_text().rpartition(": serve")[0].splitlines()[-1] for log in logs}
        assert places == {f"on {node} with GPUs {gpu}" for node in ("n1", "n2") for gpu in (0, 1)}
