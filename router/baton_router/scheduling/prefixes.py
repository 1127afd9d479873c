"""Which engines probably hold which prompt prefixes.

The index mirrors vLLM's cache from the prompts that this router sent: least recently used blocks go first, and a
prompt's tail before its head. Each block maps to a bit mask of its holders, so that one walk along a prompt matches it
against the whole fleet.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from baton_router.scheduling.ledger import ASSUMED_KV_TOKENS, Engine, Job


@dataclass(slots=True)
class _Cache:
    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)  # hash to tokens, oldest first
    tokens: int = 0


def _block_tokens(job: Job) -> int:
    """The size of a job's blocks. The tail of its prompt, half a block on average, has no hash."""
    return max(1, int(job.tokens / (len(job.blocks) + 0.5)))


class Match:
    """How much of one prompt each engine holds."""

    __slots__ = ("_tiers",)

    def __init__(self, tiers: list[tuple[int, int]]) -> None:
        self._tiers = tiers  # tokens, and the engines that hold at least so many; the longest first

    def on(self, engine: Engine) -> int:
        for tokens, holders in self._tiers:
            if holders & engine.bit:
                return tokens
        return 0

    def best_holders(self, count: int) -> list[int]:
        """The engines with each of the longest matches, as masks."""
        return [holders for _, holders in self._tiers[:count]]

    @property
    def longest(self) -> int:
        return self._tiers[0][0] if self._tiers else 0


class PrefixIndex:
    def __init__(self) -> None:
        self._caches: dict[Engine, _Cache] = {}
        self._holders: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, engine: Engine) -> None:
        taken = {other.bit for other in self._caches}
        engine.bit = next(1 << n for n in itertools.count() if 1 << n not in taken)
        self._caches[engine] = _Cache()

    def remove(self, engine: Engine) -> None:
        self._trim(self._caches.pop(engine), engine.bit, 0)
        engine.bit = 0

    def match(self, job: Job) -> Match:
        tiers: list[tuple[int, int]] = []
        holders_of = self._holders.get
        if job.blocks and (holders := holders_of(job.blocks[0], 0)):
            size = _block_tokens(job)
            for depth, block in enumerate(job.blocks):
                if (deeper := holders & holders_of(block, 0)) != holders:
                    tiers.append((depth * size, holders))
                    if not (holders := deeper):
                        break
            else:
                tiers.append((min(job.tokens, len(job.blocks) * size), holders))
            tiers.reverse()
        return Match(tiers)

    def record(self, job: Job, engine: Engine) -> None:
        if not job.blocks:
            return
        cache, holders, size = self._caches[engine], self._holders, _block_tokens(job)
        blocks, bit, before = cache.blocks, engine.bit, len(cache.blocks)
        for block in reversed(job.blocks):
            if block in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = size
                holders[block] = holders[block] | bit if block in holders else bit
        cache.tokens += (len(blocks) - before) * size
        self._trim(cache, bit, engine.capacity_tokens or ASSUMED_KV_TOKENS)

    def _trim(self, cache: _Cache, bit: int, limit_tokens: float) -> None:
        holders, tokens, pop = self._holders, cache.tokens, cache.blocks.popitem
        while tokens > limit_tokens:
            block, size = pop(False)
            tokens -= size
            if others := holders.pop(block) ^ bit:
                holders[block] = others
        cache.tokens = tokens
