"""Slurm's jobs and steps, as a user on the login node sees them."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import httpx

from baton_core.documents import to_yaml

EXAMPLES = Path(__file__).parents[2] / "examples"
ADDRESSES = {"n1": "10.99.0.1", "n2": "10.99.0.2"}
OPEN_ROUTER = "--export=ALL,BATON_HOST=0.0.0.0"  # so that the tests reach it from the login node
_PATIENCE_SECONDS = 300


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def eventually(condition, explain=lambda: ""):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.25)
    return value


def command_lines():
    """Of every process on every node."""
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            lines.append(path.read_text(errors="replace").replace("\0", " "))
    return lines


def pool_processes():
    """Engines, their watchdogs and `srun`s, and routers."""
    return [line for line in command_lines() if re.search(r"--served-model-name|baton router", line)]


def write_pool(folder, manifest):
    path = folder / f"{manifest['metadata']['name']}.yaml"
    path.write_text(to_yaml(manifest))
    return path


class Job:
    def __init__(self, job_id, log):
        self.id = job_id
        self.log = log

    @classmethod
    def submit(cls, folder, *arguments):
        job_id = run("sbatch", "--parsable", *arguments, cwd=folder).strip()
        return cls(job_id, folder / f"slurm-{job_id}.out")

    @classmethod
    def allocate(cls, folder, *options):
        """An allocation that outlasts whatever a test runs in it, so that Slurm hides no step that is left behind."""
        done = subprocess.run(["salloc", "--no-shell", *options], capture_output=True, text=True, check=True)
        return cls(re.search(r"allocation (\d+)", done.stderr)[1], folder / "up.log")

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    @property
    def has_ended(self):
        return self.id not in run("squeue", "--noheader", "--format=%A").split()

    def wait_for(self, pattern, count=1):
        """The last match in its output, once there are this many."""

        def matches():
            has_ended = self.has_ended
            found = list(re.finditer(pattern, self.output))
            assert len(found) >= count or not (has_ended or "Error: " in self.output), self.output
            return found[count - 1 :]

        return eventually(matches, lambda: self.output)[-1]

    def wait_for_end(self):
        eventually(lambda: self.has_ended, lambda: self.output)

    def steps(self):
        """The id and node of each step, by its name without the port."""
        rows = run("squeue", "--steps", "--noheader", f"--jobs={self.id}", "--format=%j %i %N").splitlines()
        steps = {name.partition(":")[0]: (step_id, node) for name, step_id, node in map(str.split, rows)}
        return {name: step for name, step in steps.items() if name != "batch"}


def complete(url, model="m", **fields):
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 4, **fields}
    return httpx.post(f"{url}/v1/completions", json=body, timeout=_PATIENCE_SECONDS, trust_env=False)


@contextlib.contextmanager
def stream_under_way(url, tokens):
    """A reply that has begun. On leaving the block, it must run to its end."""
    body = {"model": "m", "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=_PATIENCE_SECONDS, trust_env=False) as reply:
        events = (line for line in reply.iter_lines() if line.startswith("data:"))
        next(events)
        yield reply
        *_, last, done = events
    assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]"), last


def engine_states(admin_url):
    engines = httpx.get(f"{admin_url}/engines", timeout=60, trust_env=False).json()["engines"]
    return {engine["name"]: engine["state"] for engine in engines}
