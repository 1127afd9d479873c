"""A request inside the engine model, and what can happen to it there."""

import math
from dataclasses import dataclass, field
from enum import Enum


class Event(Enum):
    PULLED = "pulled"  # the KV cache has arrived, so its source may release the lease
    FIRST_TOKEN = "first token"
    FINISHED = "finished"
    EXPIRED = "expired"  # nobody claimed the lease


@dataclass(slots=True, eq=False)
class Sequence:
    """One request on one engine."""

    prompt_tokens: int
    output_tokens: int
    blocks: list[int] = field(default_factory=list)  # chained hashes of its full blocks, as far as they are known
    lease: bool = False  # a prefill step: the blocks stay pinned after it finishes
    pull: bool = False  # a decode step: the prompt's KV cache comes from another engine
    owner: object = None

    # The model fills these in for its caller.
    cached_tokens: int = 0
    reloaded_tokens: int = 0  # the cached ones that came from CPU memory
    pulled_tokens: int = 0
    added_at: float = math.nan
    admitted_at: float = math.nan
    loaded_at: float = math.nan  # when its KV cache arrived, if it pulled or reloaded any
    first_token_at: float = math.nan
    finished_at: float = math.nan

    # The rest is the model's own.
    generated_tokens: int = 0  # stale while it decodes; see `EngineModel.generated`
    last_step: int = 0  # while it decodes, the step that will finish it
    computed_tokens: int = 0
    shared_blocks: int = 0  # how many of `blocks` it holds in the cache
    held_tokens: int = 0  # those for which it has room; stale while it decodes
