"""The default policy: when each job leaves the queue. `offers` says where it goes.

An engine reads prompts strictly in order, so a request sent early may be stuck behind a long one. Jobs therefore wait
here until the engine that they want is about to be free, and are priced again each time.

Short prompts go first, but a rank is a fixed time, so a waiting job is overtaken only for so long. A job that can no
longer meet the TTFT objective steps back for those that can. One that cannot even meet five times the objective steps
back further, which in a peak gives up on the few longest prompts instead of making every request late.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from baton_router.scheduling.cost_model import FREE_AT, HEADROOM, CostModel
from baton_router.scheduling.forecast import Forecast
from baton_router.scheduling.ledger import Engine, Job, Placement, Wish, is_silent
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.queue import Queue

SIZE = 3.0  # a job ranks as if it had arrived this many times its prefill time later
DEADLINES = (1.0, 5.0, math.inf)  # in TTFT objectives, for a job that has missed none, one and two
SETBACKS = (0.0, 0.5, 15.0)  # how far back it then steps
LOOKAHEAD = 0.02  # the backlog, in TTFT objectives, below which an engine gets its next prompt
BATCH = 0.2  # the backlog, likewise, up to which short prompts are added
FIRM = 0.05  # how long, likewise, a job sticks to its choice of a busy engine

# One pass looks at only so many jobs that stay, so that a long queue costs no more than a short one.
_PRICED = 2
_SEEN = 48
_TICK_SECONDS = 0.001


class _Opening(NamedTuple):
    longest_seconds: float  # the longest prefill that some engine would begin now
    is_free: bool  # an engine whose role it is to read prompts is about to be free
    longest_warm_seconds: float = math.inf  # the longest, for a prompt that is mostly cached

    def rules_out(self, job: Job) -> bool:
        longest = self.longest_warm_seconds if 2 * job.uncached_tokens < job.tokens else self.longest_seconds
        return job.prefill_seconds > longest and job.streamed and not job.whole


_UNKNOWN = _Opening(math.inf, False)  # for a lone job, looking costs as much as pricing


class Latency(Policy):
    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.speeds, self.objectives)

    def rank(self, job: Job, now: float) -> float:
        delay = SIZE * job.prefill_seconds + SETBACKS[job.deadlines_missed] * self.objectives.ttft
        return job.waiting_since + min(delay, self.settings.queue_timeout / 2)

    def release(self, queue: Queue, now: float) -> Iterator[tuple[Job, Placement]]:
        self.wake_at = self.blocked = None
        market = CostModel(self, self._forecast, now, {})
        opening: _Opening | None = None
        index = priced = homeless = 0
        while (job := self._next(queue, index, now)) and index - homeless < _SEEN:
            opening = opening or (self._opening(market) if len(queue.ordered) > 1 else _UNKNOWN)
            firm = job.awaits and now < job.awaits.until and self._holds(job, job.awaits, market)
            if firm or opening.rules_out(job):
                index += 1
                continue
            if priced == _PRICED:
                if opening.is_free:
                    self._wake(now)
                return
            if not (plan := market.plan(job, queue.prefill_seconds - job.prefill_seconds)):
                if job.revision is None and not job.avoid:
                    self.blocked = job  # smaller jobs would take the room that it waits for
                    return
                index, homeless = index + 1, homeless + 1
                continue
            # A job that turns down a free engine has its reasons, and need not be asked again for a while.
            wish = Wish(plan.reader, plan.prefill_seconds, now + FIRM * self.objectives.ttft * opening.is_free)
            # Nothing would tell that the prompt of a silent job had been read, so it never waits on a prediction.
            if not is_silent(job, plan.placement) and self._holds(job, wish, market):
                job.awaits, index, priced = wish, index + 1, priced + 1
            else:
                yield job, plan.placement
                self._forecast.note_prefill(plan.reader, job, now)
                opening = None

    def place(self, job: Job, now: float) -> Placement | None:
        plan = CostModel(self, self._forecast, now, {}).plan(job, 0)
        return plan.placement if plan else None

    def costs(self, job: Job, now: float) -> dict[str, dict[str, float | None]]:
        market, match = CostModel(self, self._forecast, now, {}), self.prefixes.match(job)
        costs: dict[Engine, dict[str, float | None]] = {}
        for role, make_offer in (("prefill", market.prefill_offer), ("decode", market.decode_offer)):
            for engine in [engine for engine in self.roster.engines if engine.usable and engine.role == role]:
                offer = make_offer(job, match, engine)
                costs[engine] = {
                    "wait_seconds": offer.wait_seconds,
                    "prefill_seconds": offer.prefill_seconds,
                    "ttft_seconds": offer.wait_seconds + offer.prefill_seconds + self.speeds.overhead_seconds,
                    "tpot_seconds": offer.pace.stalled if offer.pace else None,
                    "score": offer.price,
                    "whole_score": offer.whole_price if role == "decode" else None,
                }
        return {engine.name: figures for engine, figures in costs.items()}

    def _next(self, queue: Queue, index: int, now: float) -> Job | None:
        """The job at this place in the queue, once any that have just missed a deadline have stepped back."""
        for _ in range(_SEEN):
            if index >= len(queue.ordered):
                return None
            job = queue.ordered[index][-1]
            if now + job.prefill_seconds <= job.waiting_since + DEADLINES[job.deadlines_missed] * self.objectives.ttft:
                return job
            job.deadlines_missed += 1
            queue.put(job, self.rank(job, now))
        self._wake(now)
        return None

    def _delay_seconds(self, engine: Engine, prefill_seconds: float, now: float) -> float:
        """How long until an engine should get a prompt. Short ones go early, so that they can share a step."""
        if not self.speeds.knows_prefill:
            return 0
        ttft = self.objectives.ttft
        early = max(LOOKAHEAD * ttft, self.speeds.overhead_seconds, BATCH * ttft - prefill_seconds)
        return engine.backlog_seconds(now) - early

    def _opening(self, market: CostModel) -> _Opening:
        """What could start now. It spares pricing the jobs that must wait anyway."""
        prefill, decode, mode = self.roster.usable["prefill"], self.roster.usable["decode"], self.settings.disaggregate
        splits, now = prefill and decode and mode != "never", market.now
        first = min(prefill if splits else decode or prefill, key=FREE_AT)
        if (delay := self._delay_seconds(first, math.inf, now)) <= 0:
            return _Opening(math.inf, True)
        self._wake(now + delay)
        longest = warm = BATCH * self.objectives.ttft - first.backlog_seconds(now)
        spare, tpot = self._forecast.spare_prefill_seconds, self.objectives.tpot
        for engine in market.shortlist(decode) if splits and mode == "auto" else ():
            if (delay := self._delay_seconds(engine, math.inf, now)) > 0:
                self._wake(now + delay)
            elif engine.requests:
                longest = max(longest, spare(engine, HEADROOM * tpot, now))
                warm = max(warm, spare(engine, tpot, now))
            else:
                longest = warm = math.inf
        return _Opening(longest, False, warm)

    def _holds(self, job: Job, wish: Wish, market: CostModel) -> bool:
        """Whether the job should still wait for this engine. If so, jobs further back are told that it comes first."""
        engine, seconds, now = wish.engine, wish.prefill_seconds, market.now
        if not engine.usable:
            return False
        if (delay := self._delay_seconds(engine, seconds, now)) > 0:
            market.promised[engine] = market.promised.get(engine, 0) + seconds
            self._wake(now + delay)
            return True
        # A late job steps back for other routers' jobs as well. The next scrape shows whether they have gone.
        shared = engine.role == "prefill" and engine.unseen_requests > 0 and self.roster.is_shared
        return shared and job.deadlines_missed > 0 and now < self.rank(job, now)

    def _wake(self, at: float) -> None:
        if self.wake_at is None or at + _TICK_SECONDS < self.wake_at:
            self.wake_at = at + _TICK_SECONDS
