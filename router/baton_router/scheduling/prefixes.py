"""Which engines probably hold which prompt prefixes.

The index mirrors vLLM's cache from the prompts that this router sent: least recently used blocks go first, and a
prompt's tail before its head. Each block maps to a bit mask of its holders, so that one walk along a prompt matches it
against the whole fleet.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from baton_router.scheduling.ledger import ASSUMED_KV_TOKENS, Engine, Job

_COMMON_HOLDERS = 4
_MIX, _WORD = 0x9E3779B97F4A7C15, 2**64 - 1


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
    def common(self) -> int:
        """The tokens that more engines hold than one conversation would have reached."""
        return next((tokens for tokens, holders in self._tiers if holders.bit_count() > _COMMON_HOLDERS), 0)

    @property
    def longest(self) -> int:
        return self._tiers[0][0] if self._tiers else 0


def home(job: Job, match: Match, engines: list[Engine]) -> Engine | None:
    """The engine that every router would pick for this conversation, by rendezvous hashing, with no word between them.

    A conversation is known by its first block after any prefix that is common enough to be on many engines.
    """
    depth = match.common // _block_tokens(job) if job.blocks else 0
    if depth >= len(job.blocks) or not engines:
        return None
    block = job.blocks[depth]
    return max(engines, key=lambda engine: (block ^ engine.salt) * _MIX & _WORD)


class PrefixIndex:
    def __init__(self) -> None:
        self._caches: dict[Engine, _Cache] = {}
        self._holders: dict[int, int] = {}
        self._last: tuple[Job, Match] | None = None  # placing a job asks for its match several times

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, engine: Engine) -> None:
        taken = {other.bit for other in self._caches}
        engine.bit = next(1 << n for n in itertools.count() if 1 << n not in taken)
        self._caches[engine] = _Cache()

    def remove(self, engine: Engine) -> None:
        self._trim(self._caches.pop(engine), engine.bit, 0)
        engine.bit, self._last = 0, None

    def match(self, job: Job) -> Match:
        if self._last and self._last[0] is job:
            return self._last[1]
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
        self._last = job, Match(tiers)
        return self._last[1]

    def record(self, job: Job, engine: Engine) -> None:
        self._last = None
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
