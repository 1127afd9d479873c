"""Predicts, from the ledger and the learnt speeds, what an engine would make of one more request."""

import math
from typing import NamedTuple

from baton_core.pool.scheduling import Objectives
from baton_router.scheduling.ledger import Engine, Job
from baton_router.scheduling.speeds import Speeds

KV_LIMIT = 0.95  # the rest is for running replies to grow into
UNKNOWN_PROMPT = 0.4  # the time, in TTFT objectives, allowed for a prompt of which nothing is known
SHORT_REPLY = 0.15  # stalls are spread over a reply of this share of the mean length


class Pace(NamedTuple):
    """Seconds per token on one engine."""

    step: float  # if it read no prompts
    stalled: float  # with the prompts that it has lately been given
    with_prompt: float  # with one more


class Forecast:
    def __init__(self, speeds: Speeds, objectives: Objectives) -> None:
        self._speeds, self._tpot, self._ttft = speeds, objectives.tpot, objectives.ttft

    def foreign_seconds(self, engine: Engine) -> float:
        """A guess at how long a prefill engine needs for other routers' prompts."""
        if not (engine.unseen_requests and engine.sample):
            return 0
        # A scrape shows the tokens of a prompt that is being read, but only the number of those that wait.
        running = self._speeds.prefill_seconds(max(0, engine.unseen_tokens))
        unknown = UNKNOWN_PROMPT * self._ttft
        waiting = min(engine.sample.waiting or 0, engine.unseen_requests - (running > unknown / 20))
        return running + unknown * max(0, waiting)

    @staticmethod
    def has_room(engine: Engine, tokens: float) -> bool:
        capacity = engine.capacity_tokens
        # No estimate, however far off, makes a request wait for more than half of the cache.
        return not capacity or engine.kv_tokens + min(tokens, capacity / 2) <= KV_LIMIT * capacity

    def pace(self, engine: Engine, tokens: float, prefill_seconds: float, now: float) -> Pace:
        """A step that reads a prompt stalls every reply on the engine, and short replies feel it most."""
        step = self._speeds.step_seconds(engine.requests + 1, engine.kv_tokens + tokens)
        horizon = self._horizon_seconds()
        decoding = 1 - self._recent_prefill_seconds(engine, horizon, now) / horizon
        return Pace(step, step / max(0.1, decoding), step / max(0.1, decoding - prefill_seconds / horizon))

    def spare_prefill_seconds(self, engine: Engine, limit_seconds: float, now: float) -> float:
        """The longest prefill that keeps the engine's pace within a limit."""
        pace = self.pace(engine, 0, 0, now)
        return (
            self._horizon_seconds() * (pace.step / pace.stalled - pace.step / limit_seconds) if pace.step else math.inf
        )

    def note_prefill(self, engine: Engine, job: Job, now: float) -> None:
        recent = self._recent_prefill_seconds(engine, self._horizon_seconds(), now)
        engine.recent_prefill_seconds, engine.recent_prefill_at = recent + job.prefill_seconds, now

    def _horizon_seconds(self) -> float:
        return max(4, SHORT_REPLY * self._speeds.output_tokens) * self._tpot

    @staticmethod
    def _recent_prefill_seconds(engine: Engine, horizon_seconds: float, now: float) -> float:
        return engine.recent_prefill_seconds * math.exp(min(0, engine.recent_prefill_at - now) / horizon_seconds)
