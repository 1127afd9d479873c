"""A pool's routers and engines, as they report themselves at one moment."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import httpx
import msgspec

from baton.api.connection import refusal
from baton.api.errors import RequestError
from baton.diagnosis.sites import Site
from baton_core.errors import BatonError
from baton_core.pool.names import Role
from baton_core.prometheus import total

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_ANSWER_SECONDS = 15.0
_MESSAGE_CHARACTERS = 210


class Engine(msgspec.Struct, frozen=True):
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


class _Listing(msgspec.Struct):
    engines: list[Engine]
    objectives: dict[str, float] = {}


class NoRouterError(BatonError):
    """No router answered. If `forbidden`, that is because the user may not reach into pods."""

    def __init__(self, message: str, *, forbidden: bool) -> None:
        super().__init__(message)
        self.forbidden = forbidden


class Caller:
    """Sends HTTP requests to a site's routers and engines."""

    def __init__(self, site: Site) -> None:
        self.site = site
        # In a cluster each connection holds one to the API server, so they are few and none stays idle.
        limits = httpx.Limits(max_connections=32, max_keepalive_connections=0)
        self.http = httpx.AsyncClient(limits=limits, trust_env=False)

    async def call(
        self, url: str, body: bytes | None = None, *, headers: dict[str, str] | None = None, seconds: float = 0
    ) -> bytes:
        """GET the URL, or POST the body to it."""
        timeout = httpx.Timeout(seconds or _ANSWER_SECONDS, connect=5, pool=None)
        method, headers = "POST" if body else "GET", {"content-type": "application/json", **(headers or {})}
        try:
            response = await self.http.request(method, url, content=body, headers=headers, timeout=timeout)
        except httpx.TimeoutException:
            raise RequestError("no answer in time") from None
        except httpx.TransportError as error:
            raise RequestError(f"no answer ({str(error) or type(error).__name__})") from None
        if not response.is_success:
            raise RequestError(" ".join(str(refusal(response)).split())[:_MESSAGE_CHARACTERS], response.status_code)
        return response.content

    async def metrics(self, server: str) -> bytes:
        return await self.call(f"{await self.site.reach(server)}/metrics")


@dataclass(frozen=True)
class Fleet:
    at: float  # time.monotonic()
    engines: list[Engine]
    objectives: dict[str, float]  # ttft and tpot, in seconds
    router_pages: dict[str, bytes]  # metrics, by router name
    engine_pages: dict[str, bytes]  # metrics, by server
    silent: dict[str, str]  # why the other routers and servers gave none

    def figure(self, engine: Engine, name: str, **labels: str) -> float | None:
        return engine_figure(self.engine_pages.get(engine.url, b""), engine, name, **labels)

    def lacks_connector(self, engine: Engine) -> bool:
        return engine.url in self.engine_pages and b"vllm:nixl_" not in self.engine_pages[engine.url]

    @property
    def aggregated(self) -> bool:
        """True only if an engine has shown it."""
        read = [engine for engine in self.engines if engine.url in self.engine_pages]
        prefills = any(engine.role == "prefill" for engine in self.engines)
        return bool(read) and not prefills and all(map(self.lacks_connector, read))


def engine_figure(page: bytes, engine: Engine, name: str, **labels: str) -> float | None:
    return total(page, f"vllm:{name}", engine=str(engine.rank), **labels)


async def read_fleet(caller: Caller) -> Fleet:
    """Only a router knows the engines, so one at least must answer."""
    routers = await caller.site.routers()

    async def read_router(name: str) -> tuple[_Listing, bytes]:
        url = routers[name]
        try:
            listing = msgspec.json.decode(await caller.call(f"{url}/engines"), type=_Listing)
        except (msgspec.DecodeError, RequestError) as error:
            if isinstance(error, RequestError) and error.status not in (401, 404):
                raise
            raise BatonError("this is not a router's admin port, which is usually 1000 above the clients'") from None
        return listing, await caller.call(f"{url}/metrics")

    answers, silent = await each(routers, read_router)
    if not answers:
        causes = "; ".join(f"{name}: {cause}" for name, cause in silent.items())
        raise NoRouterError(causes or f"{caller.site.title} has no router running", forbidden="HTTP 403" in causes)
    listing = max((listing for listing, _ in answers.values()), key=lambda listing: len(listing.engines))
    engines = sorted(listing.engines, key=lambda engine: (engine.role != "prefill", len(engine.name), engine.name))
    pages, unread = await each({engine.url for engine in engines}, caller.metrics)
    router_pages = {name: page for name, (_, page) in answers.items()}
    return Fleet(time.monotonic(), engines, listing.objectives, router_pages, pages, silent | unread)


async def each(
    keys: Iterable[_Key], work: Callable[[_Key], Awaitable[_Value]]
) -> tuple[dict[_Key, _Value], dict[_Key, str]]:
    """Do the work for all keys at once. Returns the results, and why the others have none."""
    keys = list(keys)
    results: dict[_Key, _Value] = {}
    causes: dict[_Key, str] = {}
    for key, outcome in zip(keys, await asyncio.gather(*map(work, keys), return_exceptions=True), strict=True):
        if isinstance(outcome, BatonError):
            causes[key] = str(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            results[key] = outcome
    return results, causes
