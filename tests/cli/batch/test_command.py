import asyncio
import json
import signal
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from baton.main import main
from baton_lab.engine.language import expected_reply
from baton_lab.engine.server import SimulatedServer

BODIES = {f"request-{number}": {"prompt": f"Question {number}", "max_tokens": 2} for number in range(200)}


@pytest.fixture
async def engine():
    async with SimulatedServer(None) as server:
        yield server


@pytest.fixture
def source(tmp_path):
    lines = (json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) for name, body in BODIES.items())
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    return tmp_path / "in.jsonl"


async def batch(*args):
    return await asyncio.to_thread(CliRunner().invoke, main, ["batch", *map(str, args)])


async def test_a_batch_that_is_interrupted_and_killed_resumes_with_nothing_lost_or_repeated(engine, source):
    output = source.with_name("out.jsonl")
    args = [source, "-o", output, "--url", engine.url, "--concurrency", "4"]
    for signal_number, status, requests in [(signal.SIGINT, 130, 30), (signal.SIGKILL, -signal.SIGKILL, 80)]:
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", "baton", "batch", *args)
        while len(engine.received) < requests:
            assert process.returncode is None
            await asyncio.sleep(0.001)
        process.send_signal(signal_number)
        assert await process.wait() == status

    finished = await batch(*args)
    assert finished.exit_code == 0
    assert "200 succeeded, 0 failed" in finished.stderr
    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert Counter((result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results) == {
        (name, expected_reply("/v1/completions", body).text): 1 for name, body in BODIES.items()
    }
    assert len(engine.received) <= len(BODIES) + 2 * 4


async def test_more_requests_can_be_in_flight_than_the_shell_allows_open_files(engine, source):
    args = [source, "-o", source.with_name("out.jsonl"), "--url", engine.url, "--concurrency=200", "--retries=0"]
    limited = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"]
    process = await asyncio.create_subprocess_exec(*limited, sys.executable, "-m", "baton", "batch", *args)
    assert await process.wait() == 0


async def test_bad_lines_and_failures_are_reported_and_fail_the_command(engine, source):
    source.write_text('{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": ""}}\n[red]oops\n')
    finished = await batch(source, "-o", source.with_name("out.jsonl"), "--url", engine.url)
    assert finished.exit_code == 1
    for message in ("in.jsonl:2: ", "0 succeeded, 1 failed", "--retry-failed", "Bad lines skipped: 1"):
        assert message in finished.stderr


@pytest.mark.parametrize(
    ("output", "more", "message"),
    [
        ("out.jsonl", [], "cannot connect to"),
        ("in.jsonl", [], "must not be the input"),
        ("missing/out.jsonl", [], "cannot write"),
        ("out.jsonl", ["--timeout", "60"], "not a duration"),
    ],
)
async def test_a_batch_that_cannot_run_says_why(engine, source, output, more, message):
    await engine.kill()
    finished = await batch(source, "-o", source.parent / output, "--url", engine.url, *more)
    assert finished.exit_code != 0
    assert message in finished.stderr
