import subprocess
import sys

from e2e.engines.conftest import ROOT


def test_up_shows_why_a_real_engine_cannot_start(vllm, tmp_path):
    manifest = (ROOT / "examples/cpu.yaml").read_text().replace("maxLength: 2048", "maxLength: 999999")
    (tmp_path / "pool.yaml").write_text(f"{manifest}  topology: Aggregated\n")
    options = ["--vllm", vllm, "--port", "0", "--log-dir", tmp_path]
    done = subprocess.run([sys.executable, "-m", "baton", "up", tmp_path / "pool.yaml", *options], capture_output=True)
    assert done.returncode == 1
    assert b"max_model_len (999999) is greater than" in done.stderr.splitlines()[-1]
