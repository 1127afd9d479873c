"""A way by which KV cache reaches a simulated engine's GPUs."""

from typing import NamedTuple

from baton_lab.engine.sequence import Sequence


class Transfer(NamedTuple):
    tokens: int
    asked_at: float
    started_at: float
    ends_at: float


class Link:
    """Carries one transfer at a time, in order."""

    def __init__(self) -> None:
        self.transfers: dict[Sequence, Transfer] = {}
        # Totals of those that have ended.
        self.tokens = 0
        self.busy_seconds = 0.0
        self.elapsed_seconds = 0.0  # with the waits behind other transfers

    @property
    def next_end(self) -> float:
        return next(iter(self.transfers.values())).ends_at

    def start(self, sequence: Sequence, tokens: int, seconds: float, now: float) -> None:
        free_at = next(reversed(self.transfers.values())).ends_at if self.transfers else now
        self.transfers[sequence] = Transfer(tokens, now, free_at, free_at + seconds)

    def take_ended(self, now: float) -> list[Sequence]:
        ended = [sequence for sequence, transfer in self.transfers.items() if transfer.ends_at <= now]
        for sequence in ended:
            transfer = self.transfers.pop(sequence)
            sequence.loaded_at = transfer.ends_at
            self.tokens += transfer.tokens
            self.busy_seconds += transfer.ends_at - transfer.started_at
            self.elapsed_seconds += transfer.ends_at - transfer.asked_at
        return ended
