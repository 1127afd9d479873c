"""Runs inside an engine's container, from a ConfigMap, so it may use only the standard library.

That container runs vLLM's image or the user's own, where neither Baton nor httpx can be counted on.

`drain` is the preStop hook. After SIGTERM vLLM refuses new requests, among them those that move a stream to another
engine, so the signal must wait until the engine is no longer needed. `health` is the probe of a multi-node engine.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

POLL_SECONDS = 0.25
QUIET_SECONDS = 3.0  # in which routers learn that the pod is terminating
IMPORT_SECONDS = 300.0  # a process with no SIGTERM handler by this age is taken to need none
# Blocks that are leased to a decode engine show only as KV usage.
WORK = re.compile(rb"^vllm:(?:num_requests_running|num_requests_waiting|kv_cache_usage_perc)(?:{.*})? (\S+)", re.M)
UNANSWERED = (OSError, http.client.HTTPException)


class Response(NamedTuple):
    status: int
    body: bytes


def get(host: str, port: int, path: str) -> Response:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return Response(response.status, response.read())


def addresses(name: str) -> set[str]:
    try:
        return {str(info[4][0]) for info in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)}
    except OSError:
        return set()


def alive(host: str, port: int) -> bool:
    """An engine that is too busy to answer in time is alive."""
    try:
        return get(host, port, "/health").status == 200
    except UNANSWERED as error:
        return isinstance(error, TimeoutError)


def is_healthy(port: int) -> bool:
    try:
        return get("127.0.0.1", port, "/health").status == 200
    except UNANSWERED:
        return False


def has_work(port: int) -> bool:
    try:
        page = get("127.0.0.1", port, "/metrics").body
    except UNANSWERED:
        return True
    return any(float(value) > 0 for value in WORK.findall(page))


def is_awaited(routers: str, pod_ip: str) -> bool:
    """Whether a router has chosen this engine for a request. One that is still being prefilled has not reached it."""
    name, _, port = routers.rpartition(":")
    for address in addresses(name):
        with contextlib.suppress(*UNANSWERED, ValueError, KeyError):
            engines = json.loads(get(address, int(port), "/engines").body)["engines"]
            if any(engine["in_flight"] for engine in engines if urlsplit(engine["url"]).hostname == pod_ip):
                return True
    return False


def would_miss_sigterm(pid: int) -> bool:
    """A container's first process gets only the signals that it handles, and vLLM handles none until it has imported.

    The kubelet sends SIGTERM once, so an engine that missed it would hold its GPUs for the whole grace period.
    """
    try:
        caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        started_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except (OSError, IndexError):
        return False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(started_ticks) / os.sysconf("SC_CLK_TCK")
    sigterm_bit = 1 << (signal.SIGTERM - 1)
    handles_sigterm = int(caught, 16) & sigterm_bit
    return age < IMPORT_SECONDS and not handles_sigterm


def wait_while(condition: Callable[[], bool], timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline and condition():
        time.sleep(POLL_SECONDS)


def drain(port: int, routers: str, pod_ip: str, timeout_seconds: float, quiet_seconds: float = QUIET_SECONDS) -> None:
    needed_at = time.monotonic()

    def may_be_needed() -> bool:
        nonlocal needed_at
        if not alive("127.0.0.1", port):
            return False
        if has_work(port) or is_awaited(routers, pod_ip):
            needed_at = time.monotonic()
        return time.monotonic() - needed_at < quiet_seconds

    wait_while(may_be_needed, timeout_seconds)


def outlast(leader: str, port: int, timeout_seconds: float) -> None:
    """A worker holds part of the model, so it stays for as long as its leader serves."""
    found = addresses(leader)
    wait_while(lambda: any(alive(address, port) for address in found), timeout_seconds)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["drain", "health"])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--service")
    parser.add_argument("--routers")
    parser.add_argument("--timeout", type=float)
    options = parser.parse_args()
    stateful_set, _, ordinal = os.environ["POD_NAME"].rpartition("-")
    rank = int(ordinal) % options.nodes

    if options.action == "health":
        return 0 if rank > 0 or is_healthy(options.port) else 1
    if rank:
        outlast(f"{stateful_set}-{int(ordinal) - rank}.{options.service}", options.port, options.timeout)
    else:
        drain(options.port, options.routers, os.environ["POD_IP"], options.timeout)
    wait_while(lambda: would_miss_sigterm(1), options.timeout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
