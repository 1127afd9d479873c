"""Takes a snapshot of a pool on Kubernetes, from its pods and their metrics pages."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import httpx

from baton_core.demand import Demand, read_demand
from baton_core.metrics import Sample, read_samples
from baton_core.names import ADMIN_PORT, ENGINE_PORTS, ROLE_LABEL, ROLES, ROUTES_LABEL, Role
from baton_core.pods import is_leader, nodes, ordinal
from baton_operator.autoscaling.snapshot import EngineView, Snapshot, State

Pod = Mapping[str, Any]
Fetch = Callable[[str, int], Awaitable[bytes]]  # the metrics page at an address and port; empty if there is none

_TIMEOUT_SECONDS = 3.0


async def fetch_metrics(host: str, port: int) -> bytes:
    try:
        # Plain HTTP only: `verify` is off because loading certificates would cost more than the request.
        async with asyncio.timeout(_TIMEOUT_SECONDS), httpx.AsyncClient(verify=False, trust_env=False) as client:
            response = await client.get(httpx.URL(scheme="http", host=host, port=port, path="/metrics"))
    except (httpx.HTTPError, TimeoutError):
        return b""
    return response.content if response.is_success else b""


async def take_snapshot(pods: Sequence[Pod], replicas: Mapping[Role, int] | None, now: float, fetch: Fetch) -> Snapshot:
    """`replicas` is the size that the autoscaler has set, if it has set one."""
    groups: dict[tuple[Role, int], list[Pod]] = defaultdict(list)
    for pod in pods:
        role = pod["metadata"].get("labels", {}).get(ROLE_LABEL)
        if role in ROLES:
            groups[role, ordinal(pod) // nodes(pod)].append(pod)

    async def view(role: Role, index: int, group: list[Pod]) -> EngineView:
        first = min(group, key=ordinal)
        answers = is_leader(first) and _answers(first)
        surplus = index >= replicas[role] if replicas else _terminating(first)
        state: State = "draining" if surplus else "ready" if answers and not _terminating(first) else "starting"
        samples = _samples(await fetch(first["status"]["podIP"], ENGINE_PORTS[role])) if answers else ()
        return EngineView(first["metadata"]["uid"], role, state, samples)

    routers, engines = await asyncio.gather(
        read_routers(pods, fetch), asyncio.gather(*(view(*key, group) for key, group in groups.items()))
    )
    return Snapshot(now, routers, tuple(engines))


async def read_routers(pods: Sequence[Pod], fetch: Fetch) -> dict[str, Demand | None]:
    """The demand on each router that takes requests, whether it has a pod of its own or is a sidecar."""
    routers = [pod for pod in pods if pod["metadata"].get("labels", {}).get(ROUTES_LABEL) == "true"]
    routers = [pod for pod in routers if _answers(pod) and not _terminating(pod)]
    pages = await asyncio.gather(*(fetch(pod["status"]["podIP"], ADMIN_PORT) for pod in routers))
    return {pod["metadata"]["name"]: read_demand(page) for pod, page in zip(routers, pages, strict=True)}


def _samples(page: bytes) -> tuple[Sample, ...]:
    try:
        return tuple(sample for _, sample in sorted(read_samples(page).items()))
    except ValueError:
        return ()


def _answers(pod: Pod) -> bool:
    status = pod.get("status", {})
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", ()))
    return ready and bool(status.get("podIP"))


def _terminating(pod: Pod) -> bool:
    return bool(pod["metadata"].get("deletionTimestamp"))
