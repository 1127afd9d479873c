"""The engine servers that a router knows."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Iterable
from urllib.parse import urlsplit

from baton_router.endpoints.endpoint import Endpoint, Rank
from baton_router.endpoints.info import EndpointInfo
from baton_router.scheduling import Scheduler

log = logging.getLogger(__name__)

_PAIR_STRIKES = 2
_AVOID_SECONDS = (10.0, 300.0)  # doubling from the first to the second


class Endpoints:
    def __init__(self, scheduler: Scheduler, scrape_seconds: float) -> None:
        self.scrape_seconds = scrape_seconds
        self.authorization = b""  # the header line that carries the router's key, if it has one
        self.members: dict[str, Endpoint] = {}
        self.synced = False  # discovery has reported, and each server has been asked once how it is
        self._scheduler = scheduler
        self._pollers: dict[Endpoint, asyncio.Task[None]] = {}
        self._unpolled: set[Endpoint] = set()
        self._failed_transfers: Counter[tuple[Rank, Rank]] = Counter()

    def replace(self, servers: Iterable[EndpointInfo]) -> None:
        """Take the whole set from discovery."""
        found = {server.name: server for server in servers}
        for name, member in list(self.members.items()):
            if name not in found or _identity(found[name]) != _identity(member.server):
                self._remove(member)
        for name, server in found.items():
            if name in self.members:
                self.members[name].update(server)
            else:
                member = self.members[name] = Endpoint(server, self._scheduler)
                self._unpolled.add(member)
                self._pollers[member] = asyncio.create_task(self._poll(member))
        self.synced |= not self._unpolled

    async def close(self) -> None:
        pollers = list(self._pollers.values())
        self.replace([])
        await asyncio.gather(*pollers, return_exceptions=True)

    def usable(self, revision: str | None = None) -> list[Endpoint]:
        """The servers that take new work, the least busy first."""
        members = [m for m in self.members.values() if m.usable and revision in (None, m.server.revision)]
        return sorted(members, key=lambda member: sum(rank.in_flight for rank in member.ranks.values()))

    def can_serve(self, revision: str | None = None) -> bool:
        return any(m.usable and revision in (None, m.server.revision) for m in self.members.values())

    def can_resume_on(self, revision: str) -> bool:
        """Whether a reply should stay with its revision: it has an engine, or no other has."""
        return self.can_serve(revision) or not self.can_serve()

    def has_target(self, source: Rank) -> bool:
        """Whether any engine could take over a reply from this one."""
        return any(
            rank.usable and rank.role == "decode" and rank.revision == source.revision and rank is not source
            for rank in self._scheduler.engines
        )

    @property
    def share_up(self) -> float:
        return sum(member.usable for member in self.members.values()) / max(len(self.members), 1)

    def why_none(self) -> str:
        problems = [
            f"{name} {member.problem}" if member.problem and not member.draining else f"{name} is {member.state}"
            for name, member in list(self.members.items())[:4]
        ]
        return "No engine can serve: " + ("; ".join(problems) or "the pool has none") + "."

    def prefill_at(self, host_port: str) -> Rank | None:
        """The engine that llm-d's endpoint picker names, but only a prefill engine that this router could choose."""
        own = next((member.server.revision for member in self.members.values() if member.server.local), None)
        for member in self.usable(own):
            if member.server.role == "prefill" and urlsplit(member.server.url).netloc == host_port:
                return min(member.ranks.values(), key=lambda rank: rank.in_flight)
        return None

    def blame_pair(self, prefill: Rank, decode: Rank) -> None:
        """A transfer failed although both engines are alive and the request was good."""
        self._failed_transfers = Counter(
            {p: n for p, n in self._failed_transfers.items() if p[0].usable and p[1].usable}
        )
        self._failed_transfers[prefill, decode] += 1
        if (excess := self._failed_transfers[prefill, decode] - _PAIR_STRIKES) >= 0:
            seconds = min(_AVOID_SECONDS[0] * 2 ** min(excess, 8), _AVOID_SECONDS[1])
            log.warning("transfers from %s to %s fail; avoiding the pair for %g s", prefill.name, decode.name, seconds)
            self._scheduler.avoid_pair(prefill, decode, seconds)

    def credit_pair(self, prefill: Rank, decode: Rank) -> None:
        self._failed_transfers.pop((prefill, decode), None)

    def _remove(self, member: Endpoint) -> None:
        del self.members[member.server.name]
        self._unpolled.discard(member)
        self._pollers.pop(member).cancel()
        member.close()

    async def _poll(self, member: Endpoint) -> None:
        while True:
            try:
                await member.poll(self.authorization)
            except Exception:  # one odd server must not end its own monitoring
                log.exception("could not poll engine %s", member.server.name)
            self._unpolled.discard(member)
            self.synced |= not self._unpolled
            # The jitter spreads a large fleet's scrapes over the interval.
            await asyncio.sleep(self.scrape_seconds * random.uniform(0.9, 1.1))


def _identity(server: EndpointInfo) -> tuple[object, ...]:
    return server.uid, server.url, server.role, server.revision
