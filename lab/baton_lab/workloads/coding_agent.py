"""Generates sessions with the shape of a real coding agent's.

The figures are from the 297 sessions of kv-cache-tester (Callan Fox, Apache-2.0) that start within 200,000 tokens.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from baton_lab.workloads.request import Part, Request

# Each row below holds these quantiles. The last steps are narrow, as a line to an outlier would inflate the mean.
_SHARES = (0, 0.05, 0.1, 0.25, 0.5, 0.625, 0.75, 0.9, 0.95, 0.975, 0.99, 0.998, 1)
_FIRST_PROMPT_TOKENS = (
    8192,
    13_000,
    15_000,
    18_000,
    21_000,
    28_000,
    66_000,
    110_000,
    130_000,
    140_000,
    180_000,
    190_000,
    200_000,
)
_ANSWER_TOKENS = (1, 87, 100, 140, 220, 290, 410, 890, 1500, 2400, 3800, 6500, 16_000)
_NEW_TOKENS = (1, 1, 1, 41, 270, 490, 970, 2800, 5000, 8700, 15_000, 34_000, 60_000)
_TURNS = (2, 7, 10, 24, 56, 75, 100, 160, 210, 280, 410, 460, 500)
_PAUSE_SECONDS = (0, 3, 4, 5, 10, 16, 34, 60, 60, 60, 60, 60, 60)
_MEAN_PAUSE_SECONDS = 21

# One turn in fifty changes the start of the prompt, and those turns are 40% of the tokens that no cache can hold.
_SUMMARIZED_ABOVE_TOKENS = 165_000
_SUMMARY_SHARE = 0.25
_EDITED_SHARE = 0.012

DEFAULTS: dict[str, object] = {
    "input_tokens": f"{_FIRST_PROMPT_TOKENS[0]}-{_FIRST_PROMPT_TOKENS[-1]}",
    "output_tokens": f"{_ANSWER_TOKENS[0]}-{_ANSWER_TOKENS[-1]}",
    "prefix_tokens": 8192,
    "turns": f"{_TURNS[0]}-{_TURNS[-1]}",
    "turn_tokens": f"{_NEW_TOKENS[0]}-{_NEW_TOKENS[-1]}",
    "pause": f"{_MEAN_PAUSE_SECONDS}s",
    "max_length": 200_000,
}


@dataclass(frozen=True)
class CodingAgent:
    """Each recorded distribution is stretched over the range that is given for it, so a smaller one keeps its skew."""

    input_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    turn_tokens: tuple[int, int]
    turns: tuple[int, int]
    prefix_tokens: int
    prefixes: int
    pause_seconds: float
    max_length: int

    def sessions(self, seed: int) -> Iterator[list[Request]]:
        """Without end. Each is a list of turns that are not yet linked."""
        rng = random.Random(seed)
        while True:
            yield list(self._session(rng))

    def _session(self, rng: random.Random) -> Iterator[Request]:
        prefix = (Part(rng.randrange(self.prefixes), self.prefix_tokens),) if self.prefix_tokens else ()
        own_id = rng.getrandbits(60)
        input_tokens = self._first_prompt_tokens(rng)
        [turns] = _draw(_TURNS, self.turns, 1, rng)
        answers = _draw(_ANSWER_TOKENS, self.output_tokens, turns, rng)
        additions = _draw(_NEW_TOKENS, self.turn_tokens, turns, rng)
        pause_seconds = 0.0
        for output_tokens, new_tokens in zip(answers, additions, strict=True):
            parts = (*prefix, Part(own_id, input_tokens - self.prefix_tokens))
            yield Request(pause_seconds, input_tokens, output_tokens, parts, system_parts=len(prefix))
            if input_tokens > _SUMMARIZED_ABOVE_TOKENS:
                input_tokens = max(self.prefix_tokens, round(input_tokens * _SUMMARY_SHARE))
                own_id = rng.getrandbits(60)
            elif rng.random() < _EDITED_SHARE:
                own_id = rng.getrandbits(60)
            input_tokens += output_tokens + new_tokens
            if input_tokens > self.max_length:
                return
            recorded_seconds = float(np.interp(rng.random(), _SHARES, _PAUSE_SECONDS))
            pause_seconds = recorded_seconds * self.pause_seconds / _MEAN_PAUSE_SECONDS

    def _first_prompt_tokens(self, rng: random.Random) -> int:
        """Sessions that would start above the length limit are left out."""
        lengths = _stretched(_FIRST_PROMPT_TOKENS, self.input_tokens)
        share_within_limit = np.interp(self.max_length, lengths, _SHARES)
        return round(np.interp(rng.random() * share_within_limit, _SHARES, lengths))


def _draw(recorded: tuple[int, ...], span: tuple[int, int], count: int, rng: random.Random) -> list[int]:
    shares = [rng.random() for _ in range(count)]
    return [round(value) for value in np.interp(shares, _SHARES, _stretched(recorded, span)).tolist()]


def _stretched(recorded: tuple[int, ...], span: tuple[int, int]) -> list[float]:
    low, high = span
    return [low + (value - recorded[0]) * (high - low) / (recorded[-1] - recorded[0]) for value in recorded]
