"""A simulated router: the production scheduler, told only what a live router could know."""

import random

from baton_core.pool.scheduling import Scheduling
from baton_core.pool.spec import PoolSpec
from baton_lab.simulator.clock import Alarm, Clock
from baton_lab.simulator.rank import SimulatedRank
from baton_lab.simulator.run import SimulatedRun
from baton_lab.simulator.servers import SimulatedServer
from baton_router.scheduling import Engine, Scheduler


class SimulatedRouter:
    def __init__(
        self, spec: PoolSpec, clock: Clock, run: SimulatedRun, rng: random.Random, sidecar_of: str | None
    ) -> None:
        settings: Scheduling = spec.router
        if not spec.disaggregated:
            settings = settings.model_copy(update={"disaggregate": "never"})
        self.clock = clock
        self.run = run
        wake_seconds = spec.autoscaling.wake_timeout if spec.autoscaling and spec.autoscaling.sleeps else None
        self.scheduler = Scheduler(settings, spec.objectives, clock, rng, wake_seconds=wake_seconds)
        self.ranks: dict[Engine, SimulatedRank] = {}
        self._engines: dict[SimulatedRank, Engine] = {}
        self._sidecar_of = sidecar_of
        self._alarm = Alarm(clock, self._tick)
        clock.every(settings.scrape_interval, self._scrape, rng.uniform(0, settings.scrape_interval))

    def on_server_change(self, server: SimulatedServer) -> None:
        """Takes note that a server has become ready, begun to drain or gone."""
        for rank in server.ranks:
            if server.state == "ready":
                self._add(rank, local=server.name == self._sidecar_of)
            elif rank not in self._engines:
                continue  # it was never ready
            elif server.removed_at is None:
                self._drain(rank)
            else:
                self._remove(rank)
        self.set_alarm()

    def uses(self, server: SimulatedServer) -> bool:
        return any(self._engines[rank].in_flight for rank in server.ranks if rank in self._engines)

    def set_alarm(self) -> None:
        self._alarm.set(self.scheduler.next_tick)

    def _add(self, rank: SimulatedRank, *, local: bool) -> None:
        engine = Engine(rank.name, rank.role, local=local)
        self._engines[rank] = engine
        self.ranks[engine] = rank
        self.scheduler.add(engine)
        self.scheduler.observe(engine, rank.sample())
        self.scheduler.set_usable(engine, True)

    def _drain(self, rank: SimulatedRank) -> None:
        engine = self._engines[rank]
        engine.draining = True
        self.scheduler.set_usable(engine, False)

    def _remove(self, rank: SimulatedRank) -> None:
        engine = self._engines.pop(rank)
        self.scheduler.remove(engine)
        del self.ranks[engine]

    def _tick(self) -> None:
        self.scheduler.tick()
        self.set_alarm()

    def _scrape(self) -> None:
        leaving = []
        for engine, rank in self.ranks.items():
            sample = rank.sample()
            for job in engine.jobs:
                if job.migratable:
                    job.generated = rank.model.generated(job.owner.sequence)
                    if self.scheduler.must_migrate(job):
                        leaving.append(job)
            self.scheduler.observe(engine, sample)
        for job in leaving + self.scheduler.rebalance():
            job.owner.migrate()
        self._tick()
        for job, reason in self.scheduler.overdue():
            job.owner.give_up(reason)
        self.set_alarm()
