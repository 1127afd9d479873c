"""What the doctor gathers about the engines before it runs its checks."""

from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from baton.api.errors import RequestError
from baton.diagnosis.client import PoolClient
from baton.diagnosis.concurrency import gather_by_key
from baton.diagnosis.hosts import Host
from baton.diagnosis.snapshot import EngineStatus, Snapshot
from baton_core.errors import BatonError
from baton_core.pool.names import Role


class Model(msgspec.Struct):
    """An entry of `GET /v1/models`."""

    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Model]


@dataclass
class EngineFacts:
    """Each mapping is by server, and holds ready engines only."""

    client: PoolClient
    snapshot: Snapshot
    headers: dict[str, str]  # for the engines
    hosts: dict[str, list[Host]]
    probe_errors: dict[str, str]  # why the others have no hosts
    models: dict[str, Model]
    model_errors: dict[str, str]  # why the others named no model
    versions: dict[str, str]

    def ready(self, role: Role | None = None) -> list[EngineStatus]:
        return [engine for engine in self.snapshot.engines if engine.ready and role in (None, engine.role)]

    def servers(self, role: Role | None = None) -> list[EngineStatus]:
        """The first rank of each."""
        return [engine for engine in self.ready(role) if engine.rank == 0]

    def pairs(self) -> list[tuple[EngineStatus, EngineStatus]]:
        """Each prefill and decode engine that the router may put together."""
        return [
            (prefill, decode)
            for decode in self.ready("decode")
            for prefill in self.ready("prefill")
            if prefill.revision == decode.revision
        ]

    async def dial(self, origin: EngineStatus, addresses: list[tuple[str, int]]) -> list[str]:
        """Why each side channel cannot be reached from where an engine runs, or "" if it can."""
        access = self.client.access
        causes: list[str] = await access.probe(access.hosts(origin.url)[0], "dial", addresses)
        return causes


async def gather_facts(client: PoolClient, snapshot: Snapshot, engine_key: str | None) -> EngineFacts:
    access = client.access
    servers = {engine.url for engine in snapshot.engines if engine.ready}
    try:
        engine_key = engine_key or await access.engine_key()
    except BatonError:  # the engines' refusal will say what to do
        engine_key = None
    headers = {"authorization": f"Bearer {engine_key}"} if engine_key else {}

    async def describe(server: str) -> list[Host]:
        found = [await access.probe(host, "describe", httpx.URL(server).port) for host in access.hosts(server)]
        if not all(found):
            raise BatonError("its process cannot be seen from here")
        return msgspec.convert(found, list[Host])

    async def read(server: str, path: str, shape: Any) -> Any:
        try:
            body = await client.request(await access.url_for(server) + path, headers=headers)
            return msgspec.json.decode(body, type=shape)
        except msgspec.DecodeError:
            raise BatonError(f"its {path} is not vLLM's") from None

    async def model(server: str) -> Model:
        try:
            models = await read(server, "/v1/models", _Models)
            return next(iter(models.data), Model(""))
        except RequestError as error:
            if error.status != 401:
                raise
            raise BatonError("the engine wants its API key: set BATON_ENGINE_KEY") from None

    async def version(server: str) -> str:
        reply = await read(server, "/version", dict)
        return str(reply.get("version"))

    hosts, probe_errors = await gather_by_key(servers, describe)
    models, model_errors = await gather_by_key(servers, model)
    versions, _ = await gather_by_key(servers, version)
    return EngineFacts(client, snapshot, headers, hosts, probe_errors, models, model_errors, versions)
