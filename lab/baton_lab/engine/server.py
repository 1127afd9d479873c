"""A simulated vLLM server on the running event loop, with switches for the ways in which real ones fail."""

import asyncio
import contextlib
import logging
from collections import deque
from typing import Any, Self

from baton_core.pool.names import Role
from baton_lab.engine.http import Connection, Request, stop_listening
from baton_lab.engine.routes import Routes
from baton_lab.engine.settings import Faults, Settings

logger = logging.getLogger(__name__)

_REMEMBERED_REQUESTS = 256
_REMEMBERED_BYTES = 16 << 20
_REMEMBERED_MISUSES = 100


class SimulatedServer:
    """Takes the fields of `Settings`. Starting it again after `kill` is a restart, on the same ports."""

    def __init__(self, role: Role | None, **settings: Any) -> None:
        self.settings = Settings(role, **settings)
        self.port = self.settings.port
        self.faults = Faults()
        self.received: deque[Request] = deque()  # the latest POST requests
        self.misuses: list[str] = []  # the first rules of the handoff that callers broke
        self._routes = Routes(self.settings, self.faults, self._misused)
        self._listener: asyncio.Server | None = None
        self._connections: set[Connection] = set()
        self._answering = asyncio.Event()
        self._dying: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def url(self) -> str:
        host = self.settings.host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @property
    def alive(self) -> bool:
        return self._listener is not None

    @property
    def held_blocks(self) -> int:
        """The blocks that requests and leases hold, which is zero on an idle engine."""
        return -(-sum(rank.model.cache.used_tokens for rank in self._routes.ranks) // self.settings.block_tokens)

    @property
    def in_flight(self) -> int:
        return len(self._routes.generations)

    async def start(self) -> None:
        await self.kill()
        ports = [channel.port for channel in self._routes.channels]
        self._routes = Routes(self.settings, self.faults, self._misused)
        self._answering.set()
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._answer, self._connections, self.settings.keep_alive_seconds),
            self.settings.host,
            self.port,
            backlog=2048,
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        for channel, port in zip(self._routes.channels, ports, strict=True):
            channel.port, channel.http_port = port, self.port
        await self.open_side_channel()

    async def kill(self) -> None:
        """Die as under SIGKILL: every connection is reset, the ports close, and the KV cache is lost."""
        if self._listener:
            listener, self._listener = self._listener, None
            self._dying = asyncio.create_task(self._die(listener, self._cut_off()))
        if self._dying:
            await asyncio.shield(self._dying)

    async def close(self) -> None:
        await self.kill()

    async def shut_down(self, timeout_seconds: float) -> None:
        """Stop as under SIGTERM: `/health` stays 200 and new requests get 500, while the running ones finish."""
        self._routes.shutting_down = True
        await self._wait_for_replies(timeout_seconds)
        for generation in self._routes.generations:
            generation.abort()
        await self._wait_for_replies(1)
        for connection in list(self._connections):
            connection.close()
        await asyncio.sleep(0)
        await self.kill()

    def stall(self, *, everything: bool = False) -> None:
        """Make no more progress. Health, metrics and the side channel still answer, unless `everything` stalls."""
        for rank in self._routes.ranks:
            rank.stop_clock()
        if everything:
            self._answering.clear()
            for channel in self._routes.channels:
                channel.answering.clear()

    def resume(self) -> None:
        self._answering.set()
        for rank, channel in zip(self._routes.ranks, self._routes.channels, strict=True):
            rank.start_clock()
            channel.answering.set()

    async def close_side_channel(self) -> None:
        """Become unreachable for other engines, while HTTP stays healthy."""
        for channel in self._routes.channels:
            await channel.close()

    async def open_side_channel(self) -> None:
        for channel in self._routes.channels if self.settings.role else []:
            await channel.open()

    async def _answer(self, request: Request, connection: Connection) -> None:
        await self._answering.wait()
        if request.method == "POST":
            self._remember(request)
        if not self.alive or (self.faults.poison and self.faults.poison.encode() in request.data):
            connection.reset()
            await self.kill()
        else:
            await self._routes.answer(request, connection)

    def _remember(self, request: Request) -> None:
        self.received.append(request)
        while len(self.received) > 1 and (
            len(self.received) > _REMEMBERED_REQUESTS or sum(len(r.data) for r in self.received) > _REMEMBERED_BYTES
        ):
            self.received.popleft()

    def _misused(self, rule: str) -> None:
        logger.error("Misuse of the handoff, %s", rule)
        if len(self.misuses) < _REMEMBERED_MISUSES:
            self.misuses.append(rule)

    def _cut_off(self) -> list[asyncio.Task[None]]:
        """Reset every connection, and return the tasks that must end with them."""
        for rank in self._routes.ranks:
            rank.dead = True
            rank.stop_clock()
        tasks = [*self._routes.releases, *(connection.task for connection in self._connections if connection.task)]
        for connection in list(self._connections):
            connection.reset()
        for task in tasks:
            task.cancel()
        return tasks

    async def _die(self, listener: asyncio.Server, tasks: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(stop_listening(listener), *(channel.close() for channel in self._routes.channels))
        await asyncio.gather(*tasks, *self._cut_off(), return_exceptions=True)  # again, for the last to be accepted
        await asyncio.sleep(0)

    async def _wait_for_replies(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.in_flight:
                    await asyncio.sleep(0.02)
