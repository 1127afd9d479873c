"""A simulated engine's tier in CPU memory, after vLLM's OffloadingConnector."""

from collections import OrderedDict
from collections.abc import Sequence


class OffloadTier:
    """Copies of the prompt blocks that were used last.

    Blocks are saved as they are computed, not as the GPU evicts them. So the tier repeats what the GPU holds, and adds
    only as much as it is larger.
    """

    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.saved_blocks = 0  # since the engine started
        self._capacity_blocks = capacity_tokens // block_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first

    def match(self, blocks: Sequence[int]) -> int:
        """How many leading blocks it has."""
        for count, block in enumerate(blocks):
            if block not in self._blocks:
                return count
        return len(blocks)

    def clear(self) -> None:
        self._blocks.clear()

    def save(self, blocks: Sequence[int]) -> None:
        """A prompt's tail is evicted before its head, without which the tail is of no use."""
        saved = self._blocks
        before = len(saved)
        for block in reversed(blocks):
            saved[block] = None
            saved.move_to_end(block)
        self.saved_blocks += len(saved) - before
        for _ in range(len(saved) - self._capacity_blocks):
            saved.popitem(last=False)
