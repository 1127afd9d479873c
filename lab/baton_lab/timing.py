"""Timing profiles: how fast one engine runs one model on one kind of hardware."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from baton_core.documents import parse, read_document
from baton_core.errors import InputError
from baton_core.schema import Duration, Schema

DEFAULT_PROFILE = "h200-llama-8b"
_BUILT_IN = Path(__file__).with_name("profiles")
_LONGEST_SHARE_OF_KV = 0.8  # an estimate of the room is not exact

Cost = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class StepTime(Schema):
    """One engine step takes the sum of these terms."""

    base_ms: Cost = Field(gt=0)
    """For every step."""
    prefill_token_ms: Cost = 0.0
    """For each prompt token computed."""
    prefill_pair_ms: Cost = 0.0
    """For each pair of a prompt token computed and a token before it."""
    decode_request_ms: Cost = 0.0
    """For each request that is decoding."""
    decode_context_ms: Cost = 0.0
    """For each token in the context of a request that is decoding."""
    batch_ms: tuple[Cost, ...] | None = Field(None, min_length=2, max_length=32)
    """For a step of 1, 2, 4, 8 and so on tokens, counting prompt tokens and decoding requests alike.

    Matrix products are not linear in the batch. A few tokens cost no more than one, since they read the same weights,
    unless they go to different experts. The points are joined by straight lines, and the last line goes on.
    """

    @field_validator("batch_ms")
    @classmethod
    def _never_falls(cls, points: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if points and list(points) != sorted(points):
            raise ValueError("a larger step cannot be faster, so no time may be below the one before it")
        return points

    def seconds(
        self, prefill_tokens: float = 0, prefill_pairs: float = 0, decoding: float = 0, context_tokens: float = 0
    ) -> float:
        milliseconds = (
            self.base_ms
            + self.prefill_token_ms * prefill_tokens
            + self.prefill_pair_ms * prefill_pairs
            + self.decode_request_ms * decoding
            + self.decode_context_ms * context_tokens
        )
        if self.batch_ms:
            milliseconds += _on_curve(self.batch_ms, prefill_tokens + decoding)
        return milliseconds / 1000

    def slowed(self, factor: float) -> "StepTime":
        """Every step takes so many times as long."""
        terms = {name: ms * factor for name, ms in self if name != "batch_ms"}
        return StepTime(**terms, batch_ms=self.batch_ms and tuple(ms * factor for ms in self.batch_ms))

    def with_heavier_tokens(self, weight: int) -> "StepTime":
        """Each token costs what so many did."""
        terms = {name: ms * weight for name, ms in self if name not in ("base_ms", "batch_ms")}
        curve = self.batch_ms
        if curve:
            curve = tuple(_on_curve(curve, weight << doublings) for doublings in range(len(curve)))
        return StepTime(**terms, base_ms=self.base_ms, batch_ms=curve)


def _on_curve(points: tuple[float, ...], tokens: float) -> float:
    if tokens <= 1:
        return points[0]
    index = min(int(tokens).bit_length(), len(points) - 1) - 1
    return points[index] + (points[index + 1] - points[index]) * (tokens / (1 << index) - 1)


class Profile(Schema):
    format_version: Literal[1]
    """The version of this file format."""
    name: str = Field(min_length=1)
    """What tables and reports call this profile."""
    model: str | None = None
    """The model that was measured, as a pool's `spec.model.name` would give it."""
    quantization: str | None = None
    """The `spec.model.quantization` that the timings are for."""
    kv_cache_dtype: str | None = None
    """The `spec.model.kvCacheDtype` that the timings are for."""
    max_length: int | None = Field(None, ge=2)
    """The model's own limit on the tokens of a request."""
    gpus: int = Field(1, ge=1)
    """The GPUs of one data-parallel rank, which is its tensor parallelism."""
    data_parallel: int | None = Field(None, ge=1)
    """The ranks of one engine, if it has several. The figures below are each rank's."""
    expert_parallel: bool | None = None
    """The experts are spread over all of an engine's GPUs."""
    nodes: int | None = Field(None, ge=1)
    """The machines that one engine spans, if it spans several."""
    source: str = ""
    """Where the timings came from."""
    accuracy: str | None = None
    """What is known of their error on real GPUs. `baton plan` prints it."""
    step: StepTime
    """The time of one step."""
    request_ms: Cost = 0.0
    """What each request spends outside the steps, on HTTP and tokenizing."""
    kv_tokens: int = Field(ge=64)
    """The tokens that fit in the KV cache."""
    kv_bytes_per_token: int = Field(ge=1)
    """The size of one token's KV cache, over all the engine's GPUs."""
    transfer_gigabytes_per_second: Cost = Field(25.0, gt=0)
    """The speed at which one rank pulls KV cache."""
    reload_gigabytes_per_second: Cost = Field(25.0, gt=0)
    """The speed at which each GPU reloads KV cache from CPU memory. The default is that of 16 lanes of PCIe 4."""
    max_sequences: int = Field(1024, ge=1)
    """The most requests in one step, where the pool does not say."""
    max_batched_tokens: int = Field(8192, ge=1)
    """The most tokens in one step, where the pool does not say."""
    startup: Duration | None = None
    """The time from starting an engine to its first step."""

    @property
    def ranks(self) -> int:
        return self.data_parallel or 1

    @property
    def engine_gpus(self) -> int:
        return self.gpus * self.ranks

    @property
    def length_limit(self) -> int | None:
        """A `spec.model.maxLength` that vLLM will start with. It refuses one that does not fit in the KV cache."""
        return self.max_length and min(self.max_length, int(_LONGEST_SHARE_OF_KV * self.kv_tokens))

    @property
    def link_gigabytes_per_second(self) -> float:
        """Into one engine, whose ranks share it."""
        return self.transfer_gigabytes_per_second * self.ranks

    def prefill_seconds(self, prompt_tokens: int, cached_tokens: int = 0) -> float:
        """The time to the first token of a prompt on an idle engine."""
        tokens = prompt_tokens - cached_tokens
        full_steps = (tokens - 1) // self.max_batched_tokens
        last_chunk = tokens - full_steps * self.max_batched_tokens
        full_steps_seconds = full_steps * self.step.seconds(self.max_batched_tokens)
        pairs = tokens * (cached_tokens + tokens / 2)
        return self.request_ms / 1000 + full_steps_seconds + self.step.seconds(last_chunk, pairs)

    def transfer_seconds(self, tokens: int) -> float:
        return tokens * self.kv_bytes_per_token / (self.transfer_gigabytes_per_second * 1e9)

    def reload_seconds(self, tokens: int) -> float:
        return tokens * self.kv_bytes_per_token / (self.reload_gigabytes_per_second * 1e9 * self.gpus)

    def with_link(self, gigabytes_per_second: float) -> "Profile":
        return self.model_copy(update={"transfer_gigabytes_per_second": gigabytes_per_second / self.ranks})

    def with_heavier_tokens(self, weight: int) -> "Profile":
        """An engine that one request in so many loads as all of them load this one. It is quicker to simulate."""
        changes = {
            "step": self.step.with_heavier_tokens(weight),
            "kv_tokens": self.kv_tokens // weight,
            "kv_bytes_per_token": self.kv_bytes_per_token * weight,
            "max_sequences": self.max_sequences // weight,
            "max_batched_tokens": self.max_batched_tokens // weight,
        }
        return self.model_copy(update=changes)


def steady_profile(step_seconds: float = 1e-6, *, kv_tokens: int = 2_000_000) -> Profile:
    """An engine whose every step takes the same time. By default it is as good as instant."""
    step = StepTime(base_ms=step_seconds * 1000)
    return Profile(format_version=1, name="steady", step=step, kv_tokens=kv_tokens, kv_bytes_per_token=1024)


def built_in_profiles() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_profile(name_or_path: str | Path = DEFAULT_PROFILE) -> Profile:
    """A profile that comes with Baton, by its name, or one from a file."""
    path = _BUILT_IN / f"{name_or_path}.yaml" if name_or_path in built_in_profiles() else Path(name_or_path)
    if not path.exists():
        raise InputError(f"{name_or_path} is neither a file nor a built-in profile ({', '.join(built_in_profiles())})")
    document = read_document(path)
    version = str(document.get("formatVersion"))
    if version == "1":
        document["formatVersion"] = 1  # it may have been quoted
    elif version.isdecimal():
        raise InputError(f"{path}: formatVersion is {version}, and this version of Baton reads only 1. Upgrade Baton.")
    return parse(Profile, document, str(path))
