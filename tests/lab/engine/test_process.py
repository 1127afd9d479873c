import asyncio
import os
import sys

import httpx
import pytest
from click.testing import CliRunner

from baton.main import main
from baton.runner.machine import Ports
from baton_core.pool.spec import PoolSpec
from baton_core.vllm import launch
from baton_lab.engine.process import build_server, read_args
from baton_lab.timing import load_profile
from tests.lab.engine.contract import COMPLETIONS, Client, choices
from tests.lab.engine.test_handoff import BODY


def launched(role, **spec):
    spec = PoolSpec.model_validate({"model": {"name": "sim"}} | spec)
    location = launch.Location("127.0.0.1", "127.0.0.1", port=0, side_channel_port=0)
    args = [*launch.engine_args(spec, role, location), "--port", "0"]
    return args, {variable.name: variable.value for variable in launch.engine_env(spec, role, location)}


def settings_of(role, **spec):
    (model, *args), env = launched(role, **spec)
    return build_server(model, read_args(args), env, load_profile()).settings


def test_it_is_set_up_by_the_arguments_that_a_pool_gives_vllm():
    model = {"name": "org/model", "servedName": "chat", "maxLength": 4096, "adapters": [{"name": "sql", "path": "a/b"}]}
    args = ["--no_enable_prefix_caching", "--unheard-of", "7", "-O3"]
    found = settings_of("prefill", model=model, prefill={"dataParallel": 2, "maxSequences": 8, "args": args})

    assert (found.role, found.model, found.adapters, found.max_length) == ("prefill", "chat", ("sql",), 4096)
    assert (found.ranks, found.profile.max_sequences, found.prefix_caching) == (2, 8, False)
    assert settings_of("decode", topology="Aggregated").role is None


@pytest.mark.parametrize(("topology", "role"), [("Disaggregated", "decode"), ("Aggregated", None)])
def test_it_has_the_tier_and_the_workers_that_a_pool_asks_for(topology, role):
    decode = {"dataParallel": 2, "tensorParallel": 4}
    found = settings_of("decode", topology=topology, engine={"kvOffload": {"memory": "8Gi"}}, decode=decode)

    assert (found.role, found.offload_bytes, found.workers) == (role, 4 << 30, 4)


def test_roles_share_a_revision_that_changes_with_the_weights():
    assert settings_of("prefill").revision == settings_of("decode").revision
    assert settings_of("decode").revision != settings_of("decode", model={"name": "sim", "revision": "v2"}).revision


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["--fault", "start"], 1, "failed to start"),
        (["--max-model-len", "long"], 1, "--max-model-len: 'long' is not a number"),
        (["--kv-transfer-config", "{"], 1, "--kv-transfer-config: must be a JSON object"),
        (["--kv-transfer-config", '{"kv_connector": "MultiConnector"}'], 1, "MultiConnector needs connectors"),
        (["--kv-transfer-config", '{"kv_connector": "OffloadingConnector"}'], 1, "needs cpu_bytes_to_use"),
        (["--profile", "h9000"], 1, "neither a file nor a built-in profile"),
        (["--step-time", "5"], 2, "not a duration"),
    ],
)
def test_an_engine_that_cannot_start_says_why(args, status, message):
    result = CliRunner().invoke(main, ["simulated-engine", "sim", *args])

    assert result.exit_code == status
    assert message in result.output


async def test_a_process_pulls_from_another_and_finishes_its_stream_after_sigterm(start, request):
    prefill = await start("prefill", revision=settings_of("prefill").revision)
    args, env = launched("decode")
    ports = Ports()  # which no other process takes once the engine has exited
    request.addfinalizer(ports.release)
    command = [sys.executable, "-m", "baton", "simulated-engine", *args, "--port", str(ports.take())]
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | env, stderr=asyncio.subprocess.PIPE)
    try:
        decode = Client((await process.stderr.readline()).decode().split()[-1], "sim")
        async with decode.http:
            step = BODY | {"max_tokens": 100, "kv_transfer_params": await prefill.prefill(COMPLETIONS, **BODY)}
            events = asyncio.create_task(decode.stream(COMPLETIONS, **step))
            while not await decode.metric("generation_tokens_total"):
                await asyncio.sleep(0.01)
            process.terminate()

            assert choices(await events)[-1]["finish_reason"] == "length"
            assert await process.wait() == 0
            with pytest.raises(httpx.TransportError):
                await decode.page()
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()
    assert prefill.server.held_blocks == 0
