"""A simulated router: the production scheduler, told only what a live router could know."""

import random
from collections.abc import Callable

from baton_core.pool import PoolSpec
from baton_core.scheduling import Scheduling
from baton_lab.engine.model import Event, Sequence
from baton_lab.results import Record
from baton_lab.simulator.clock import Alarm, Clock
from baton_lab.simulator.outcome import SimulatedRun
from baton_lab.simulator.servers import Rank, Server
from baton_router.scheduling import Engine, Job, Placement, QueueFull, Scheduler


class Router:
    def __init__(
        self, spec: PoolSpec, clock: Clock, run: SimulatedRun, rng: random.Random, sidecar_of: str | None
    ) -> None:
        settings: Scheduling = spec.router
        if not spec.disaggregated:
            settings = settings.model_copy(update={"disaggregate": "never"})
        self.clock, self.run = clock, run
        self.scheduler = Scheduler(settings, spec.objectives, clock, rng)
        self.ranks: dict[Engine, Rank] = {}
        self.patience_seconds = settings.queue_timeout
        if spec.autoscaling and spec.autoscaling.sleeps:
            self.patience_seconds = max(settings.queue_timeout, spec.autoscaling.wake_timeout)
        self._engines: dict[Rank, Engine] = {}
        self._sidecar_of = sidecar_of
        self._alarm = Alarm(clock, self._tick)
        clock.every(settings.scrape_interval, self._scrape, rng.uniform(0, settings.scrape_interval))

    def follow(self, server: Server) -> None:
        """Takes note that a server has become ready, begun to drain or gone."""
        for rank in server.ranks:
            if server.state == "ready":
                engine = self._engines[rank] = Engine(rank.name, rank.role, local=server.name == self._sidecar_of)
                self.ranks[engine] = rank
                self.scheduler.add(engine)
                self.scheduler.observe(engine, rank.sample())
                self.scheduler.set_usable(engine, True)
            elif rank in self._engines and server.removed_at is None:
                self.scheduler.set_usable(self._engines[rank], False)
            elif rank in self._engines:
                self.scheduler.remove(self._engines[rank])
                del self.ranks[self._engines.pop(rank)]
        self.set_alarm()

    def uses(self, server: Server) -> bool:
        return any(self._engines[rank].in_flight for rank in server.ranks if rank in self._engines)

    def set_alarm(self) -> None:
        self._alarm.set(self.scheduler.next_tick)

    def _tick(self) -> None:
        self.scheduler.tick()
        self.set_alarm()

    def _scrape(self) -> None:
        leaving = []
        for engine, rank in self.ranks.items():
            sample = rank.sample()
            for job in engine.jobs:
                if job.movable:
                    job.generated = rank.model.generated(job.owner.sequence)
                    if not engine.usable:
                        leaving.append(job)
            self.scheduler.observe(engine, sample)
        for job in leaving + self.scheduler.rebalance():
            job.owner.move()
        self._tick()


class Journey:
    """One request's way through a router and its engines."""

    job: Job
    sequence: Sequence  # on the engine that generates the reply

    def __init__(
        self, router: Router, record: Record, output_tokens: int, blocks: list[int], on_end: Callable[[], None]
    ) -> None:
        """`blocks` may go on past the prompt, to name those of the reply."""
        self._router, self._record, self._on_end = router, record, on_end
        self._output, self._blocks = output_tokens, blocks
        self._sent = 0  # tokens from engines that it has left
        self._lease: tuple[Rank, Sequence] | None = None
        self._moving: Job | None = None
        self._paused_at = 0.0

    def begin(self, job: Job) -> None:
        router, self.job = self._router, job
        job.owner, job.on_placed = self, self._placed
        try:
            router.scheduler.submit(job)
        except QueueFull:
            self._end("the router's queue was full (maxQueue)")
        else:
            if not job.placement:
                router.clock.at(router.clock.now + router.patience_seconds, self._time_out)
        router.set_alarm()

    def handle(self, event: Event, sequence: Sequence) -> None:
        if self.job.finished:
            return
        if event is Event.PULLED:
            self._release_lease()
        elif sequence.lease:
            if event is Event.FINISHED:
                self._hand_off(sequence)
        elif sequence is not self.sequence:
            return
        elif event is Event.FIRST_TOKEN:
            self._first_token()
        elif event is Event.FINISHED:
            self._end(None)
        self._router.set_alarm()

    def move(self) -> None:
        """Migrates the request with its KV cache, if another engine has room (docs/vllm.md, section 5)."""
        assert self.job.placement
        router, source = self._router, self.job.placement.decode
        rank = router.ranks[source]
        generated = rank.model.generated(self.sequence)
        job = Job(self.sequence.prompt_tokens + generated, self.job.blocks, arrived_at=self._record.arrived_at)
        if generated >= self.sequence.output_tokens or not router.scheduler.receive(job, source):
            return
        job.owner, self._moving, self.job.movable, self._paused_at = self, job, False, router.clock.now
        self._lease = rank, rank.export(self.sequence)
        self._lease[1].owner = self

    def _placed(self, placement: Placement) -> None:
        record, ranks = self._record, self._router.ranks
        record.decode = placement.decode.name
        if placement.prefill:
            record.prefill = placement.prefill.name
            self._lease = ranks[placement.prefill], Sequence(record.input_tokens, 1, self._blocks, True, owner=self)
            self._lease[0].add(self._lease[1])
        else:
            self._router.run.served_whole[placement.reason or ""] += 1
            self.sequence = Sequence(record.input_tokens, self._output, self._blocks, owner=self)
            ranks[placement.decode].add(self.sequence)

    def _hand_off(self, step: Sequence) -> None:
        assert self._lease
        router, source, old = self._router, self._lease[0], self.job
        source.model.renew(step, router.clock.now)
        if self._moving:
            source.remove(self.sequence)
            self.job, self._moving = self._moving, None
            self._sent = step.prompt_tokens - self._record.input_tokens
            router.run.migrations += 1
        assert self.job.placement
        self._record.decode = self.job.placement.decode.name
        self.sequence = Sequence(step.prompt_tokens, self._output - self._sent, step.blocks, pull=True, owner=self)
        router.ranks[self.job.placement.decode].add(self.sequence)
        if old is self.job:
            self._record.cached_tokens = step.cached_tokens
            router.scheduler.prefilled(old, step.prompt_tokens, step.cached_tokens)
        else:
            router.scheduler.finish(old, False)

    def _first_token(self) -> None:
        record, router = self._record, self._router
        if record.first_token_at is None:
            record.first_token_at = router.clock.now
            if record.cached_tokens is None:
                record.cached_tokens = self.sequence.cached_tokens
        else:
            router.run.gaps.add(router.clock.now - self._paused_at)
        self.job.generated, self.job.movable = 1, not self._moving
        router.scheduler.started(self.job)

    def _release_lease(self) -> None:
        if self._lease:
            self._lease[0].remove(self._lease[1])
            self._lease = None

    def _time_out(self) -> None:
        if not self.job.placement:
            self._end("it waited too long in the router (queueTimeout)")
            self._router.set_alarm()

    def _end(self, error: str | None) -> None:
        record, scheduler = self._record, self._router.scheduler
        record.error, record.finished_at = error, self._router.clock.now
        record.output_tokens = 0 if error else self._output
        self._release_lease()
        if self._moving:
            scheduler.finish(self._moving, False)
        scheduler.finish(self.job, not error, record.input_tokens + self._sent, record.output_tokens)
        self._on_end()
