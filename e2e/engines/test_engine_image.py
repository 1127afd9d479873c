import subprocess

from e2e.engines.conftest import ROOT


def test_the_start_up_check_accepts_the_real_nixl_and_its_ucx(vllm):
    check = [vllm.with_name("python"), ROOT / "images/engine/check.py", "--check-image"]
    lacking = subprocess.run(check, env={"PATH": vllm.parent}, capture_output=True, text=True).stderr
    assert [part.partition(":")[0] for part in lacking.partition(" lacks ")[2].split("; ")] == ["DeepEP", "NVSHMEM"]
