"""Baton works once it is installed, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from baton.runner.machine import Ports
from e2e.engines.conftest import ROOT

UV = Path(sys.executable).with_name("uv")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test", cwd=copy)
    return copy


@pytest.fixture(params=["wheel", "git"])
def baton(request, repository, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(UV, "build", "--python", sys.executable, "--out-dir", tmp_path, repository, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    run(UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(UV, "pip", "install", "--python", "venv", "--constraints", ROOT / "requirements/dev.txt", source, cwd=tmp_path)
    return tmp_path / "venv/bin/baton"


def test_the_installed_router_serves_a_request(baton, pool, tmp_path):
    assert "simulate" in run(baton, "--help", cwd=tmp_path)  # which imports every command

    ports = Ports()
    port = ports.take(2)
    engines = [word for name in ("prefill-0", "decode-0") for word in (f"--{name[:-2]}", pool.engines[name].url)]
    command = [baton, "router", *engines, "--port", str(port), "--admin-port", str(port + 1), "--disaggregate=always"]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def serve():
        assert router.poll() is None
        try:
            reply = client.post("/v1/completions", json=request)
        except httpx.ConnectError:
            return None
        return reply.json() if {"x-baton-prefill", "x-baton-decode"} <= reply.headers.keys() else None

    request = {"model": pool.model, "prompt": "One, two, three,", "max_tokens": 4, "min_tokens": 4}
    with client, subprocess.Popen(command, cwd=tmp_path) as router:
        try:
            assert pool.wait_for(serve, "the installed router", seconds=120)["usage"]["completion_tokens"] == 4
        finally:
            router.terminate()
            ports.release()


def test_the_wheel_holds_the_packages_data_files(repository, tmp_path):
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = run("git", "ls-files", "core", "router", "operator", "lab", "cli", cwd=repository).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert {name.partition("/")[2] for name in tracked} <= set(archive.namelist())
