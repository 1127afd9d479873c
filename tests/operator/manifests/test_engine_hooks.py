"""The hooks that run in an engine's container, against a simulated engine."""

import asyncio
import subprocess
import sys

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton_lab.engine.server import SimulatedServer
from baton_operator.manifests import engine_hooks

POD_IP = "10.0.0.7"
QUIET_SECONDS = 0.03


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(engine_hooks, "POLL_SECONDS", 0.005)


@pytest.fixture
async def router():
    async def engines(_):
        others = {"url": "http://10.0.0.70:8200", "in_flight": 5}
        return web.json_response({"engines": [others, {"url": f"http://{POD_IP}:8200", "in_flight": server.in_flight}]})

    app = web.Application()
    app.router.add_get("/engines", engines)
    async with TestServer(app) as server:
        server.in_flight = 0
        yield server


def drain(engine, router, timeout_seconds=100):
    arguments = engine.port, f"127.0.0.1:{router.port}", POD_IP, timeout_seconds, QUIET_SECONDS
    return asyncio.create_task(asyncio.to_thread(engine_hooks.drain, *arguments))


async def still_waits(hook):
    done, _ = await asyncio.wait([hook], timeout=10 * QUIET_SECONDS)
    return not done


async def complete(engine, **request):
    async with httpx.AsyncClient() as client:
        reply = await client.post(
            f"{engine.url}/v1/completions", json={"prompt": "a b " * 40, "max_tokens": 1, **request}
        )
    return reply.json()


async def test_a_prefill_engine_waits_for_its_lease_to_be_claimed(router):
    async with SimulatedServer("prefill") as prefill, SimulatedServer("decode") as decode:
        reply = await complete(prefill, kv_transfer_params={"do_remote_decode": True})
        hook = drain(prefill, router)
        assert await still_waits(hook)
        await complete(decode, kv_transfer_params=reply["kv_transfer_params"])
        await hook


async def test_an_idle_decode_engine_waits_for_a_request_that_is_still_being_prefilled(router):
    async with SimulatedServer("decode") as decode:
        router.in_flight = 1
        hook = drain(decode, router)
        assert await still_waits(hook)
        router.in_flight = 0
        await hook


async def test_the_wait_ends_at_the_timeout_or_when_the_engine_dies(router):
    async with SimulatedServer("decode") as decode:
        router.in_flight = 1
        await asyncio.wait_for(drain(decode, router, timeout_seconds=0.05), 50)
        hook = drain(decode, router)
        await decode.kill()
        await asyncio.wait_for(hook, 50)


async def test_a_worker_outlasts_its_leader():
    async with SimulatedServer("decode") as leader:
        hook = asyncio.create_task(asyncio.to_thread(engine_hooks.outlast, "127.0.0.1", leader.port, 100))
        assert await still_waits(hook)
        await leader.kill()
        await asyncio.wait_for(hook, 50)


def test_a_young_process_would_miss_sigterm_until_it_handles_it(monkeypatch):
    script = "import signal; input(); signal.signal(signal.SIGTERM, print); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", script], **pipes) as process:
        assert engine_hooks.would_miss_sigterm(process.pid)
        with monkeypatch.context() as patch:
            patch.setattr(engine_hooks, "IMPORT_SECONDS", -1)
            assert not engine_hooks.would_miss_sigterm(process.pid)
        process.stdin.write(b"\n")
        process.stdout.readline()
        assert not engine_hooks.would_miss_sigterm(process.pid)
        process.stdin.write(b"\n")


async def test_only_a_leader_is_probed_and_the_script_needs_no_package():
    async def healthy(pod, port):
        command = ["-I", "-S", engine_hooks.__file__, "health", f"--port={port}", "--nodes=2"]
        probe = await asyncio.create_subprocess_exec(sys.executable, *command, env={"POD_NAME": pod})
        return await probe.wait() == 0

    async with SimulatedServer("decode") as leader:
        assert await healthy("p-decode-2", leader.port)
        await leader.kill()
        assert [await healthy(pod, leader.port) for pod in ("p-decode-2", "p-decode-3")] == [False, True]
