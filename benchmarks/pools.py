"""The operator's cost at 10 and at 100 pools, on a real API server. No pod is scheduled.

e2e/cluster/cluster.sh up
e2e/cluster/cluster.sh exec .venv/bin/python -m benchmarks.pools
e2e/cluster/cluster.sh down
"""

import asyncio
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import click

from baton_core.documents import read_document
from baton_core.pool import names
from baton_operator.cluster import ApiError, Cluster, connect
from baton_operator.kinds import CHILDREN, Object
from baton_operator.reconcile import AT_REST_SECONDS

CRD = next((Path(__file__).parents[1] / "crds").glob("*.yaml"))
NOWHERE = {"nodeSelector": {"baton.test/node": "none"}}
SPEC = {"model": {"name": "m"}, "engine": NOWHERE, "router": NOWHERE}
QUIET_SECONDS = 10
REQUESTS = re.compile(r'^apiserver_request_total{.*resource="(\w+)".*subresource="(\w*)",verb="(\w+)".*} (\S+)', re.M)


class Usage(NamedTuple):
    cpu_seconds: float
    peak_mib: float


def usage(pid: int) -> Usage:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak_kib = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return Usage(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak_kib) / 1024)


async def requests(cluster: Cluster) -> Counter[str]:
    """Reads and writes of pools and their children, as the API server counts them, from any client."""
    plurals = {plural for _, plural in CHILDREN.values()}
    counts: Counter[str] = Counter()
    for resource, subresource, verb, count in REQUESTS.findall((await cluster.request("GET", "/metrics")).decode()):
        if verb != "WATCH" and (resource == names.PLURAL or (resource in plurals and not subresource)):
            counts["reads" if verb in ("GET", "LIST") else f"{verb} {resource}"] += int(float(count))
    return counts


def converged(pool: Object) -> bool:
    """Its status reports all three of its pods as unschedulable."""
    return any("and 2 more: Unschedulable" in each["message"] for each in pool.get("status", {}).get("conditions", []))


async def add_pools(cluster: Cluster, namespace: str, numbers: range) -> None:
    for number in numbers:
        metadata = {"namespace": namespace, "name": f"pool{number}"}
        await cluster.create(
            {"apiVersion": "baton.dev/v1alpha1", "kind": names.KIND, "metadata": metadata, "spec": SPEC}
        )
    async with asyncio.timeout(900):
        while not all(map(converged, await cluster.list(names.KIND, namespace))):
            await asyncio.sleep(max(0.25, len(numbers) / 100))


async def last_write(cluster: Cluster) -> float:
    """The time after which nothing was written for a while. Writes that never end give a TimeoutError."""
    written_at = time.monotonic()
    seen = await requests(cluster)
    async with asyncio.timeout(AT_REST_SECONDS):
        while time.monotonic() < written_at + QUIET_SECONDS:
            await asyncio.sleep(1)
            before = seen
            seen = await requests(cluster)
            if (seen - before).keys() - {"reads"}:
                written_at = time.monotonic()
    return written_at


async def measure(cluster: Cluster, pools: int) -> str:
    namespace = f"pools-{pools}"
    await cluster.request("POST", "/api/v1/namespaces", body={"metadata": {"name": namespace}})
    command = ["-m", "baton", "operator", "--image=baton", f"--namespace={namespace}", "--log-level=error"]
    operator = await asyncio.create_subprocess_exec(sys.executable, *command)
    try:
        await add_pools(cluster, namespace, range(-1, 0))  # so that the operator's own start is not counted
        await cluster.delete({"kind": names.KIND, "metadata": {"namespace": namespace, "name": "pool-1"}})
        # Kubernetes takes up to half a minute to start collecting a new kind's children, which would count as writes.
        while await cluster.list("StatefulSet", namespace):
            await asyncio.sleep(1)
        started = usage(operator.pid)
        began = time.monotonic()
        await add_pools(cluster, namespace, range(pools))
        seconds = await last_write(cluster) - began
        busy = usage(operator.pid)

        before = await requests(cluster)
        idle = usage(operator.pid)
        rest_seconds = AT_REST_SECONDS + 5  # every pool is reconciled once
        await asyncio.sleep(rest_seconds)
        at_rest = await requests(cluster) - before
        rested = usage(operator.pid)
    finally:
        operator.terminate()
        await operator.wait()
        await cluster.request("DELETE", f"/api/v1/namespaces/{namespace}")
    reads = at_rest.pop("reads", 0)
    writes = ", ".join(f"{count} {what}" for what, count in at_rest.items()) or "0"
    return (
        f"| {pools} | {seconds:.1f} s | {busy.cpu_seconds - started.cpu_seconds:.1f} s | {rested.peak_mib:.0f} MiB "
        f"| {(rested.cpu_seconds - idle.cpu_seconds) / rest_seconds:.3f} | {reads / rest_seconds:.1f} | {writes} |"
    )


async def run(sizes: tuple[int, ...]) -> None:
    async with connect() as cluster:
        await cluster.apply(read_document(CRD))
        while True:
            try:
                await cluster.list(names.KIND, None)
                break
            except ApiError:
                await asyncio.sleep(0.5)
        print("| Pools | To converge | CPU for that | Peak memory | Cores at rest | Reads a second | Writes |")
        print("|---|---|---|---|---|---|---|")
        for pools in sizes:
            print(await measure(cluster, pools), flush=True)


@click.command(help=__doc__)
@click.option("--pools", "sizes", type=click.IntRange(1), multiple=True, default=(10, 100))
def main(sizes: tuple[int, ...]) -> None:
    if "TEST_CLUSTER_NODE" not in os.environ:
        raise click.UsageError("run this under `e2e/cluster/cluster.sh exec`: it would load any other cluster heavily")
    asyncio.run(run(sizes))


if __name__ == "__main__":
    main()
