"""A pool's resource on Kubernetes, read and changed with the caller's own credentials."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from baton.api.updates import Control, State
from baton_core.documents import parse
from baton_core.errors import BatonError, InputError
from baton_core.pool.names import KIND
from baton_core.pool.pods import is_paused
from baton_core.pool.spec import InferencePool, PoolSpec
from baton_operator.cluster import ApiError, Cluster, connect
from baton_operator.kinds import Object
from baton_operator.report.weights import CONDITION

_READ_INTERVAL_SECONDS = 0.4
_CONFLICT = 409


class ClusterControl:
    def __init__(self, cluster: Cluster, name: str, namespace: str | None) -> None:
        self._cluster = cluster
        self._name = name
        self._namespace = namespace or cluster.namespace
        self._manifest: Object = {}  # as last read
        self._is_waiting = False

    async def read(self) -> State:
        self._manifest = await self._get()
        pool = parse(InferencePool, self._manifest, self._name)
        if not pool.spec.model.updatable:
            raise InputError(f"the pool {self._name} is not updatable: set spec.model.updatable")
        if is_paused(self._manifest):
            raise BatonError(f"the pool {self._name} is paused, so the operator would make no change")
        status = pool.status
        if not status or status.observed_generation != pool.metadata.generation:
            return State(pool.spec)
        last_good = status.weights.last_good if status.weights else None
        loaded = status.condition(CONDITION)
        if loaded:
            return State(pool.spec, loaded.status == "True", loaded.reason, loaded.message, last_good)
        degraded = status.condition("Degraded")
        return State(pool.spec, message=degraded.message if degraded else "")

    async def write(self, spec: PoolSpec) -> bool:
        model = spec.model.model_dump(mode="json", include={"checkpoint", "adapters"})
        changes = {
            "metadata": {"resourceVersion": self._manifest["metadata"]["resourceVersion"]},
            "spec": {"model": {name: value or None for name, value in model.items()}},
        }
        try:
            await self._cluster.patch(self._manifest, changes)
        except ApiError as error:
            if error.status != _CONFLICT:
                raise
            return False
        self._is_waiting = True
        return True

    def locate(self, path: str) -> str:
        return path

    async def _get(self) -> Object:
        """An update goes on while the API server is away, so the wait for it does too."""
        while True:
            if self._is_waiting:
                await asyncio.sleep(_READ_INTERVAL_SECONDS)
            try:
                manifest = await self._cluster.get(KIND, self._namespace, self._name)
            except ApiError as error:
                if self._is_waiting and not 400 <= error.status < 500:
                    continue
                raise
            if manifest is None:
                raise InputError(f"the namespace {self._namespace} has no pool {self._name}")
            return manifest


@contextlib.asynccontextmanager
async def control_of(name: str, namespace: str | None = None, context: str | None = None) -> AsyncIterator[Control]:
    async with connect(context) as cluster:
        yield ClusterControl(cluster, name, namespace)
