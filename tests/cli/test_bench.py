import asyncio
import csv
import json
import os
import signal
import sys

import pytest
from click.testing import CliRunner

from baton.main import main
from baton_lab.engine.server import SimulatedServer

SMALL = ["--requests", "4", "--input-tokens", "32", "--output-tokens", "4"]


@pytest.fixture
async def server():
    async with SimulatedServer(None, api_key="s3cret", max_length=100) as server:
        yield server


@pytest.fixture
def start(tmp_path):
    async def start(*arguments):
        return await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "baton", "bench", "-o", tmp_path, *arguments],
            env=os.environ | {"BATON_API_KEY": "s3cret"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )

    return start


async def test_it_compares_endpoints_over_concurrencies_and_rounds(server, start, tmp_path):
    urls = [server.url, f"{server.url}/v1/chat/completions"]
    process = await start(
        *urls, *SMALL, "--compare", "--concurrency", "1,2", "--rounds", "2", "--warmup", "1", "--json"
    )
    output, progress = await process.communicate()
    assert process.returncode == 0, progress
    results = json.loads(output)
    assert results == json.loads((tmp_path / "results.json").read_text()) | {"createdAt": results["createdAt"]}
    assert (results["formatVersion"], results["model"], results["complete"]) == (1, "sim", True)
    assert [(point["deployment"]["url"], point["workload"]["concurrency"]) for point in results["points"]] == [
        (url, users) for url in urls for users in (1, 2)
    ]
    assert len(list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))) == 32
    assert [request.path for request in server.received] == ["/v1/completions"] * 17 + ["/v1/chat/completions"] * 17
    assert not any(
        b"s3cret" in text for text in [output, progress, *map(type(tmp_path).read_bytes, tmp_path.iterdir())]
    )


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--fail-on-error"], 1)])
async def test_a_failed_request_fails_the_command_when_asked(server, start, flags, code):
    process = await start(server.url, *SMALL, "--concurrency", "1", "--turns", "2", *flags)
    output, _ = await process.communicate()
    assert process.returncode == code
    assert b"2 failed: HTTP 400" in output


async def test_ctrl_c_keeps_what_was_measured(server, start, tmp_path):
    process = await start(server.url, *SMALL, "--concurrency", "1", "--requests", "20000")
    while len(server.received) < 3 and process.returncode is None:
        await asyncio.sleep(0.01)
    process.send_signal(signal.SIGINT)
    await process.communicate()
    results = json.loads((tmp_path / "results.json").read_text())
    assert (process.returncode, results["complete"]) == (130, False)
    assert results["points"][0]["summary"]["requests"] >= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "already holds results"),
        (["--rate", "1", "--concurrency", "2"], "not both"),
        (["--concurrency", "1.5"], "whole numbers"),
        (["--extra", "[]"], "JSON object"),
        (["--workload", "agnet"], "not chat, agent, coding-agent or a file"),
        (["--workload", os.devnull], "is empty"),
        (["--ttft", "3"], "number and a unit"),
        (["--timeout", "0s"], "above zero"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(tmp_path, arguments, message):
    (tmp_path / "results.json").write_text("earlier")
    result = CliRunner().invoke(main, ["bench", "http://127.0.0.1:1", "-o", str(tmp_path), *arguments])
    assert result.exit_code
    assert message in result.stderr
    assert (tmp_path / "results.json").read_text() == "earlier"
