"""The start-up check of images/engine. e2e/engines/test_engine_image.py tries it on the real NIXL and UCX."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from baton_core.vllm import launch, logs

IMAGE = Path(__file__).parents[1] / "images/engine"
NIXL = ["--kv-transfer-config", '{"kv_connector":"NixlConnector"}']
DEEPEP = ["--all2all-backend=deepep_low_latency"]


@pytest.fixture
def vllm(tmp_path):
    """Runs the check as the image lays it out, with `tmp_path` for the Python packages."""
    for directory in ("front", "real"):
        (tmp_path / directory).mkdir()
    (tmp_path / "real/vllm").write_text('#!/bin/sh\nprintf "[%s]" "$@"\n')
    (tmp_path / "real/vllm").chmod(0o755)
    check = Path(shutil.copy(IMAGE / "check.py", tmp_path / "front/vllm"))
    check.chmod(0o755)

    def run(*args, **env):
        env |= {"PATH": f"{tmp_path}/front:{tmp_path}/real", "PYTHONPATH": str(tmp_path)}
        return subprocess.run([sys.executable, "-S", check, *args], env=env, capture_output=True, text=True)

    return run


def test_an_engine_that_needs_nothing_more_starts_with_its_own_arguments(vllm):
    assert vllm("serve", "a model", UCX_NET_DEVICES="eth0").stdout == "[serve][a model]"


def test_all_that_is_missing_is_named_in_the_line_that_baton_reports(vllm):
    done = vllm("serve", "m", *NIXL, *DEEPEP, UCX_NET_DEVICES="absent_0:1")
    assert (done.returncode, done.stdout) == (1, "")
    assert all(part in logs.cause(done.stderr) for part in ("NIXL:", "DeepEP:", "NVSHMEM:", "device absent_0:"))


def test_deepep_passes_once_it_and_nvshmem_are_installed(vllm, tmp_path):
    (tmp_path / "deep_ep.py").touch()
    (tmp_path / "nvidia/nvshmem/lib").mkdir(parents=True)
    (tmp_path / "nvidia/nvshmem/lib/libnvshmem_host.so.3").touch()
    assert vllm("serve", "m", *DEEPEP).returncode == 0


def test_a_ucx_that_does_not_load_is_named(vllm, tmp_path):
    (tmp_path / "nixl.py").touch()
    (tmp_path / "nixl_cu12.libs").mkdir()
    (tmp_path / "nixl_cu12.libs/libucp-1234.so.0").touch()
    assert "lacks UCX:" in vllm("serve", "m", *NIXL).stderr


@pytest.mark.parametrize(("version", "old"), [((1, 9), True), ((1, 18), True), ((1, 19), False), ((2, 0), False)])
def test_an_old_ucx_is_named(version, old):
    missing = runpy.run_path(IMAGE / "check.py")["missing"]
    missing.__globals__["ucx_version"] = lambda: version
    assert any("UCX 1.19 or later" in line for line in missing(" ".join(NIXL), "")) == old


def test_the_build_demands_everything(vllm):
    assert all(part in vllm("--check-image").stderr for part in ("NIXL:", "DeepEP:", "NVSHMEM:"))


def test_the_base_is_the_default_engine_image():
    assert f"BASE_IMAGE={launch.DEFAULT_IMAGES['GPU']}\n" in (IMAGE / "Containerfile").read_text()
