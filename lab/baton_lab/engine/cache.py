"""The KV cache of a simulated engine."""

from collections import OrderedDict
from collections.abc import Sequence


class KVCache:
    """Counts the tokens in use, and keeps blocks that nobody uses until their room is needed.

    A request first takes room for its tokens. Each full block that it computes is then shared under its hash, and
    counts once however many requests use it.
    """

    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.block_tokens = block_tokens
        self.used_tokens = 0
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    @property
    def free_tokens(self) -> int:
        return self.capacity_tokens - self.used_tokens

    def match(self, blocks: Sequence[int]) -> tuple[int, int]:
        """How many leading blocks are cached, and how many of those are in use and so need no more room."""
        cached = in_use = 0
        for block in blocks:
            if block in self._users:
                in_use += 1
            elif block not in self._unused:
                break
            cached += 1
        return cached, in_use

    def take(self, tokens: int, cached: Sequence[int] = ()) -> None:
        """Take room for tokens, of which the first are in these cached blocks."""
        self.used_tokens += tokens
        if cached:
            self.share(cached)
        for _ in range(len(self._unused) - max(0, self.free_tokens) // self.block_tokens):
            self._unused.popitem(last=False)

    def share(self, blocks: Sequence[int]) -> None:
        """Name blocks for which room has been taken."""
        for block in blocks:
            if block in self._users:
                self._users[block] += 1
                self.used_tokens -= self.block_tokens
            else:
                self._users[block] = 1
                self._unused.pop(block, None)

    def give_back(self, tokens: int, shared: Sequence[int]) -> None:
        """Undo `take` and `share`. A prompt's tail is evicted before its head, which more requests have."""
        self.used_tokens -= tokens
        for block in reversed(shared):
            if self._users[block] > 1:
                self._users[block] -= 1
                self.used_tokens += self.block_tokens
            else:
                del self._users[block]
                self._unused[block] = None
