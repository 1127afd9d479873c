"""Peak memory of a batch of a million lines, against a small one: `python -m benchmarks.batch_memory`.

Each size runs twice, in fresh processes: killed half-way, then resumed. The pool is an httpx transport that answers
at once, so everything but the sockets is what `baton batch` runs.
"""

import asyncio
import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import click
import httpx

from baton.api.connection import Connection, ConnectionSettings
from baton.batch.run import run_batch

SMALL_LINES = 50_000
REPLY = json.dumps({"choices": [{"index": 0, "text": "word " * 40, "finish_reason": "length"}]}).encode()


def write_requests(path: Path, lines: int) -> None:
    with path.open("w") as file:
        for number in range(lines):
            body = {"prompt": f"Question {number}: " + "word " * 40, "max_tokens": 40}
            print(json.dumps({"custom_id": f"request-{number}", "url": "/v1/completions", "body": body}), file=file)


def run(source: Path, output: Path, peak_file: Path, die_after: int | None) -> None:
    answered = 0

    def record_peak() -> None:
        # Unlike getrusage's figure, this one does not start from the parent's.
        peak_file.write_text(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    async def answer(request: httpx.Request) -> httpx.Response:
        nonlocal answered
        await asyncio.sleep(0)  # Lets every other worker start a request, as a real wait would.
        answered += 1
        if answered == die_after:
            record_peak()
            os.kill(os.getpid(), signal.SIGKILL)
        return httpx.Response(200, content=REPLY)

    connection = Connection("http://127.0.0.1", ConnectionSettings(transport=httpx.MockTransport(answer)))
    asyncio.run(run_batch(source, output, connection, retry_failed=False, report=print))
    record_peak()


def peak_mib(folder: Path, die_after: int | None) -> float:
    files = (folder / "in.jsonl", folder / "out.jsonl", folder / "peak")
    process = multiprocessing.get_context("spawn").Process(target=run, args=(*files, die_after))
    process.start()
    process.join()
    if process.exitcode != (-signal.SIGKILL if die_after else 0):
        raise click.ClickException(f"the batch ended with status {process.exitcode}")
    return int((folder / "peak").read_text()) / 1024


def measure(lines: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_requests(folder / "in.jsonl", lines)
        killed, resumed = peak_mib(folder, lines // 2), peak_mib(folder, None)
        with (folder / "out.jsonl").open() as file:
            ids = [json.loads(line)["custom_id"] for line in file]
    distinct = len(set(ids))
    click.echo(f"| {lines:,} | {killed:.1f} MiB | {resumed:.1f} MiB | {lines - distinct} | {len(ids) - distinct} |")
    return max(killed, resumed)


@click.command(help=__doc__)
@click.option("--lines", default=1_000_000, type=click.IntRange(SMALL_LINES), show_default=True)
def main(lines: int) -> None:
    click.echo("| Lines | Peak until killed | Peak when resumed | Lost | Repeated |\n|---|---|---|---|---|")
    small, large = measure(SMALL_LINES), measure(lines)
    click.echo(f"\n{lines / SMALL_LINES:g} times the lines took {large / small:.2f} times the memory.")


if __name__ == "__main__":
    main()
