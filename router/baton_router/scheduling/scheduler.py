"""Follows each job from the queue to its end, and keeps the books that the policies read."""

import random
from collections.abc import Callable
from typing import Any

from baton_core.demand import Demand
from baton_core.pool.scheduling import Objectives, PolicyName, Scheduling
from baton_core.vllm.handoff import LEASE_SECONDS
from baton_core.vllm.metrics import Sample
from baton_router.scheduling.candidates import Candidates
from baton_router.scheduling.deadlines import Deadlines, Overdue
from baton_router.scheduling.demand import DemandMeter
from baton_router.scheduling.ledger import Engine, Job, Placement, is_silent
from baton_router.scheduling.policies import baselines
from baton_router.scheduling.policies.latency import Latency
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.prefixes import PrefixIndex
from baton_router.scheduling.queue import Queue, QueueFull
from baton_router.scheduling.rebalancing import Rebalancer
from baton_router.scheduling.speeds import Speeds

_POLICIES: dict[PolicyName, type[Policy]] = {
    "latency": Latency,
    "round-robin": baselines.RoundRobin,
    "queue-depth": baselines.QueueDepth,
    "cache-aware": baselines.CacheAware,
    "sticky": baselines.Sticky,
    "kv-cost": baselines.KvCost,
    "load": baselines.Load,
}

_FRESH_SCRAPES = 4  # a sample is trusted for this many scrape intervals
_SWEEP_SECONDS = 0.25
_STARVING_TTFTS = 5


class Scheduler:
    def __init__(
        self,
        settings: Scheduling,
        objectives: Objectives,
        clock: Callable[[], float],
        rng: random.Random,
        *,
        wake_seconds: float | None = None,
    ) -> None:
        self.speeds = Speeds()
        self._clock, self._rng = clock, rng
        self._roster = Candidates()
        self._prefixes = PrefixIndex()
        self._queue = Queue()
        self._rebalancer = Rebalancer(self._roster)
        self._meter = DemandMeter(clock())
        self._placements = 0
        self._sweep_at = 0.0
        self.configure(settings, objectives, wake_seconds=wake_seconds)

    def configure(self, settings: Scheduling, objectives: Objectives, *, wake_seconds: float | None = None) -> None:
        """`wake_seconds` is how long a request waits for a pool that scales from zero."""
        self._deadlines = Deadlines(self._roster, settings.queue_timeout, wake_seconds)
        self._settings, self._objectives = settings, objectives
        policy = _POLICIES[settings.policy]
        self._policy = policy(settings, objectives, self._roster, self._prefixes, self.speeds, self._rng)
        self.tick()

    @property
    def engines(self) -> list[Engine]:
        return list(self._roster.engines)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def next_tick(self) -> float | None:
        """When a waiting job may be placed although nothing else has happened."""
        return self._policy.wake_at if self._queue else None

    @property
    def accepts_requests(self) -> bool:
        """False if a new request would wait in vain: there is no engine, and it would wake none."""
        return self._roster.can_serve() or bool(self._deadlines.wake_seconds)

    def can_resume_on(self, revision: str) -> bool:
        return self._roster.can_resume_on(revision)

    def add(self, engine: Engine) -> None:
        self._roster.engines.append(engine)
        self._prefixes.add(engine)
        self.set_usable(engine, engine.usable)

    def remove(self, engine: Engine) -> None:
        """Forgets an engine and its cache. Its jobs stay the caller's to finish."""
        if engine in self._roster.engines:
            self._roster.engines.remove(engine)
            self._prefixes.remove(engine)
            self.set_usable(engine, False)

    def set_usable(self, engine: Engine, usable: bool) -> None:
        engine.usable = usable
        if not usable:
            self.speeds.forget(engine)
        self._roster.regroup()
        self.tick()

    def observe(self, engine: Engine, sample: Sample) -> None:
        now = self._clock()
        self.speeds.stepped(engine, sample, now)
        engine.observe(sample, now)

    def avoid_pair(self, prefill: Engine, decode: Engine, seconds: float) -> None:
        """Sends no transfer from one engine to the other for a while."""
        self._roster.avoid_pair(prefill, decode, self._clock() + seconds)

    def abandon_lease(self, engine: Engine, tokens: int) -> None:
        """Counts a handoff that nobody will claim as load until its lease ends."""
        engine.strand(tokens, self._clock() + LEASE_SECONDS)

    def submit(self, job: Job) -> None:
        """Queues a job. Its `on_placed` is called now, or from a later call of any method."""
        now = self._clock()
        self._admit(job, now)
        self._meter.arrived(job, now)
        # A retry belongs to a request that has already been let in.
        if job.arrived_at is None and len(self._queue) >= self._settings.max_queue:
            raise QueueFull(f"{len(self._queue)} requests are already waiting in the router (maxQueue)")
        self._deadlines.start(job, now)
        self._queue.put(job, self._policy.rank(job, now))
        self._dispatch(now)

    def prefilled(self, job: Job, prompt_tokens: int | None = None, cached_tokens: int | None = None) -> None:
        """The prefill step has answered."""
        if not job.placement or not (engine := job.placement.prefill) or job not in engine.prefilling:
            return
        now, decode = self._clock(), job.placement.decode
        engine.end_prefill(job, now)
        engine.release(job)
        del decode.reserved[job]
        cached_share = 1 - job.uncached_tokens / job.tokens
        if prompt_tokens:
            self.speeds.counted(job, prompt_tokens)
            decode.job_tokens += prompt_tokens - job.tokens
            job.tokens = prompt_tokens
        cached = int(cached_share * job.tokens) if cached_tokens is None else min(cached_tokens, job.tokens)
        self.speeds.ended_prefill(engine, job.tokens, cached, now)
        self._dispatch(now)

    def started(self, job: Job) -> None:
        """The first token of a stream has come."""
        if not job.placement or job.finished or job.started_at is not None:
            return
        self.prefilled(job)
        now = job.started_at = self._clock()
        if job in (engine := job.placement.decode).prefilling:
            engine.end_prefill(job, now)
            if self._only_whole() or len(engine.jobs) == len(engine.prefilling) + 1:
                self.speeds.ended_prefill(engine, job.tokens, job.tokens - job.uncached_tokens, now)
            else:
                self.speeds.forget(engine)
            self._dispatch(now)

    def finish(self, job: Job, ok: bool, prompt_tokens: int | None = None, output_tokens: int | None = None) -> None:
        """Ends a job in any state. Further calls do nothing."""
        if job.finished:
            return
        job.finished = True
        now = self._clock()
        self._meter.finished(now)
        if job.placement:
            for engine in job.placement[:2]:
                if engine:
                    if job in engine.prefilling:
                        engine.end_prefill(job, now)
                        self.speeds.forget(engine)
                    engine.release(job)
            if ok and prompt_tokens and not job.placement.prefill:
                self.speeds.counted(job, prompt_tokens)
            if ok and (output_tokens := output_tokens or job.generated):
                self.speeds.replied(output_tokens)
        elif job in self._queue:
            self._queue.remove(job)
        self._dispatch(now)

    def receive(self, job: Job, source: Engine) -> Placement | None:
        """Places a request that moves off `source` with its KV cache, at once or not at all."""
        now = self._clock()
        self._admit(job, now)
        job.tokens = max(1, job.prompt_tokens)  # a moving request's tokens have been counted
        targets = [e for e in self._roster.receivers(source) if e.kv_tokens + job.tokens <= (e.capacity_tokens or 1e18)]
        if not targets:
            return None
        target = min(targets, key=lambda engine: (engine in job.avoid, engine.kv_share, engine.turn))
        job.placement, job.placed_at = Placement(source, target), now
        self._hold(job, target)
        return job.placement

    def overdue(self) -> list[tuple[Job, Overdue]]:
        """The queued jobs that must stop waiting, which the caller is to finish. Ask several times a second."""
        return self._deadlines.overdue(self._queue, self._clock())

    def must_leave(self, job: Job) -> bool:
        """Whether a job should move now because its engine is draining."""
        return bool(job.generated and job.placement and job.placement.decode.draining) and self.can_move(job)

    def can_move(self, job: Job) -> bool:
        return job.movable and job.placement is not None and bool(self._roster.receivers(job.placement.decode))

    def rebalance(self) -> list[Job]:
        """Movable jobs that should move now. Each is returned once."""
        if not self._settings.rebalance.enabled:
            return []
        wanted_tokens = self._policy.blocked.tokens if self._policy.blocked else 0
        return self._rebalancer.choose(self._settings.rebalance, wanted_tokens, self._clock())

    def tick(self) -> None:
        """To be called after each round of scrapes, and at `next_tick`."""
        self._dispatch(self._clock())

    def explain(self, job: Job) -> dict[str, Any]:
        """Where a job would go now, and why. Nothing changes."""
        now, state = self._clock(), self._rng.getstate()
        self._admit(job, now)
        placement, costs = self._policy.place(job, now), self._policy.costs(job, now)
        self._rng.setstate(state)
        match = self._prefixes.match(job)
        return {
            "policy": self._settings.policy,
            "prompt_tokens": job.tokens,
            "queued": len(self._queue),
            "prefill": placement.prefill.name if placement and placement.prefill else None,
            "decode": placement.decode.name if placement else None,
            "reason": placement.reason if placement else None,
            "candidates": [
                {
                    "name": engine.name,
                    "role": engine.role,
                    "in_flight": engine.in_flight,
                    "kv_tokens": round(engine.kv_tokens),
                    "cached_tokens": match.on(engine),
                    **costs[engine.name],
                }
                for engine in self._roster.engines
                if engine.name in costs and engine.usable
            ],
        }

    def demand(self) -> Demand:
        for job in self._queue:
            job.needs_room = self._policy.blocked is not None
        return self._meter.read(self._queue, self._roster.engines, self._clock())

    def _only_whole(self) -> bool:
        """Whether first tokens are the only measure of prefill speed. They are a worse one, as decoding slows them."""
        return self._settings.disaggregate == "never" or not all(self._roster.usable.values())

    def _admit(self, job: Job, now: float) -> None:
        job.waiting_since = now if job.arrived_at is None else job.arrived_at
        job.tokens = max(1, round(job.prompt_tokens * self.speeds.tokens_per_estimate))
        job.uncached_tokens = job.tokens - self._prefixes.match(job).longest
        job.prefill_seconds = self.speeds.prefill_seconds(job.tokens, job.tokens - job.uncached_tokens)

    def _dispatch(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            self._roster.expire(now, _FRESH_SCRAPES * self._settings.scrape_interval)
        if not self._queue or not any(self._roster.usable.values()):
            self._policy.wake_at = self._policy.blocked = None
            return
        self._queue.promote_oldest(now - _STARVING_TTFTS * self._objectives.ttft)
        placed = []
        for job, placement in self._policy.release(self._queue, now):
            self._queue.remove(job)
            self._enter(job, placement, now)
            placed.append((job, placement))
        # Callbacks come last, since they may call the scheduler again.
        for job, placement in placed:
            if job.on_placed and not job.finished:
                job.on_placed(placement)

    def _enter(self, job: Job, placement: Placement, now: float) -> None:
        reader = placement.prefill or placement.decode
        cached = self._prefixes.match(job).on(reader)
        job.placement, job.placed_at, job.needs_room = placement, now, False
        job.uncached_tokens = job.tokens - cached
        job.prefill_seconds = self.speeds.prefill_seconds(job.tokens, cached)
        self.speeds.began_prefill(reader, now)
        if is_silent(job, placement):
            self.speeds.forget(reader)
        reader.begin_prefill(job, now)
        self._hold(job, reader)
        if placement.prefill:
            self._hold(job, placement.decode)
            placement.decode.reserved[job] = None

    def _hold(self, job: Job, engine: Engine) -> None:
        self._placements += 1
        engine.turn = self._placements
        engine.hold(job)
        self._prefixes.record(job, engine)
