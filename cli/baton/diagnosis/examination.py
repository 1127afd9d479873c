"""What the doctor gathers about the engines before it judges them."""

from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from baton.api.errors import RequestError
from baton.diagnosis.fleet import Caller, Engine, Fleet, each
from baton.diagnosis.hosts import Host
from baton_core.errors import BatonError
from baton_core.pool.names import Role


class Model(msgspec.Struct):
    """An entry of `GET /v1/models`."""

    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Model]


@dataclass
class Examination:
    """Each mapping is by server, and holds ready engines only."""

    caller: Caller
    fleet: Fleet
    headers: dict[str, str]  # for the engines
    hosts: dict[str, list[Host]]
    unseen: dict[str, str]  # why the others have no hosts
    models: dict[str, Model]
    refused: dict[str, str]  # why the others named no model
    versions: dict[str, str]

    def ready(self, role: Role | None = None) -> list[Engine]:
        return [engine for engine in self.fleet.engines if engine.ready and role in (None, engine.role)]

    def servers(self, role: Role | None = None) -> list[Engine]:
        """The first rank of each."""
        return [engine for engine in self.ready(role) if engine.rank == 0]

    def pairs(self) -> list[tuple[Engine, Engine]]:
        """Each prefill and decode engine that the router may put together."""
        return [(p, d) for d in self.ready("decode") for p in self.ready("prefill") if p.revision == d.revision]

    async def dial(self, origin: Engine, addresses: list[tuple[str, int]]) -> list[str]:
        """Why each side channel cannot be reached from where an engine runs, or "" if it can."""
        site = self.caller.site
        causes: list[str] = await site.probe(site.hosts(origin.url)[0], "dial", addresses)
        return causes


async def examine(caller: Caller, fleet: Fleet, engine_key: str | None) -> Examination:
    site = caller.site
    servers = {engine.url for engine in fleet.engines if engine.ready}
    try:
        engine_key = engine_key or await site.engine_key()
    except BatonError:  # the engines' refusal will say what to do
        engine_key = None
    headers = {"authorization": f"Bearer {engine_key}"} if engine_key else {}

    async def describe(server: str) -> list[Host]:
        found = [await site.probe(host, "describe", httpx.URL(server).port) for host in site.hosts(server)]
        if not all(found):
            raise BatonError("its process cannot be seen from here")
        return msgspec.convert(found, list[Host])

    async def read(server: str, path: str, shape: Any) -> Any:
        try:
            return msgspec.json.decode(await caller.call(await site.reach(server) + path, headers=headers), type=shape)
        except msgspec.DecodeError:
            raise BatonError(f"its {path} is not vLLM's") from None

    async def model(server: str) -> Model:
        try:
            return next(iter((await read(server, "/v1/models", _Models)).data), Model(""))
        except RequestError as error:
            if error.status != 401:
                raise
            raise BatonError("the engine wants its API key: set BATON_ENGINE_KEY") from None

    async def version(server: str) -> str:
        return str((await read(server, "/version", dict)).get("version"))

    hosts, unseen = await each(servers, describe)
    models, refused = await each(servers, model)
    versions, _ = await each(servers, version)
    return Examination(caller, fleet, headers, hosts, unseen, models, refused, versions)
