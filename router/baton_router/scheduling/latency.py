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

from baton_router.scheduling import offers
from baton_router.scheduling.forecast import Forecast
from baton_router.scheduling.ledger import Engine, Job, Placement, is_silent
from baton_router.scheduling.offers import Market
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.waiting import Queue

SIZE = 3.0  # a job ranks as if it had arrived this many times its prefill time later
DEADLINES = (1.0, 5.0, math.inf)  # in TTFT objectives, for a job that has missed none, one and two
SETBACKS = (0.0, 0.5, 15.0)  # how far back it then steps
LOOKAHEAD = 0.02  # the backlog, in TTFT objectives, below which an engine gets its next prompt

# One pass looks at only so many jobs that stay, so that a long queue costs no more than a short one.
_PRICED = 8
_SEEN = 64
_TICK_SECONDS = 0.001


class Latency(Policy):
    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.speeds, self.objectives)

    def rank(self, job: Job, now: float) -> float:
        delay = SIZE * job.prefill_seconds + SETBACKS[job.deadlines_missed] * self.objectives.ttft
        return job.waiting_since + min(delay, self.settings.queue_timeout / 2)

    def release(self, queue: Queue, now: float) -> Iterator[tuple[Job, Placement]]:
        self.wake_at = self.blocked = None
        market = Market(self, self._forecast, now, {}, {})
        longest: float | None = None
        index = priced = seen = 0
        while index < len(queue.ordered) and priced < _PRICED and seen < _SEEN:
            job = queue.ordered[index][-1]
            if now + job.prefill_seconds > job.waiting_since + DEADLINES[job.deadlines_missed] * self.objectives.ttft:
                job.deadlines_missed += 1
                queue.put(job, self.rank(job, now))
                if (seen := seen + 1) == _SEEN:
                    self._wake(now)
                continue
            if longest is None:
                longest = self._longest_to_start(market) if len(queue.ordered) > 1 else math.inf
            if job.prefill_seconds > longest and not job.whole:
                index, seen = index + 1, seen + 1
            elif plan := market.plan(job, queue.prefill_seconds - job.prefill_seconds):
                placement, offer = plan
                delay = offer.backlog_seconds - self._lookahead_seconds()
                # Nothing would tell that the prompt of a silent job had been read, so it never waits on a prediction.
                if delay <= 0 or is_silent(job, placement):
                    yield job, placement
                    self._forecast.note_prefill(offer.engine, job, now)
                    market.loads.pop(offer.engine, None)
                    market.loads.pop(placement.decode, None)
                    longest = None
                else:
                    market.promised[offer.engine] = market.promised.get(offer.engine, 0) + offer.prefill_seconds
                    self._wake(now + delay)
                    index, priced = index + 1, priced + 1
            elif job.revision is None and not job.avoid:
                self.blocked = job  # smaller jobs would take the room that it waits for
                return
            else:
                index += 1

    def place(self, job: Job, now: float) -> Placement | None:
        plan = Market(self, self._forecast, now, {}, {}).plan(job, 0)
        return plan.placement if plan else None

    def costs(self, job: Job, now: float) -> dict[str, dict[str, float | None]]:
        market, match = Market(self, self._forecast, now, {}, {}), self.prefixes.match(job)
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

    def _lookahead_seconds(self) -> float:
        if not self.speeds.knows_prefill:
            return math.inf
        return max(LOOKAHEAD * self.objectives.ttft, self.speeds.overhead_seconds)

    def _longest_to_start(self, market: Market) -> float:
        """The longest prefill that any engine would begin now. It spares pricing the jobs that must wait anyway."""
        prefill, decode, mode = self.fleet.usable["prefill"], self.fleet.usable["decode"], self.settings.disaggregate
        if not prefill or not decode or mode == "never" or any(self._is_open(e, market.now) for e in prefill):
            return math.inf
        longest, limit = -1.0, offers.HEADROOM * self.objectives.tpot
        for engine in market.shortlist(decode) if mode == "auto" else ():
            if self._is_open(engine, market.now):
                spare = self._forecast.spare_prefill_seconds(engine, limit, market.now)
                longest = max(longest, spare if engine.requests else math.inf)
        return longest

    def _is_open(self, engine: Engine, now: float) -> bool:
        """Whether an engine is ready for its next prompt. If not, the queue is looked at again when it should be."""
        delay = self._forecast.backlog_seconds(engine, now) - self._lookahead_seconds()
        if delay > 0:
            self._wake(now + delay)
        return delay <= 0

    def _wake(self, at: float) -> None:
        if self.wake_at is None or at + _TICK_SECONDS < self.wake_at:
            self.wake_at = at + _TICK_SECONDS
