"""Which engines probably hold which prompt prefixes.

The index mirrors vLLM's prefix cache from the prompts that this router sent: least recently used blocks go first, and
a prompt's tail before its head. Each block maps to a bit mask of its holders, so that one search along a prompt
matches it against every engine.
"""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import ASSUMED_KV_TOKENS, Engine

_MAX_CONVERSATION_ENGINES = 4  # a prefix on more engines than this is shared by many, like a system prompt
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # Fibonacci hashing
_HASH_MASK = 2**64 - 1


class _Added(NamedTuple):
    """The end of a prompt, which was new to an engine."""

    blocks: int
    tokens: int


@dataclass(slots=True)
class _Cache:
    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)  # hash to tokens, oldest first
    tokens: int = 0
    # The blocks of each job that the engine has yet to accept. They push out no others until it has.
    provisional: dict[Job, _Added] = field(default_factory=dict)
    provisional_tokens: int = 0
    # Of an engine with a tier in CPU memory, the blocks that are on its GPU as well.
    on_gpu: OrderedDict[int, None] = field(default_factory=OrderedDict)


class PrefixMatch:
    """How much of one prompt each engine holds."""

    __slots__ = ("_prefixes",)

    def __init__(self, prefixes: list[tuple[int, int]]) -> None:
        self._prefixes = prefixes  # tokens, and a mask of the engines that hold at least so many; the longest first

    def tokens_on(self, engine: Engine) -> int:
        for tokens, holders in self._prefixes:
            if holders & engine.index_bit:
                return tokens
        return 0

    def best_holders(self, count: int) -> list[int]:
        """The engines with each of the longest matches, as masks."""
        return [holders for _, holders in self._prefixes[:count]]

    @property
    def shared_tokens(self) -> int:
        """The tokens that more engines hold than one conversation would have reached."""
        for tokens, holders in self._prefixes:
            if holders.bit_count() > _MAX_CONVERSATION_ENGINES:
                return tokens
        return 0

    @property
    def longest_tokens(self) -> int:
        return self._prefixes[0][0] if self._prefixes else 0


class PrefixIndex:
    def __init__(self) -> None:
        self._caches: dict[Engine, _Cache] = {}
        self._holders: dict[int, int] = {}  # a block's hash to a mask of engines
        # Placing a job asks for its match several times.
        self._last_job: Job | None = None
        self._last_match = PrefixMatch([])

    def add(self, engine: Engine) -> None:
        taken = {other.index_bit for other in self._caches}
        bit = 1
        while bit in taken:
            bit <<= 1
        engine.index_bit = bit
        self._caches[engine] = _Cache()

    def remove(self, engine: Engine) -> None:
        self._evict(self._caches.pop(engine), engine.index_bit, 0)
        engine.index_bit = 0
        self._last_job = None

    def match(self, job: Job) -> PrefixMatch:
        if job is not self._last_job:
            self._last_match = PrefixMatch(self._cached_prefixes(job))
            self._last_job = job
        return self._last_match

    def offloaded_tokens(self, job: Job, engine: Engine) -> int:
        """The part of a job's match that an engine must reload from CPU memory."""
        if not engine.offload_tokens:
            return 0
        on_gpu = self._caches[engine].on_gpu
        depth = bisect.bisect_left(job.blocks, True, key=lambda block: block not in on_gpu)
        return max(0, self.match(job).tokens_on(engine) - depth * _block_tokens(job))

    def record(self, job: Job, engine: Engine) -> None:
        """A prompt has been sent. `settle` must follow."""
        self._last_job = None
        if not job.blocks:
            return
        cache = self._caches[engine]
        block_tokens = _block_tokens(job)
        # The loop runs for every block of every request, so it uses only local names.
        blocks = cache.blocks
        holders = self._holders
        bit = engine.index_bit
        blocks_before = len(blocks)
        for block in reversed(job.blocks):
            if block in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = block_tokens
                if block in holders:
                    holders[block] |= bit
                else:
                    holders[block] = bit
        new_blocks = len(blocks) - blocks_before
        added = _Added(new_blocks, new_blocks * block_tokens)
        cache.provisional[job] = added
        cache.provisional_tokens += added.tokens
        cache.tokens += added.tokens
        if engine.offload_tokens:
            _load_to_gpu(cache, job, engine)

    def settle(self, job: Job, engine: Engine, *, accepted: bool) -> None:
        """Keeps what a job added to an engine's cache, or takes it out again. Further calls do nothing."""
        cache = self._caches.get(engine)
        added = cache.provisional.pop(job, None) if cache else None
        if not (cache and added and added.blocks):
            return
        self._last_job = None
        cache.provisional_tokens -= added.tokens
        limit_tokens = engine.cache_tokens + cache.provisional_tokens
        if not accepted:
            unwanted = [block for block in job.blocks[-added.blocks :] if block in cache.blocks]
            for block in unwanted:
                cache.blocks.move_to_end(block, last=False)
            limit_tokens = cache.tokens - sum(cache.blocks[block] for block in unwanted)
        self._evict(cache, engine.index_bit, limit_tokens)

    def _cached_prefixes(self, job: Job) -> list[tuple[int, int]]:
        """Each length at which some engines stop matching."""
        if not job.blocks or job.blocks[0] not in self._holders:
            return []
        block_tokens = _block_tokens(job)
        matching = self._holders[job.blocks[0]]
        prefixes = []
        depth = 0
        while matching:
            depth = self._depth_on_all(matching, job.blocks, depth + 1)
            if depth == len(job.blocks):
                prefixes.append((min(job.tokens, depth * block_tokens), matching))
                break
            prefixes.append((depth * block_tokens, matching))
            matching &= self._holders.get(job.blocks[depth], 0)
        prefixes.reverse()
        return prefixes

    def _depth_on_all(self, engines: int, blocks: Sequence[int], least: int) -> int:
        """A tail is evicted before its head, so an engine that holds a block holds all those before it."""
        holders = self._holders
        return bisect.bisect_left(blocks, True, least, key=lambda block: holders.get(block, 0) & engines != engines)

    def _evict(self, cache: _Cache, bit: int, max_tokens: float) -> None:
        holders = self._holders
        blocks = cache.blocks
        tokens = cache.tokens
        while tokens > max_tokens:
            oldest, block_tokens = blocks.popitem(False)
            tokens -= block_tokens
            other_holders = holders.pop(oldest) ^ bit
            if other_holders:
                holders[oldest] = other_holders
        cache.tokens = tokens


def hashed_engine(job: Job, match: PrefixMatch, engines: list[Engine]) -> Engine | None:
    """The engine that every router would pick for this conversation, by rendezvous hashing, with no word between them.

    A conversation is known by the name that its client gives it, or else by its first block after any shared prefix.
    """
    key = job.session_name
    if key is None and job.session:
        key = job.session.key
    if key is None:
        depth = match.shared_tokens // _block_tokens(job)
        if depth >= len(job.blocks):
            return None
        key = job.blocks[depth]
    scores = [((key ^ engine.name_hash) * _HASH_MULTIPLIER) & _HASH_MASK for engine in engines]
    return engines[scores.index(max(scores))] if engines else None


def _load_to_gpu(cache: _Cache, job: Job, engine: Engine) -> None:
    on_gpu = cache.on_gpu
    for block in reversed(job.blocks):
        on_gpu[block] = None
        on_gpu.move_to_end(block)
    blocks_that_fit = (engine.capacity_tokens or ASSUMED_KV_TOKENS) * len(cache.blocks) / cache.tokens
    while len(on_gpu) > blocks_that_fit:
        on_gpu.popitem(last=False)


def _block_tokens(job: Job) -> int:
    """The size of a job's blocks. The tail of its prompt, half a block on average, has no hash."""
    return max(1, int(job.tokens / (len(job.blocks) + 0.5)))
