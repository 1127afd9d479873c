"""Requests through a real router while simulated engines die, stall, drain, restart, lag, sleep and refuse.

    python -m benchmarks.router.chaos

Half are sampled streams of reasoning, text and tool calls on chat, Messages and Responses. Each must keep to its
protocol and be one that the simulated model could have written. The rest are greedy, and are compared with what it must
say. Exits with 1 if any request fails or any reply is wrong.
"""

import asyncio
import contextlib
import json
import logging
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import TypeVar

import click
import msgspec
import uvloop

from baton_core.pool.names import ROLES
from baton_core.prometheus import total
from baton_core.vllm.handoff import LEASE_SECONDS
from baton_core.vllm.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from baton_lab.engine.agent_language import BOTH_PARSERS, is_valid
from baton_lab.engine.language import expected_reply
from baton_lab.engine.server import SimulatedServer
from baton_lab.timing import steady_profile
from baton_router.http.client import ConnectionPool, TransportError
from benchmarks.router import rig
from benchmarks.router.agent_requests import PATHS, Json, agent_request
from benchmarks.router.streams import Assembled, ProtocolError, ReportedError, read_stream, read_whole

ENGINES_PER_ROLE = 3
CONCURRENCY = 32
STALL_SECONDS = 2.0
SICK_SECONDS = 3.0
SLOW_SECONDS = 6.0
HANG_SECONDS = 120.0  # after which a request, a fault or the wait for a spare engine ends the run
FAULTS = ("kill", "stall", "drain", "restart", "slow", "sleep", "refuse")
REFUSALS = (429, 500, 401, 503)

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Outcome:
    requests: int = 0
    failed: int = 0
    wrong: int = 0
    sampled_agent_streams: Counter[str] = field(default_factory=Counter)  # by route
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

    def _draw(self) -> tuple[str, Json]:
        text = f"Request {self._begun}. " + "Some context. " * self._rng.randrange(200)
        return self._draw_agent_stream(text) if self._begun % 2 else self._draw_greedy(text)

    def _draw_agent_stream(self, text: str) -> tuple[str, Json]:
        rng = self._rng
        path = rng.choice(PATHS)
        choice = rng.choices(["auto", "required", "named"], [8, 1, 1])[0]
        body = agent_request(path, text, choice=choice, strict=rng.random() < 0.3, single=rng.random() < 0.1)
        if path == CHAT:
            body["stream_options"] = {"include_usage": True}
        return path, body | {"temperature": 1, "stream": True}

    def _draw_greedy(self, text: str) -> tuple[str, Json]:
        rng = self._rng
        path = rng.choice([CHAT, COMPLETIONS])
        # A chat ends by itself. Its continuation may have other token boundaries, so a limit would cut it elsewhere.
        body: Json = {"messages": [{"role": "user", "content": text}]}
        if path == COMPLETIONS:
            body = {"prompt": text, "max_tokens": rng.randrange(8, 64)}
        extras: list[Json] = [{}, {"stop": ["cat dog"]}, {"presence_penalty": 1}]
        return path, body | {"temperature": 0, "stream": rng.random() < 0.85} | rng.choices(extras, [8, 1, 1])[0]

    async def _ask(self, path: str, body: Json) -> None:
        outcome = self._outcome
        is_agent = "tools" in body
        if is_agent:
            outcome.sampled_agent_streams[path] += 1
        try:
            reply = await self._fetch(path, body)
        except ReportedError as reported:
            outcome.failed += 1
            outcome.errors[f"{path}: {reported.error.get('code')}: {reported}"] += 1
        except (TransportError, ProtocolError) as error:
            outcome.failed += 1
            outcome.errors[f"{path}: {error}"] += 1
        else:
            is_right = _is_right_agent_reply if is_agent else _is_right_greedy_reply
            if not is_right(path, body, reply):
                outcome.wrong += 1
                logger.error("A wrong reply from %s: %s", path, reply)

    async def _fetch(self, path: str, body: Json) -> Assembled:
        outcome = self._outcome
        pieces: list[bytes] = []
        heard_at = None

        def take(piece: bytes) -> None:
            nonlocal heard_at
            now = time.monotonic()
            outcome.longest_pause_seconds = max(outcome.longest_pause_seconds, round(now - (heard_at or now), 2))
            heard_at = now
            pieces.append(piece)

        exchange = await self._client.send(path, msgspec.json.encode(body), on_stream=take)
        await exchange.wait()
        if exchange.streamed:
            return read_stream(path, b"".join(pieces))
        return read_whole(path, json.loads(exchange.body))


def _is_right_greedy_reply(path: str, body: Json, reply: Assembled) -> bool:
    expected = expected_reply(path, body, parsers=BOTH_PARSERS)
    texts = {part.kind: part.text for part in expected.parts}
    has_texts = (reply.reasoning, reply.text) == (texts.get("reasoning", ""), texts.get("text", ""))
    return has_texts and reply.finish_reason == expected.finish_reason


def _is_right_agent_reply(path: str, body: Json, reply: Assembled) -> bool:
    chat_reason = "stop" if isinstance(body["tool_choice"], dict) else "tool_calls"
    finish_reason = {CHAT: chat_reason, MESSAGES: "tool_use", RESPONSES: "completed"}[path]
    return (
        is_valid(path, body, reply.reasoning, reply.text, reply.calls)
        and reply.finish_reason == finish_reason
        and reply.prompt_tokens == len(expected_reply(path, body, parsers=BOTH_PARSERS).prompt)
    )


async def run(requests: int, faults: list[str], disaggregate: str) -> Outcome:
    async with contextlib.AsyncExitStack() as stack:
        engines = {
            f"{role}-{index}": SimulatedServer(
                role,
                profile=steady_profile(0.01),
                port=rig.ports.take(),
                tool_call_parser=BOTH_PARSERS.tool_call,
                reasoning_parser=BOTH_PARSERS.reasoning,
            )
            for role in ROLES
            for index in range(ENGINES_PER_ROLE)
        }
        for engine in engines.values():
            await stack.enter_async_context(engine)
        settings = f"stallTimeout: {STALL_SECONDS}s\ndisaggregate: {disaggregate}\n{rig.PARSERS}"
        starting = rig.baton(
            [(role, engines[f"{role}-{n}"].url) for role in ROLES for n in range(ENGINES_PER_ROLE)],
            stack.enter_context(rig.settings_flag(settings)),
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
