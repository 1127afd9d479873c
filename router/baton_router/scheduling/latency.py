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

from baton_router.scheduling.forecast import Forecast
from baton_router.scheduling.ledger import Engine, Job, Placement, Wish, is_silent
from baton_router.scheduling.offers import FREE_AT, HEADROOM, Market
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.waiting import Queue

SIZE = 3.0  # a job ranks as if it had arrived this many times its prefill time later
DEADLINES = (1.0, 5.0, math.inf)  # in TTFT objectives, for a job that has missed none, one and two
SETBACKS = (0.0, 0.5, 15.0)  # how far back it then steps
LOOKAHEAD = 0.02  # the backlog, in TTFT objectives, below which an engine gets its next prompt
BATCH = 0.2  # the backlog, likewise, up to which short prompts are added
FIRM = 0.05  # how long, likewise, a job sticks to its choice of a busy engine

# One pass looks at only so many jobs that stay, so that a long queue costs no more than a short one.
_PRICED = 3
_SEEN = 64
_TICK_SECONDS = 0.001


class _Opening(NamedTuple):
    longest_seconds: float  # the longest prefill that some engine would begin now
    for_any: bool  # an engine whose role it is to read prompts is about to be free


_ANY = _Opening(math.inf, True)


class Latency(Policy):
    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.speeds, self.objectives)

    def rank(self, job: Job, now: float) -> float:
        delay = SIZE * job.prefill_seconds + SETBACKS[job.deadlines_missed] * self.objectives.ttft
        return job.waiting_since + min(delay, self.settings.queue_timeout / 2)

    def release(self, queue: Queue, now: float) -> Iterator[tuple[Job, Placement]]:
        self.wake_at = self.blocked = None
        market = Market(self, self._forecast, now, {})
        opening: _Opening | None = None
        index = priced = 0
        while (job := self._next(queue, index, now)) and index < _SEEN:
            opening = opening or (self._opening(market) if len(queue.ordered) > 1 else _ANY)
            if job.awaits and now < job.awaits.until and self._delay_seconds(*job.awaits[:2], now) > 0:
                self._hold(job.awaits, market)
            elif job.prefill_seconds > opening.longest_seconds and job.streamed and not job.whole:
                pass
            elif priced == _PRICED:
                if opening.for_any:
                    self._wake(now)
                return
            elif not (plan := market.plan(job, queue.prefill_seconds - job.prefill_seconds)):
                if job.revision is None and not job.avoid:
                    self.blocked = job  # smaller jobs would take the room that it waits for
                    return
            # Nothing would tell that the prompt of a silent job had been read, so it never waits on a prediction.
            elif is_silent(job, plan.placement) or self._delay_seconds(plan.reader, plan.prefill_seconds, now) <= 0:
                yield job, plan.placement
                self._forecast.note_prefill(plan.reader, job, now)
                opening = None
                continue
            else:
                # A job that turns down a free engine wants its prefix, and need not be asked again for a while.
                firm_seconds = FIRM * self.objectives.ttft if opening.for_any and opening is not _ANY else 0
                job.awaits = Wish(plan.reader, plan.prefill_seconds, now + firm_seconds)
                self._hold(job.awaits, market)
                priced += 1
            index += 1

    def place(self, job: Job, now: float) -> Placement | None:
        plan = Market(self, self._forecast, now, {}).plan(job, 0)
        return plan.placement if plan else None

    def costs(self, job: Job, now: float) -> dict[str, dict[str, float | None]]:
        market, match = Market(self, self._forecast, now, {}), self.prefixes.match(job)
        costs: dict[Engine, dict[str, float | None]] = {}
        for role, make_offer in (("prefill", market.prefill_offer), ("decode", market.decode_offer)):
            for engine in [engine for engine in self.fleet.engines if engine.usable and engine.role == role]:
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

    def _opening(self, market: Market) -> _Opening:
        """What could start now. It spares pricing the jobs that must wait anyway."""
        prefill, decode, mode = self.fleet.usable["prefill"], self.fleet.usable["decode"], self.settings.disaggregate
        splits, now = prefill and decode and mode != "never", market.now
        first = min(prefill if splits else decode or prefill, key=FREE_AT)
        if (delay := self._delay_seconds(first, math.inf, now)) <= 0:
            return _Opening(math.inf, True)
        self._wake(now + delay)
        longest, limit = BATCH * self.objectives.ttft - first.backlog_seconds(now), HEADROOM * self.objectives.tpot
        for engine in market.shortlist(decode) if splits and mode == "auto" else ():
            if (delay := self._delay_seconds(engine, math.inf, now)) > 0:
                self._wake(now + delay)
            else:
                spare = self._forecast.spare_prefill_seconds(engine, limit, now) if engine.requests else math.inf
                longest = max(longest, spare)
        return _Opening(longest, False)

    def _hold(self, wish: Wish, market: Market) -> None:
        market.promised[wish.engine] = market.promised.get(wish.engine, 0) + wish.prefill_seconds
        self._wake(market.now + self._delay_seconds(wish.engine, wish.prefill_seconds, market.now))

    def _wake(self, at: float) -> None:
        if self.wake_at is None or at + _TICK_SECONDS < self.wake_at:
            self.wake_at = at + _TICK_SECONDS
