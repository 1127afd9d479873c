"""One run: clients, routers, engines and a controller on one clock."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from baton_core.demand import Demand
from baton_core.errors import InputError
from baton_core.pool.names import Role
from baton_core.pool.spec import InferencePool
from baton_lab.results import Record
from baton_lab.simulator.clock import Clock
from baton_lab.simulator.handler import RequestHandler, deliver
from baton_lab.simulator.router import Router
from baton_lab.simulator.run import SimulatedRun
from baton_lab.simulator.servers import Server, Servers
from baton_lab.timing import Profile
from baton_lab.workloads import BLOCK_TOKENS, Arrivals, Request
from baton_operator.autoscaling.snapshot import EngineView
from baton_router.scheduling import Job

# A router has no tokenizer, and guesses a prompt's tokens from its bytes. This is the spread of the guess's logarithm.
_ESTIMATE_ERROR = 0.15
_PROGRESS_REQUESTS = 100


class Controller(Protocol):
    """Sets the size of a pool while it runs."""

    @property
    def interval_seconds(self) -> float: ...

    def __call__(self, now: float, demands: list[Demand], engines: list[EngineView]) -> Mapping[Role, int] | None:
        """The engines that each role should have, not counting any that are draining. None changes nothing."""


def simulate(
    pool: InferencePool,
    requests: Sequence[Request],
    profile: Profile,
    *,
    seed: int = 0,
    routers: int | None = None,
    controller: Controller | None = None,
    startup_seconds: float | None = None,
    prefill_profile: Profile | None = None,
    give_up: Callable[[Record], bool] | None = None,
    on_progress: Callable[[int], object] | None = None,
) -> SimulatedRun:
    """Plays `requests` against the pool, whose first engines are ready from the start.

    `routers` defaults to the pool's number and `startup_seconds` to the profile's. `give_up` sees each request
    as it ends, and may stop the run. `on_progress` is told now and then how many more requests have ended.
    """
    counts = pool.spec.counts()
    if not controller and not any(counts.values()):
        raise InputError("the pool has no engines to simulate")
    if routers is None:
        routers = max(1, counts["decode"]) if pool.spec.router.mode == "Sidecar" else pool.spec.router.replicas
    profiles: dict[Role, Profile] = {"prefill": prefill_profile or profile, "decode": profile}
    simulation = _Simulation(pool, requests, profiles, seed, routers, give_up, on_progress)
    simulation.servers.resize(counts, 0)
    if controller:
        simulation.control(controller, (profile.startup or 0) if startup_seconds is None else startup_seconds)
    return simulation.play()


class _Simulation:
    def __init__(
        self,
        pool: InferencePool,
        requests: Sequence[Request],
        profiles: Mapping[Role, Profile],
        seed: int,
        routers: int,
        give_up: Callable[[Record], bool] | None,
        on_progress: Callable[[int], object] | None,
    ) -> None:
        self._spec = spec = pool.spec
        self._requests, self._profiles, self._give_up, self._on_progress = requests, profiles, give_up, on_progress
        self._clock = Clock()
        self._run = SimulatedRun([Record(0.0, request.input_tokens) for request in requests])
        self._arrivals = Arrivals(requests)
        self._next_turns = {request.after: request for request in requests if request.is_follow_up}
        self._block_tokens = _block_tokens(requests)
        kv_tokens = min(profiles[role].kv_tokens for role in spec.roles)
        self._max_tokens = min(kv_tokens, spec.model.max_length or kv_tokens)
        # Each request's luck is drawn beforehand, so that it is the same under every policy and at every rate.
        rng = random.Random(seed)
        self._luck = [(rng.random(), rng.lognormvariate(0, _ESTIMATE_ERROR)) for _ in requests]
        homes = [f"decode-{n}" if spec.router.mode == "Sidecar" else None for n in range(routers)]
        self._routers = [Router(spec, self._clock, self._run, random.Random(rng.random()), home) for home in homes]
        self.servers = Servers(spec, profiles, self._block_tokens, self._clock, deliver, self._announce)
        self._ended = 0

    def control(self, controller: Controller, startup_seconds: float) -> None:
        def decide() -> None:
            demands = [router.scheduler.demand() for router in self._routers]
            if counts := controller(self._clock.now, demands, self.servers.views()):
                self.servers.resize(counts, startup_seconds)
            self._remove_drained()

        self._clock.every(controller.interval_seconds, decide, 0)
        self._clock.every(1, self._remove_drained, 0)

    def play(self) -> SimulatedRun:
        scheduled = iter(self._arrivals.scheduled())

        def send_next(index: int | None = None) -> None:
            if due := next(scheduled, None):
                self._clock.at(due[0], partial(send_next, due[1]))
            if index is not None:
                self._send(index)

        if self._requests:
            send_next()
            self._clock.run()
        run = self._run
        run.sizes = self.servers.sizes
        for server in self.servers.ever:
            seconds = self.servers.life_seconds(server)
            run.gpu_hours += seconds / 3600 * self._profiles[server.role].gpus * len(server.ranks)
            for rank in server.ranks:
                run.engines.append(rank.use(seconds))
                for milliseconds, count in rank.model.totals.token_gaps_by_ms.items():
                    run.gaps.add(milliseconds / 1000, count)
        return run

    def _announce(self, server: Server) -> None:
        for router in self._routers:
            router.follow(server)

    def _remove_drained(self) -> None:
        for server in [server for server in self.servers.live if server.state == "draining"]:
            if all(rank.idle for rank in server.ranks) and not any(router.uses(server) for router in self._routers):
                self.servers.remove(server)

    def _send(self, index: int) -> None:
        request, record = self._requests[index], self._run.records[index]
        record.arrived_at = self._clock.now
        if request.input_tokens + request.output_tokens > self._max_tokens:
            record.error = f"the request is longer than the engine's limit of {self._max_tokens:,} tokens"
            record.finished_at = self._clock.now
            self._end(index)
            return
        size = self._block_tokens
        blocks = with_reply = request.blocks(size)
        if following := self._next_turns.get(index):
            longer = following.blocks(size)[: (request.input_tokens + request.output_tokens) // size]
            with_reply = longer if longer[: len(blocks)] == blocks else blocks
        draw, error = self._luck[index]
        router = self._routers[int(draw * len(self._routers))]
        handler = RequestHandler(router, record, request.output_tokens, with_reply, partial(self._end, index))
        handler.begin(Job(round(request.input_tokens * error), blocks))

    def _end(self, index: int) -> None:
        self._ended += 1
        if due := self._arrivals.finished(index, self._clock.now):
            self._clock.at(due[0], partial(self._send, due[1]))
        if self._on_progress and self._ended % _PROGRESS_REQUESTS == 0:
            self._on_progress(_PROGRESS_REQUESTS)
        if self._ended == len(self._requests):
            self._clock.stop()
        elif self._give_up and self._give_up(self._run.records[index]):
            self._run.gave_up = True
            self._clock.stop()


def _block_tokens(requests: Sequence[Request]) -> int:
    """Blocks cost most of a run's time, so a trace that shares only whole blocks of twice the size gets those."""
    coarse = 2 * BLOCK_TOKENS
    shares_replies = any(request.is_follow_up for request in requests)
    aligned = all(part.tokens == coarse for request in requests for part in request.parts[:-1])
    return coarse if aligned and not shares_replies else BLOCK_TOKENS
