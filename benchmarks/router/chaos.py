"""Requests through a real router while simulated engines die, stall, drain, restart, lag, sleep and refuse.

    python -m benchmarks.router.chaos

Every greedy reply is compared with what the simulated model must say. Sampled tool calls are counted apart, since a
stream of those can be neither resumed nor replayed. Exits with 1 if any other request fails.
"""

import asyncio
import contextlib
import json
import logging
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
import uvloop

from baton_core.pool.names import ROLES
from baton_core.prometheus import total
from baton_core.vllm.handoff import LEASE_SECONDS
from baton_core.vllm.request import CHAT, COMPLETIONS
from baton_lab.engine.language import expected_reply
from baton_lab.engine.server import SimulatedServer
from baton_lab.timing import steady_profile
from baton_router.http.client import ConnectionPool, TransportError
from baton_router.http.sse import Framer, data_of
from benchmarks.router import rig

ENGINES_PER_ROLE = 3
CONCURRENCY = 32
STALL_SECONDS = 2.0
SICK_SECONDS = 3.0
SLOW_SECONDS = 6.0
HANG_SECONDS = 120.0  # after which a request, a fault or the wait for a spare engine ends the run
FAULTS = ("kill", "stall", "drain", "restart", "slow", "sleep", "refuse")
REFUSALS = (429, 500, 401, 503)
_TOOL = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}}}}

T = TypeVar("T")


@dataclass
class Outcome:
    requests: int = 0
    failed: int = 0
    wrong: int = 0
    sampled_tool_streams: int = 0
    sampled_tool_streams_ended_with_an_error: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    ejections: Counter[str] = field(default_factory=Counter)  # by state, of the engines that were made sick
    failovers: float = 0
    migrations: float = 0
    misuses: int = 0
    blocks_left_held: int = 0
    longest_pause_seconds: float = 0
    router_mb_by_quarter: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def clean(self) -> bool:
        return not (self.failed or self.wrong or self.misuses or self.blocks_left_held)


class Chaos:
    def __init__(
        self, engines: dict[str, SimulatedServer], router: rig.Running, requests: int, faults: list[str]
    ) -> None:
        self._engines, self._router, self._requests, self._faults = engines, router, requests, faults
        self._client, self._admin = ConnectionPool(router.url), ConnectionPool(router.admin_url)
        self._rng = random.Random(0)
        self._outcome = Outcome()
        self._memory: list[float] = []
        self._begun = 0

    async def run(self) -> Outcome:
        outcome, engines = self._outcome, self._engines.values()
        await asyncio.gather(self._break_engines(), *(self._send() for _ in range(CONCURRENCY)))
        # A prefill step whose reply was lost leaves a lease that only time can end.
        deadline = time.monotonic() + LEASE_SECONDS + 5
        while any(engine.held_blocks for engine in engines) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        page = (await self._admin.fetch("/metrics", None, seconds=30)).body
        outcome.failovers = total(page, "baton_failovers_total") or 0
        outcome.migrations = total(page, "baton_migrations_total") or 0
        outcome.blocks_left_held = sum(engine.held_blocks for engine in engines)
        outcome.misuses = sum(len(engine.misuses) for engine in engines)
        quarter = len(self._memory) // 4
        outcome.router_mb_by_quarter = [statistics.median(self._memory[n * quarter :][:quarter]) for n in range(4)]
        self._client.close()
        self._admin.close()
        return outcome

    async def _break_engines(self) -> None:
        """The faults are spread evenly over the requests. They overlap, but always leave one engine alone."""
        broken: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as faults:
            for number, fault in enumerate(self._faults):
                while self._begun < (number + 0.5) * self._requests / len(self._faults):
                    await asyncio.sleep(0.02)
                name = await self._unless_hung("the wait for a spare engine", self._spare_engine(broken))
                self._outcome.faults[fault] += 1
                broken[name] = faults.create_task(self._unless_hung(f"{fault} {name}", self._inflict(fault, name)))

    async def _unless_hung(self, what: str, work: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(work, HANG_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"{what} hangs, and the engines are {await self._states()}") from None

    async def _spare_engine(self, broken: dict[str, asyncio.Task[None]]) -> str:
        """An engine in use, as soon as there is another."""
        while True:
            ready = [name for name, state in (await self._states()).items() if state == "ready"]
            names = [name for name in ready if name not in broken or broken[name].done()]
            if len(names) > 1:
                return self._rng.choice(names)
            await asyncio.sleep(0.02)

    async def _states(self) -> dict[str, str]:
        known = msgspec.json.decode((await self._admin.fetch("/engines", None, seconds=30)).body)["engines"]
        return {engine["name"]: engine["state"] for engine in known}

    async def _watch(self, name: str, seconds: float) -> None:
        """Let a sickness last, and note whether the router takes the engine out of use."""
        await asyncio.sleep(seconds)
        state = (await self._states())[name]
        if state != "ready":
            self._outcome.ejections[state] += 1

    async def _inflict(self, fault: str, name: str) -> None:
        engine = self._engines[name]
        if fault == "kill":
            await engine.kill()
            await asyncio.sleep(1)
            await engine.start()
        elif fault == "restart":
            await engine.start()
        elif fault == "slow":
            engine.slow_down(10)
            await self._watch(name, SLOW_SECONDS)
            engine.slow_down(1)
        elif fault == "sleep":
            engine.sleep()
            await self._watch(name, SICK_SECONDS)
            engine.wake_up()
        elif fault == "refuse":
            engine.faults.error_status = self._rng.choice(REFUSALS)
            await self._watch(name, SICK_SECONDS)
            engine.faults.error_status = None
        elif fault == "stall":
            engine.stall()
            await asyncio.sleep(STALL_SECONDS + 1)
            engine.resume()
        elif fault == "drain":
            await self._admin.fetch(f"/engines/{name}/drain", b"", seconds=30)
            await asyncio.sleep(0.2)
            while engine.in_flight or engine.held_blocks:
                await asyncio.sleep(0.05)
            await engine.start()

    async def _send(self) -> None:
        while self._begun < self._requests:
            self._begun += 1
            await self._unless_hung(f"request {self._begun}", self._ask(*self._draw()))
            self._outcome.requests += 1
            self._memory.append(self._router.memory_mb("VmRSS"))

    def _draw(self) -> tuple[str, dict[str, Any]]:
        rng = self._rng
        text = f"Request {self._begun}. " + "Some context. " * rng.randrange(200)
        path = rng.choice([CHAT, COMPLETIONS])
        body: dict[str, Any] = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
        body |= {"max_tokens": rng.randrange(8, 64), "stream": rng.random() < 0.85}
        tools = {"tools": [_TOOL], "tool_choice": "required", "temperature": 1, "stream": True} if path == CHAT else {}
        extras: list[dict[str, Any]] = [{}, {"stop": ["cat dog"]}, {"presence_penalty": 1}, tools]
        return path, body | rng.choices(extras, [7, 1, 1, 1])[0]

    async def _ask(self, path: str, body: dict[str, Any]) -> None:
        outcome, framer, events, heard_at = self._outcome, Framer(), [], None

        def take(piece: bytes) -> None:
            nonlocal heard_at
            now = time.monotonic()
            outcome.longest_pause_seconds = max(outcome.longest_pause_seconds, round(now - (heard_at or now), 2))
            heard_at = now
            events.extend(framer.feed(piece))

        try:
            exchange = await self._client.send(path, msgspec.json.encode(body), on_stream=take)
            await exchange.wait()
            chunks = [msgspec.json.decode(data_of(event)) for event in events[:-1]] or [json.loads(exchange.body)]
            error = chunks[-1].get("error", {}).get("code")
        except TransportError as cut:
            error = str(cut)
        sampled = "tools" in body
        outcome.sampled_tool_streams += sampled
        if sampled and error == "reply_interrupted":
            outcome.sampled_tool_streams_ended_with_an_error += 1
        elif error:
            outcome.failed += 1
            outcome.errors[str(error)] += 1
        elif not sampled:
            outcome.wrong += "".join(map(_text, chunks)) != expected_reply(path, body).text


def _text(chunk: dict[str, Any]) -> str:
    choice = chunk["choices"][0]
    return choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""


async def run(requests: int, faults: list[str], disaggregate: str) -> Outcome:
    async with contextlib.AsyncExitStack() as stack:
        engines = {
            f"{role}-{index}": SimulatedServer(role, profile=steady_profile(0.01), port=rig.ports.take())
            for role in ROLES
            for index in range(ENGINES_PER_ROLE)
        }
        for engine in engines.values():
            await stack.enter_async_context(engine)
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "router.yaml"
        config.write_text(f"stallTimeout: {STALL_SECONDS}s\ndisaggregate: {disaggregate}\n")
        starting = rig.baton(
            [(role, engines[f"{role}-{n}"].url) for role in ROLES for n in range(ENGINES_PER_ROLE)],
            f"--config={config}",
        )
        router = await asyncio.to_thread(stack.enter_context, starting)
        return await Chaos(engines, router, requests, faults).run()


@click.command(help=__doc__)
@click.option("--requests", default=10_000, type=click.IntRange(100, 1_000_000))
@click.option("--faults", default=140, type=click.IntRange(1, 10_000))
@click.option("--disaggregate", default="auto", type=click.Choice(["auto", "always"]))
@click.option("--kind", "kinds", multiple=True, default=FAULTS, type=click.Choice(FAULTS), help="Only these faults.")
def main(requests: int, faults: int, disaggregate: str, kinds: tuple[str, ...]) -> None:
    logging.basicConfig()
    outcome = uvloop.run(run(requests, list(islice(cycle(kinds), faults)), disaggregate))
    print(json.dumps(vars(outcome), indent=2))
    raise SystemExit(0 if outcome.clean else 1)


if __name__ == "__main__":
    main()
