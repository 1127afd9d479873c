"""One engine server: its connections, its health and its figures."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Literal, cast

from baton_core.vllm.metrics import Sample, read_samples
from baton_core.vllm.request import COMPLETIONS
from baton_router.endpoints.info import EndpointInfo
from baton_router.endpoints.model_length import ModelLength
from baton_router.http.client import IDLE_SECONDS, ConnectionPool, NoAnswerError, TransportError
from baton_router.scheduling import Engine, Scheduler

log = logging.getLogger(__name__)

PROBE_SECONDS = 4.0
_HEALTH_INTERVAL_SECONDS = 2.0
_DEATH_CHECK_SECONDS = 1.0
_CONSECUTIVE_FAILURES = 3
_LONGEST_SUSPENSION_SECONDS = 60.0
_PING = b'{"prompt":"ping","max_tokens":1}'

Health = Literal["starting", "ready", "down", "silent", "suspended"]


@dataclass(eq=False, slots=True, repr=False)
class Rank(Engine):
    """An engine, with what it takes to reach it."""

    endpoint: "Endpoint" = field(kw_only=True)
    index: int = field(kw_only=True)
    header: bytes = field(kw_only=True)


def rank_of(engine: Engine) -> Rank:
    """The scheduler only ever hands back the engines that endpoints gave it."""
    return cast(Rank, engine)


class Endpoint:
    def __init__(self, info: EndpointInfo, scheduler: Scheduler) -> None:
        self.info = info
        self.connections = ConnectionPool(info.url)
        self.health: Health = "starting"
        self.problem: str | None = None
        self.ranks: dict[int, Rank] = {}
        self.progress_at: dict[int, float] = {}  # when each rank was last seen to get any work done
        self.counts_progress = False  # whether its metrics would show that
        self._scheduler = scheduler
        self._drained = False
        self._gone = False  # it refused a connection, so whatever answers next is a new process
        self._samples: dict[int, Sample] = {}
        self._checked_at = 0.0
        self._failures = 0
        self._suspensions = 0
        self._suspended_until = 0.0
        self._replace_ranks({0})

    @property
    def draining(self) -> bool:
        return self._drained or self.info.draining

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        return "starting" if self.health == "ready" and not self.info.ready else self.health

    @property
    def usable(self) -> bool:
        return self.state == "ready"

    @property
    def in_flight(self) -> int:
        return sum(rank.in_flight for rank in self.ranks.values())

    def update(self, info: EndpointInfo) -> None:
        self.info = info
        self._publish()

    def set_drained(self, drained: bool) -> None:
        self._drained = drained
        self._publish()

    def close(self) -> None:
        self.connections.close()
        self._replace_ranks(set())

    async def poll(self, authorization: bytes) -> None:
        """Read the metrics, and the health too when there is a doubt or it is due."""
        self.connections.drop_idle(IDLE_SECONDS)
        if not (self.info.ready or self.draining or any(rank.jobs for rank in self.ranks.values())):
            return
        scraped = await self._scrape()
        if scraped:
            await self.model_length.learn(self.connections, authorization)
        if scraped and self.health == "ready" and time.monotonic() < self._checked_at + _HEALTH_INTERVAL_SECONDS:
            return
        if await self.check(PROBE_SECONDS) and (self.health != "suspended" or await self._generates(authorization)):
            self._set_health("ready", None)

    async def check(self, seconds: float) -> bool:
        """Ask whether the engine is alive, and take it out of use if it is not."""
        self._checked_at = time.monotonic()
        try:
            status = (await self.connections.fetch("/health", None, seconds=seconds)).status
        except TransportError as error:
            self.record_unreachable(error)
            return False
        if status != 200:
            self._set_health("down", f"answers /health with {status}")
        elif not self.counts_progress:
            self.progress_at = dict.fromkeys(self.progress_at, time.monotonic())
        return status == 200

    async def has_died(self) -> bool:
        """Tells a crash from a broken connection or a failed request. Silence proves neither, and is not waited for."""
        try:
            async with asyncio.timeout(_DEATH_CHECK_SECONDS):
                return not await self.check(PROBE_SECONDS)
        except TimeoutError:
            return False

    def record_unreachable(self, error: TransportError) -> None:
        silent = isinstance(error, NoAnswerError)
        self._gone |= not (silent or error.sent)
        self._set_health("silent" if silent else "down", str(error))

    def record_failure(self) -> None:
        """It failed a request that another attempt then served, so the fault was not the client's."""
        self._failures += 1
        if self._failures >= _CONSECUTIVE_FAILURES:
            self.suspend("keeps failing requests")

    def record_success(self, index: int) -> None:
        """One of its ranks has served a request."""
        self._failures = 0
        self._suspensions = 0
        self.progress_at[index] = time.monotonic()

    def suspend(self, problem: str) -> None:
        """For an engine whose /health cannot be trusted. It is out of use until it has generated a token."""
        if self.health == "ready":
            self._suspended_until = time.monotonic() + min(2.0**self._suspensions, _LONGEST_SUSPENSION_SECONDS)
            self._suspensions = min(self._suspensions + 1, 10)
            self._set_health("suspended", problem)

    async def _generates(self, authorization: bytes) -> bool:
        if time.monotonic() < self._suspended_until:
            return False
        try:
            return (await self.connections.fetch(COMPLETIONS, _PING, authorization, seconds=PROBE_SECONDS)).status < 500
        except TransportError:
            return False

    async def _scrape(self) -> bool:
        try:
            page = await self.connections.fetch("/metrics", None, seconds=PROBE_SECONDS)
            samples = read_samples(page.body) if page.status == 200 else {}
        except (TransportError, ValueError):
            return False
        if self._gone or any(_restarted(old, samples.get(index)) for index, old in self._samples.items()):
            self._gone = False
            self._drained = False
            self._suspended_until = 0.0
            self._replace_ranks(set(samples) or {0})
        elif not samples.keys() <= self.ranks.keys():
            self._replace_ranks(set(samples))
        for index, sample in samples.items():
            if _progress(sample) != _progress(self._samples.get(index)):
                self.progress_at[index] = time.monotonic()
            self._scheduler.observe(self.ranks[index], sample)
        self._samples = samples
        self.counts_progress = any(sample.generated_tokens is not None for sample in samples.values())
        return True

    def _replace_ranks(self, indexes: set[int]) -> None:
        """Give the server new engines, so that the scheduler forgets what the old ones had cached."""
        for rank in self.ranks.values():
            self._scheduler.remove(rank)
        self.model_length = ModelLength()
        info = self.info
        several = len(indexes) > 1
        self.progress_at |= dict.fromkeys(indexes, time.monotonic())
        self.ranks = {
            index: Rank(
                f"{info.name}.{index}" if several else info.name,
                info.role,
                info.revision,
                info.local,
                endpoint=self,
                index=index,
                header=b"x-data-parallel-rank: %d\r\n" % index if several else b"",
            )
            for index in sorted(indexes)
        }
        for rank in self.ranks.values():
            self._scheduler.add(rank)
        self._publish()

    def _set_health(self, health: Health, problem: str | None) -> None:
        if health != self.health and (health == "ready" or self.health != "starting"):
            level = logging.WARNING if problem else logging.INFO
            log.log(level, "engine %s %s", self.info.name, problem or "is ready")
        if health == "ready" or self.health != "starting":
            self.health = health
        self.problem = problem
        self._publish()

    def _publish(self) -> None:
        """All ranks change before the scheduler hears of one, since it then places whatever is waiting."""
        for rank in self.ranks.values():
            rank.draining = self.draining
        changed = [rank for rank in self.ranks.values() if rank.usable != self.usable]
        for rank in changed:
            rank.usable = self.usable
        for rank in changed:
            self._scheduler.set_usable(rank, self.usable)


def _restarted(old: Sample, new: Sample | None) -> bool:
    return new is not None and (
        new.started_at != old.started_at or (new.generated_tokens or 0) < (old.generated_tokens or 0)
    )


def _progress(sample: Sample | None) -> tuple[float | None, ...]:
    """A long prefill makes no tokens and counts no steps, but it does fill the KV cache."""
    return (sample.generated_tokens, sample.steps, sample.kv_usage) if sample else ()
