"""Prices each way to serve one job, in seconds, and picks the cheapest.

A price is the wait that the job would have, plus a multiple of the engine time that it would use. Engine time weighs
more because everyone behind the job pays for it too, and that is what keeps a prompt with its cached prefix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from baton_router.scheduling.candidates import FAILING_PAIR, LENT, NO_PREFILL, SHORT
from baton_router.scheduling.forecast import Forecast, Pace
from baton_router.scheduling.ledger import Engine, Job, Placement
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.prefixes import Match, home

WORK = 8.0  # the weight of engine time against waiting
AFFINITY = 6.0  # the same, for a prefix on a decode engine, which spares a transfer now and a prefill later
STALL = 0.7  # the surcharge on prefill among replies that run at the TPOT objective
PRESSURE = 4.0  # the surcharge on prefill engines when one TTFT objective's worth of work is queued for each
REPLY = 0.15  # the weight of the time that the reply takes
HEADROOM = 0.85  # the share of the TPOT objective to aim for, since an engine's batch grows after it slows down
BREACH = 2.0  # the price of passing that, in TTFT objectives
REMOTE = 0.25  # the price, in TTFT objectives, of a decode engine other than a sidecar's own
HOME = 0.5  # the discount on prefill at a conversation's home, if all other traffic were other routers'

_SHORTLIST = 8  # a role with more engines has only some of them priced
FREE_AT = attrgetter("prefill_ends_at")
_TOKENS = attrgetter("job_tokens")


class Estimate(NamedTuple):
    """What one engine would do with the job."""

    engine: Engine
    wait_seconds: float  # for prompts sent by any router, and those of jobs ahead in the queue
    prefill_seconds: float
    price: float  # of its own step of a split request
    whole_price: float
    warm: bool  # it holds most of the prompt
    pace: Pace | None  # None for a prefill engine that generates nothing


class Plan(NamedTuple):
    placement: Placement
    reader: Engine  # the engine that reads the prompt
    prefill_seconds: float


@dataclass(slots=True)
class CostModel:
    """The engines' offers during one pass over the queue."""

    policy: Policy
    forecast: Forecast
    now: float
    promised: dict[Engine, float]  # prefill time that jobs ahead in the queue are waiting to use
    homes: Sequence[Engine] = ()  # of the job in hand

    def plan(self, job: Job, queued_seconds: float) -> Plan | None:
        """The cheapest way, given the prefill time of the other waiting jobs. None if no engine has room."""
        policy, roster, mode = self.policy, self.policy.roster, self.policy.settings.disaggregate
        self.homes = ()
        match, decoders = policy.prefixes.match(job), roster.decoders(job)
        if roster.is_shared and job.blocks:
            self.homes = [engine for engines in roster.usable.values() if (engine := home(job, match, engines))]
        offers = self._with_room(job, match, self.shortlist(decoders, match))
        if not offers and len(decoders) > _SHORTLIST:
            offers = self._with_room(job, match, decoders)
        best = _cheapest(offers) if offers else None
        free = mode == "auto" and not job.prefill_hint
        if free and decoders and decoders[0].role == "decode" and (lent := self._idle_prefill_engine(job, match, best)):
            return Plan(Placement(None, lent.engine, job.whole or LENT), lent.engine, lent.prefill_seconds)
        if not best:
            return None
        if reason := roster.why_whole(job, best.engine, mode):
            if reason not in (NO_PREFILL, FAILING_PAIR) or not roster.usable["prefill"]:
                best = _cheapest_whole(offers)
            return Plan(Placement(None, best.engine, reason), best.engine, best.prefill_seconds)
        return self._split_or_not(job, match, best, offers if free else [], queued_seconds)

    def _split_or_not(
        self, job: Job, match: Match, best: Estimate, others: list[Estimate], queued_seconds: float
    ) -> Plan:
        """Splits the job with `best` to decode it, unless one of the `others` would serve it whole for less."""
        policy = self.policy
        prefillers = policy.roster.prefillers(job, best.engine)
        reader = _cheapest([self.prefill_offer(job, match, engine) for engine in self.shortlist(prefillers, match)])
        # Until one prefill has been timed, nobody can say what is short.
        if policy.speeds.knows_prefill and (able := [offer for offer in others if self._can_stall(offer)]):
            local = _cheapest_whole(able)
            handoff = max(policy.speeds.overhead_seconds, policy.objectives.tpot / 5)
            serving = best.price - AFFINITY * self._likely(best.engine, best.prefill_seconds)
            split_price = reader.price + handoff + serving
            # A long queue is a reason to take a decode engine that is free, never to wait for one that is not.
            sooner = local.wait_seconds <= reader.wait_seconds
            crowding = PRESSURE * queued_seconds / len(prefillers) / policy.objectives.ttft if sooner else 0
            if local.whole_price < split_price + WORK * reader.prefill_seconds * crowding:
                reason = SHORT if local.whole_price < split_price - reader.wait_seconds else LENT
                return Plan(Placement(None, local.engine, reason), local.engine, local.prefill_seconds)
        return Plan(Placement(reader.engine, best.engine), reader.engine, reader.prefill_seconds)

    def decode_offer(self, job: Job, match: Match, engine: Engine) -> Estimate:
        speeds, objectives = self.policy.speeds, self.policy.objectives
        backlog = engine.backlog_seconds(self.now)
        wait = backlog + self.promised.get(engine, 0)
        cached = match.on(engine)
        prefill = speeds.prefill_seconds(job.tokens, cached)
        pace = self.forecast.pace(engine, job.tokens, prefill, self.now)
        serving = REPLY * self._output_tokens(job) * pace.stalled
        serving += BREACH * objectives.ttft * max(0, pace.stalled / objectives.tpot - HEADROOM)
        if engine.local:
            serving -= REMOTE * objectives.ttft
        work = self._likely(engine, prefill)
        # A prompt that is mostly here already is worth a stall, since a prefill engine would have to keep a copy.
        stall = STALL * min(1, pace.with_prompt / objectives.tpot) * (1 - cached / job.tokens)
        whole = serving + wait + WORK * work * (1 + stall)
        return Estimate(
            engine, wait, prefill, serving + backlog + AFFINITY * work, whole, 2 * cached > job.tokens, pace
        )

    def prefill_offer(self, job: Job, match: Match, engine: Engine) -> Estimate:
        backlog = engine.backlog_seconds(self.now)
        wait = backlog + self.promised.get(engine, 0) + self.forecast.foreign_seconds(engine)
        prefill = self.policy.speeds.prefill_seconds(job.tokens, match.on(engine))
        price, pace = wait + WORK * self._likely(engine, prefill), None
        if len(engine.jobs) > len(engine.prefilling):  # it has been lent
            pace = self.forecast.pace(engine, 0, prefill, self.now)
            if pace.with_prompt > self.policy.objectives.tpot:
                price += self.policy.objectives.ttft
        return Estimate(engine, wait, prefill, price, price, False, pace)

    def shortlist(self, engines: list[Engine], match: Match | None = None) -> Iterable[Engine]:
        """The engines of one role that are worth pricing: a few of the least loaded, and those special to the job."""
        if len(engines) <= _SHORTLIST:
            return engines
        ranked = sorted(engines, key=FREE_AT)
        chosen = ranked[:2]
        if engines[0].role == "decode":
            ranked.sort(key=_TOKENS)
        chosen += ranked[:3]
        for holders in match.best_holders(2) if match else ():
            chosen += islice((engine for engine in ranked if engine.bit & holders), 2)
        return dict.fromkeys(chosen + [e for e in (*self.policy.roster.local, *self.homes) if e in engines])

    def _with_room(self, job: Job, match: Match, engines: Iterable[Engine]) -> list[Estimate]:
        tokens = job.tokens + self._output_tokens(job)
        roomy = (engine for engine in engines if self.forecast.has_room(engine, tokens))
        return [self.decode_offer(job, match, engine) for engine in islice(roomy, 2 * _SHORTLIST)]

    def _likely(self, engine: Engine, prefill_seconds: float) -> float:
        """Another router may have left this conversation's prefix at its home, or may look for it there."""
        return (
            prefill_seconds * (1 - HOME * self.policy.roster.foreign_share) if engine in self.homes else prefill_seconds
        )

    def _output_tokens(self, job: Job) -> float:
        mean = self.policy.speeds.output_tokens
        return min(job.max_tokens, mean) if job.max_tokens else mean

    def _can_stall(self, offer: Estimate) -> bool:
        assert offer.pace
        limit = 1 if offer.warm else HEADROOM  # to compute a cached prefix again would be worse than to use the margin
        return not offer.engine.requests or offer.pace.with_prompt <= limit * self.policy.objectives.tpot

    def _idle_prefill_engine(self, job: Job, match: Match, best: Estimate | None) -> Estimate | None:
        """When even the best decode engine is full or too slow, a prefill engine that could serve the job in time."""
        limit = HEADROOM * self.policy.objectives.tpot
        if best and not (best.pace and best.pace.step > limit and self.policy.speeds.knows_steps):
            return None
        idle = [
            engine
            for engine in self.policy.roster.usable["prefill"]
            if not engine.prefilling and engine not in job.avoid and job.revision in (None, engine.revision)
        ]
        offers = self._with_room(job, match, self.shortlist(idle, match))
        able = [offer for offer in offers if offer.pace and offer.pace.stalled <= limit and self._can_stall(offer)]
        return _cheapest_whole(able) if able else None


def _cheapest(offers: list[Estimate]) -> Estimate:
    return offers[0] if len(offers) == 1 else min(offers, key=lambda offer: (offer.price, offer.engine.turn))


def _cheapest_whole(offers: list[Estimate]) -> Estimate:
    return offers[0] if len(offers) == 1 else min(offers, key=lambda offer: (offer.whole_price, offer.engine.turn))
