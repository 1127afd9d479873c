"""Timing profiles: how fast one engine runs one model on one kind of hardware."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from baton_core.documents import parse, read_document
from baton_core.errors import InputError
from baton_core.schema import Duration, Schema

DEFAULT_PROFILE = "h200-llama-8b"
_BUILT_IN = Path(__file__).with_name("profiles")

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

    def seconds(
        self, prefill_tokens: float = 0, prefill_pairs: float = 0, decoding: float = 0, context_tokens: float = 0
    ) -> float:
        return (
            self.base_ms
            + self.prefill_token_ms * prefill_tokens
            + self.prefill_pair_ms * prefill_pairs
            + self.decode_request_ms * decoding
            + self.decode_context_ms * context_tokens
        ) / 1000


class Profile(Schema):
    format_version: Literal[1]
    """The version of this file format."""
    name: str = Field(min_length=1)
    """What tables and reports call this profile."""
    model: str | None = None
    """The model that was measured, as a pool's `spec.model.name` would give it."""
    gpus: int = Field(1, ge=1)
    """The GPUs of one engine, which is its tensor parallelism."""
    source: str = ""
    """Where the timings came from."""
    step: StepTime
    """The time of one step."""
    request_ms: Cost = 0.0
    """What each request spends outside the steps, on HTTP and tokenizing."""
    kv_tokens: int = Field(ge=64)
    """The tokens that fit in the KV cache."""
    kv_bytes_per_token: int = Field(ge=1)
    """The size of one token's KV cache, over all the engine's GPUs."""
    transfer_gigabytes_per_second: Cost = Field(25.0, gt=0)
    """The speed at which one engine pulls KV cache."""
    reload_gigabytes_per_second: Cost = Field(25.0, gt=0)
    """The speed at which each GPU reloads KV cache from CPU memory. The default is that of 16 lanes of PCIe 4."""
    max_sequences: int = Field(1024, ge=1)
    """The most requests in one step, where the pool does not say."""
    max_batched_tokens: int = Field(8192, ge=1)
    """The most tokens in one step, where the pool does not say."""
    startup: Duration | None = None
    """The time from starting an engine to its first step."""

    def prefill_seconds(self, prompt_tokens: int) -> float:
        """The time to the first token of an uncached prompt on an idle engine."""
        extra_steps = (prompt_tokens - 1) // self.max_batched_tokens
        fixed_ms = self.request_ms + extra_steps * self.step.base_ms
        return fixed_ms / 1000 + self.step.seconds(prompt_tokens, prompt_tokens**2 / 2)

    def transfer_seconds(self, tokens: int) -> float:
        return tokens * self.kv_bytes_per_token / (self.transfer_gigabytes_per_second * 1e9)

    def reload_seconds(self, tokens: int) -> float:
        return tokens * self.kv_bytes_per_token / (self.reload_gigabytes_per_second * 1e9 * self.gpus)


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
