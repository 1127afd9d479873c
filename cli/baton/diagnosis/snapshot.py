"""A pool's routers and engines, as they report themselves at one moment."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from baton.api.errors import RequestError
from baton.diagnosis.client import PoolClient
from baton.diagnosis.concurrency import gather_by_key
from baton_core.errors import BatonError
from baton_core.pool.names import Role
from baton_core.pool.status import PoolStatus
from baton_core.prometheus import total
from baton_operator.observe.routers import RouterReport

IN_PASSING = ("starting", "warming", "draining", "updating", "paused")


class EngineStatus(msgspec.Struct, frozen=True):
    """An entry of the router's `GET /engines`. The data-parallel ranks of one server share its URL."""

    name: str
    url: str
    role: Role
    state: str
    revision: str = ""
    rank: int = 0
    problem: str | None = None

    @property
    def ready(self) -> bool:
        return self.state == "ready"


class ClientPort(msgspec.Struct, frozen=True):
    machine: str
    port: int
    tls: bool
    wakes: bool  # a request starts engines in a pool that has none


class _Listing(msgspec.Struct):
    engines: list[EngineStatus]
    objectives: dict[str, float] = {}
    clients: ClientPort | None = None  # an older router does not say


class _Answer(NamedTuple):
    listing: _Listing
    report: RouterReport
    metrics: bytes


class NoRouterError(BatonError):
    """No router answered. If `forbidden`, that is because the user may not reach into pods."""

    def __init__(self, message: str, *, forbidden: bool) -> None:
        super().__init__(message)
        self.forbidden = forbidden


@dataclass(frozen=True)
class Snapshot:
    taken_at: float  # time.monotonic()
    engines: list[EngineStatus]
    objectives: dict[str, float]  # ttft and tpot, in seconds
    router_metrics: dict[str, bytes]  # by router name
    engine_metrics: dict[str, bytes]  # by server
    scrape_errors: dict[str, str]  # why the other routers and servers gave none
    reports: dict[str, RouterReport]  # by router name
    clients: ClientPort | None
    pool_status: PoolStatus  # empty for a local pool

    def metric(self, engine: EngineStatus, name: str, **labels: str) -> float | None:
        return engine_metric(self.engine_metrics.get(engine.url, b""), engine, name, **labels)

    def lacks_connector(self, engine: EngineStatus) -> bool:
        return engine.url in self.engine_metrics and b"vllm:nixl_" not in self.engine_metrics[engine.url]

    @property
    def silent_routers(self) -> dict[str, str]:
        """Why each gave no answer."""
        servers = {engine.url for engine in self.engines}
        return {name: cause for name, cause in self.scrape_errors.items() if name not in servers}

    @property
    def asleep(self) -> bool:
        """It has scaled to zero, and is not stuck on its way back. Only the operator knows of a pod that is Pending."""
        if any(engine.state not in IN_PASSING for engine in self.engines):
            return False
        ready = self.pool_status.condition("Ready")
        if ready:
            return ready.reason in ("ScaledToZero", "Waking")
        return bool(self.clients and self.clients.wakes)

    @property
    def aggregated(self) -> bool:
        """True only if an engine has shown it."""
        read = [engine for engine in self.engines if engine.url in self.engine_metrics]
        prefills = any(engine.role == "prefill" for engine in self.engines)
        return bool(read) and not prefills and all(map(self.lacks_connector, read))


def engine_metric(page: bytes, engine: EngineStatus, name: str, **labels: str) -> float | None:
    return total(page, f"vllm:{name}", engine=str(engine.rank), **labels)


async def take_snapshot(client: PoolClient) -> Snapshot:
    """Only a router knows the engines, so one at least must answer."""
    routers = await client.access.routers()

    async def read_router(name: str) -> _Answer:
        url = routers[name]
        try:
            page = await client.request(f"{url}/engines")
            listing = msgspec.json.decode(page, type=_Listing)
            report = msgspec.json.decode(page, type=RouterReport)
        except (msgspec.DecodeError, RequestError) as error:
            if isinstance(error, RequestError) and error.status not in (401, 404):
                raise
            raise BatonError("this is not a router's admin port, which is usually 1000 above the clients'") from None
        return _Answer(listing, report, await client.request(f"{url}/metrics"))

    answers, scrape_errors = await gather_by_key(routers, read_router)
    if not answers:
        causes = "; ".join(f"{name}: {cause}" for name, cause in scrape_errors.items())
        raise NoRouterError(causes or f"{client.access.title} has no router running", forbidden="HTTP 403" in causes)
    listing = max((answer.listing for answer in answers.values()), key=lambda listing: len(listing.engines))
    engines = sorted(listing.engines, key=lambda engine: (engine.role != "prefill", len(engine.name), engine.name))
    pages, unread = await gather_by_key({engine.url for engine in engines}, client.metrics)
    return Snapshot(
        taken_at=time.monotonic(),
        engines=engines,
        objectives=listing.objectives,
        router_metrics={name: answer.metrics for name, answer in answers.items()},
        engine_metrics=pages,
        scrape_errors=scrape_errors | unread,
        reports={name: answer.report for name, answer in answers.items()},
        clients=listing.clients,
        pool_status=client.access.status(),
    )
