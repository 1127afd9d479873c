"""The KV cache of a simulated engine."""

from collections import OrderedDict
from collections.abc import Sequence


class KVCache:
    """Counts the tokens in use, and keeps blocks that nobody uses until their room is needed.

    A request first allocates room for its tokens. Each full block that it computes is then shared under its hash, and
    counts once however many requests use it.
    """

    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.block_tokens = block_tokens
        self.used_tokens = 0
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    @property
    def free_tokens(self) -> int:
        return self.capacity_tokens - self.used_tokens

    def match(self, blocks: Sequence[int]) -> tuple[int, int]:
        """How many leading blocks are cached, and how many of those are in use and so need no more room."""
        cached = in_use = 0
        for block in blocks:
            if block in self._ref_counts:
                in_use += 1
            elif block not in self._evictable:
                break
            cached += 1
        return cached, in_use

    def allocate(self, tokens: int, cached: Sequence[int] = ()) -> None:
        """Allocate room for tokens, of which the first are in these cached blocks."""
        self.used_tokens += tokens
        if cached:
            self.share(cached)
        free_blocks = max(0, self.free_tokens) // self.block_tokens
        for _ in range(len(self._evictable) - free_blocks):
            self._evictable.popitem(last=False)

    def share(self, blocks: Sequence[int]) -> None:
        """Name blocks for which room has been allocated."""
        for block in blocks:
            if block in self._ref_counts:
                self._ref_counts[block] += 1
                self.used_tokens -= self.block_tokens
            else:
                self._ref_counts[block] = 1
                self._evictable.pop(block, None)

    def clear(self) -> None:
        """Forget the blocks that nobody uses."""
        self._evictable.clear()

    def free(self, tokens: int, shared: Sequence[int]) -> None:
        """Undo `allocate` and `share`. A prompt's tail is evicted before its head, which more requests have."""
        self.used_tokens -= tokens
        for block in reversed(shared):
            if self._ref_counts[block] > 1:
                self._ref_counts[block] -= 1
                self.used_tokens += self.block_tokens
            else:
                del self._ref_counts[block]
                self._evictable[block] = None
