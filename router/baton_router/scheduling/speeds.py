"""A pool's speed, learnt from its traffic."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.vllm.metrics import Sample
from baton_router.scheduling.ledger import Engine, Job

_MEMORY = 0.99  # the weight that a measurement keeps each time another arrives
_SPELL_JOBS = 8


class _Fit:
    """Seconds as a sum of three terms, by least squares on relative error, with no coefficient below zero.

    The traffic may never tell the terms apart, as when all prompts have one length. So the fit is drawn weakly toward
    the shape of a prior, scaled to the speed that is seen.
    """

    def __init__(self, prior: Sequence[float]) -> None:
        self.terms = list(prior)
        self.measurements = 0
        self._prior = prior
        self._products = [0.0] * 6
        self._sums = [0.0] * 3
        self._solve_at = 1

    def add(self, x: float, y: float, z: float, seconds: float) -> None:
        a, b, c = self.terms
        scale = (seconds + a * x + b * y + c * z) / 2 if self.measurements else seconds
        if seconds <= 0 or scale <= 0:
            return
        x, y, z, seconds = x / scale, y / scale, z / scale, seconds / scale
        xx, xy, xz, yy, yz, zz = self._products
        xs, ys, zs = self._sums
        m = _MEMORY
        self._products = [
            m * xx + x * x,
            m * xy + x * y,
            m * xz + x * z,
            m * yy + y * y,
            m * yz + y * z,
            m * zz + z * z,
        ]
        self._sums = [m * xs + x * seconds, m * ys + y * seconds, m * zs + z * seconds]
        self.measurements += 1
        if self.measurements >= self._solve_at:
            self._solve_at += min(16, 1 + self.measurements // 8)
            self._solve()

    def _solve(self) -> None:
        xx, xy, xz, yy, yz, zz = self._products
        xs, ys, zs = self._sums
        p, q, r = self._prior
        scale = (p * xs + q * ys + r * zs) / (
            p * p * xx + q * q * yy + r * r * zz + 2 * (p * q * xy + p * r * xz + q * r * yz)
        )
        a, b, c = self.terms if self.measurements > 1 else (p * scale, q * scale, r * scale)
        pull = 0.002
        xs, ys, zs = xs + pull * xx * p * scale, ys + pull * yy * q * scale, zs + pull * zz * r * scale
        xx, yy, zz = ((1 + pull) * square or 1 for square in (xx, yy, zz))
        for _ in range(12):
            a = max(0, (xs - xy * b - xz * c) / xx)
            b = max(0, (ys - xy * a - yz * c) / yy)
            c = max(0, (zs - xz * a - yz * b) / zz)
        self.terms = [a, b, c]


@dataclass(slots=True)
class _Spell:
    """A stretch of time in which an engine always had a prompt to read. Timing these needs no guess at batching."""

    began_at: float
    jobs: int = 0
    tokens: float = 0
    attention: float = 0


class Speeds:
    def __init__(self) -> None:
        # The priors are a mid-sized model on a data-centre GPU. The first measurement rescales them.
        self._prefill = _Fit((0.02, 4e-5, 2e-9))  # per spell, per token, per pair of tokens that attend
        self._step = _Fit((0.01, 1e-4, 5e-8))  # per step, per request, per token of context
        self._spells: dict[Engine, _Spell] = {}
        self.tokens_per_estimate = 1.0
        self.output_tokens = 256.0  # the mean of recent replies

    @property
    def knows_prefill(self) -> bool:
        return self._prefill.measurements > 0

    @property
    def knows_steps(self) -> bool:
        return self._step.measurements > 0

    @property
    def overhead_seconds(self) -> float:
        """The part of a prefill's time that does not grow with the prompt, and that prompts sent together share."""
        return self._prefill.terms[0]

    def prefill_seconds(self, tokens: float, cached_tokens: float = 0) -> float:
        """The engine time that a prompt takes."""
        _, linear, attention = self._prefill.terms
        return (tokens - cached_tokens) * (linear + attention * (tokens + cached_tokens) / 2)

    def step_seconds(self, requests: float, kv_tokens: float) -> float:
        """The time per token on an engine that only decodes."""
        fixed, per_request, per_token = self._step.terms
        return fixed + per_request * requests + per_token * kv_tokens

    def began_prefill(self, engine: Engine, now: float) -> None:
        if not engine.prefilling:
            self._spells[engine] = _Spell(now)

    def ended_prefill(self, engine: Engine, tokens: int, cached_tokens: int, now: float) -> None:
        if not (spell := self._spells.get(engine)):
            if engine.prefilling and engine.usable:
                self._spells[engine] = _Spell(now)
            return
        spell.jobs += 1
        spell.tokens += tokens - cached_tokens
        spell.attention += (tokens * tokens - cached_tokens * cached_tokens) / 2
        if not engine.prefilling or spell.jobs >= _SPELL_JOBS or not self.knows_prefill:
            self._prefill.add(1, spell.tokens, spell.attention, now - spell.began_at)
            self._spells[engine] = _Spell(now)

    def forget(self, engine: Engine) -> None:
        """Drops the engine's current spell, which cannot be timed."""
        self._spells.pop(engine, None)

    def counted(self, job: Job, prompt_tokens: int) -> None:
        """Corrects later estimates. The steps are small, since an image can make one estimate wrong by far."""
        ratio = prompt_tokens / max(1, job.prompt_tokens) / self.tokens_per_estimate
        self.tokens_per_estimate *= 1 + 0.05 * min(0.3, max(-0.3, ratio - 1))

    def replied(self, output_tokens: int) -> None:
        self.output_tokens += 0.02 * (output_tokens - self.output_tokens)

    def stepped(self, engine: Engine, after: Sample, now: float) -> None:
        """Learns from the gaps between tokens since the engine's last sample, less the time that prompts took."""
        before, elapsed = engine.sample, now - engine.sampled_at
        if (
            not before
            or not engine.capacity_tokens
            or engine.read_since_sample_seconds + engine.prefill_seconds >= elapsed / 2
        ):
            return
        if before.token_gaps is None or after.token_gaps is None or after.token_gaps <= before.token_gaps:
            return
        if before.running and after.running and before.kv_usage and after.kv_usage:
            seconds = (after.token_gap_seconds or 0) - (before.token_gap_seconds or 0)
            requests, usage = (before.running + after.running) / 2, (before.kv_usage + after.kv_usage) / 2
            seconds *= 1 - engine.read_since_sample_seconds / elapsed
            self._step.add(
                1, requests, usage * engine.capacity_tokens, seconds / (after.token_gaps - before.token_gaps)
            )
