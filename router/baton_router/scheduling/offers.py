"""Prices each way to serve one job, in seconds, and picks the cheapest.

A price is the wait that the job would have, plus a multiple of the engine time that it would use. Engine time weighs
more because everyone behind the job pays for it too, and that is what keeps a prompt with its cached prefix.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from baton_router.scheduling.fleet import FAILING_PAIR, LENT, NO_PREFILL, SHORT
from baton_router.scheduling.forecast import Forecast, Pace
from baton_router.scheduling.ledger import Engine, Job, Placement
from baton_router.scheduling.policy import Policy
from baton_router.scheduling.prefixes import Match

WORK = 8.0  # the weight of engine time against waiting
AFFINITY = 6.0  # the same, for a prefix on a decode engine, which spares a transfer now and a prefill later
STALL = 1.0  # the surcharge on prefill among replies that run at the TPOT objective
PRESSURE = 2.0  # the surcharge on prefill engines when one TTFT objective's worth of work is queued for each
REPLY = 0.15  # the weight of the time that the reply takes
HEADROOM = 0.85  # the share of the TPOT objective to aim for, since an engine's batch grows after it slows down
BREACH = 2.0  # the price of passing that, in TTFT objectives
REMOTE = 0.25  # the price, in TTFT objectives, of a decode engine other than a sidecar's own

_SHORTLIST = 8


class Offer(NamedTuple):
    """What one engine would do with the job."""

    engine: Engine
    backlog_seconds: float  # of this router's prompts
    wait_seconds: float  # the same, with other routers' and those of jobs ahead in the queue
    prefill_seconds: float
    price: float  # of its own step of a split request
    whole_price: float
    pace: Pace | None  # None for a prefill engine that generates nothing


class Plan(NamedTuple):
    placement: Placement
    offer: Offer  # of the engine that reads the prompt


@dataclass(slots=True)
class Market:
    """The engines' offers during one pass over the queue."""

    policy: Policy
    forecast: Forecast
    now: float
    promised: dict[Engine, float]  # prefill time that jobs ahead in the queue are waiting to use
    loads: dict[Engine, float]  # ranks a large fleet for shortlists; an entry is dropped when it changes

    def plan(self, job: Job, queued_seconds: float) -> Plan | None:
        """The cheapest way, given the prefill time of the other waiting jobs. None if no engine has room."""
        policy, fleet, mode = self.policy, self.policy.fleet, self.policy.settings.disaggregate
        match, decoders = policy.prefixes.match(job), fleet.decoders(job)
        offers = self._with_room(job, match, self.shortlist(decoders, match))
        if not offers and len(decoders) > _SHORTLIST:
            offers = self._with_room(job, match, decoders)
        best = _cheapest(offers) if offers else None
        free = mode == "auto" and not job.prefill_hint
        if free and decoders and decoders[0].role == "decode" and (lent := self._idle_prefill_engine(job, match, best)):
            return Plan(Placement(None, lent.engine, job.whole or LENT), lent)
        if not best:
            return None
        if reason := fleet.why_whole(job, best.engine, mode):
            if reason not in (NO_PREFILL, FAILING_PAIR) or not fleet.usable["prefill"]:
                best = _cheapest_whole(offers)
            return Plan(Placement(None, best.engine, reason), best)

        prefillers = fleet.prefillers(job, best.engine)
        reader = _cheapest([self.prefill_offer(job, match, engine) for engine in self.shortlist(prefillers, match)])
        # Until one prefill has been timed, nobody can say what is short.
        if free and policy.speeds.knows_prefill and (able := [offer for offer in offers if self._can_stall(offer)]):
            local = _cheapest_whole(able)
            handoff = max(policy.speeds.overhead_seconds, policy.objectives.tpot / 5)
            split_price = reader.price + best.price - AFFINITY * best.prefill_seconds + handoff
            crowding = PRESSURE * queued_seconds / len(prefillers) / policy.objectives.ttft
            if local.whole_price < split_price + WORK * reader.prefill_seconds * crowding:
                reason = SHORT if local.whole_price < split_price - reader.wait_seconds else LENT
                return Plan(Placement(None, local.engine, reason), local)
        return Plan(Placement(reader.engine, best.engine), reader)

    def decode_offer(self, job: Job, match: Match, engine: Engine) -> Offer:
        speeds, objectives = self.policy.speeds, self.policy.objectives
        backlog = self.forecast.backlog_seconds(engine, self.now)
        wait = backlog + self.promised.get(engine, 0)
        prefill = speeds.prefill_seconds(job.tokens, match.on(engine))
        pace = self.forecast.pace(engine, job.tokens, prefill, self.now)
        serving = REPLY * self._output_tokens(job) * pace.stalled
        serving += BREACH * objectives.ttft * max(0, pace.stalled / objectives.tpot - HEADROOM)
        if engine.local:
            serving -= REMOTE * objectives.ttft
        whole = serving + wait + WORK * prefill * (1 + STALL * min(1, pace.with_prompt / objectives.tpot))
        return Offer(engine, backlog, wait, prefill, serving + backlog + AFFINITY * prefill, whole, pace)

    def prefill_offer(self, job: Job, match: Match, engine: Engine) -> Offer:
        backlog = self.forecast.backlog_seconds(engine, self.now)
        wait = backlog + self.promised.get(engine, 0) + self.forecast.foreign_seconds(engine)
        prefill = self.policy.speeds.prefill_seconds(job.tokens, match.on(engine))
        price, pace = wait + WORK * prefill, None
        if len(engine.jobs) > len(engine.prefilling):  # it has been lent
            pace = self.forecast.pace(engine, 0, prefill, self.now)
            if pace.with_prompt > self.policy.objectives.tpot:
                price += self.policy.objectives.ttft
        return Offer(engine, backlog, wait, prefill, price, price, pace)

    def shortlist(self, engines: list[Engine], match: Match | None = None) -> Iterable[Engine]:
        """The engines worth pricing: the least loaded, those of them with the longest prefixes, and a sidecar's own."""
        if len(engines) <= _SHORTLIST:
            return engines
        loads = self.loads
        loads.update({engine: self._load(engine) for engine in engines if engine not in loads})
        ranked = sorted(engines, key=loads.__getitem__)
        chosen = ranked[: _SHORTLIST // 2]
        for holders in match.best_holders(2) if match else ():
            chosen += islice((engine for engine in ranked if engine.bit & holders), 2)
        return dict.fromkeys(chosen + [engine for engine in self.policy.fleet.local if engine in engines])

    def _load(self, engine: Engine) -> float:
        # Engines that are otherwise equal take turns.
        load = self.forecast.backlog_seconds(engine, self.now) + engine.turn * 1e-15
        if engine.role == "prefill":
            return load + self.forecast.foreign_seconds(engine)
        speeds = self.policy.speeds
        return load + REPLY * speeds.output_tokens * speeds.step_seconds(engine.requests, engine.kv_tokens)

    def _with_room(self, job: Job, match: Match, engines: Iterable[Engine]) -> list[Offer]:
        tokens = job.tokens + self._output_tokens(job)
        roomy = (engine for engine in engines if self.forecast.has_room(engine, tokens))
        return [self.decode_offer(job, match, engine) for engine in islice(roomy, 2 * _SHORTLIST)]

    def _output_tokens(self, job: Job) -> float:
        mean = self.policy.speeds.output_tokens
        return min(job.max_tokens, mean) if job.max_tokens else mean

    def _can_stall(self, offer: Offer) -> bool:
        assert offer.pace
        return not offer.engine.requests or offer.pace.with_prompt <= HEADROOM * self.policy.objectives.tpot

    def _idle_prefill_engine(self, job: Job, match: Match, best: Offer | None) -> Offer | None:
        """When even the best decode engine is full or too slow, a prefill engine that could serve the job in time."""
        limit = HEADROOM * self.policy.objectives.tpot
        if best and not (best.pace and best.pace.step > limit and self.policy.speeds.knows_steps):
            return None
        idle = [
            engine
            for engine in self.policy.fleet.usable["prefill"]
            if not engine.prefilling and engine not in job.avoid and job.revision in (None, engine.revision)
        ]
        offers = self._with_room(job, match, self.shortlist(idle, match))
        able = [offer for offer in offers if offer.pace and offer.pace.stalled <= limit and self._can_stall(offer)]
        return _cheapest_whole(able) if able else None


def _cheapest(offers: list[Offer]) -> Offer:
    return offers[0] if len(offers) == 1 else min(offers, key=lambda offer: (offer.price, offer.engine.turn))


def _cheapest_whole(offers: list[Offer]) -> Offer:
    return offers[0] if len(offers) == 1 else min(offers, key=lambda offer: (offer.whole_price, offer.engine.turn))
