"""Turns the hashes of a prompt's blocks into its parts."""

from collections.abc import Sequence

import numpy as np


def runs(hash_ids: Sequence[int]) -> list[tuple[int, int]]:
    """The first id and the length of each run of consecutive ids.

    Traces number new blocks in turn. One part for each run describes a long prompt in a few, and shares the same.
    """
    if not hash_ids:
        return []
    starts = [0, *(np.flatnonzero(np.diff(hash_ids) != 1) + 1).tolist()]
    ends = [*starts[1:], len(hash_ids)]
    return [(hash_ids[start], end - start) for start, end in zip(starts, ends, strict=True)]
