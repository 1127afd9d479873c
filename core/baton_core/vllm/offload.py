"""vLLM's own flags for KV offload. Passed on, they would replace the connector, and so drop NIXL in silence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.vllm import flags

SIZE_FLAG = "--kv-offloading-size"
BACKEND_FLAG = "--kv-offloading-backend"
FLAGS = f"{SIZE_FLAG} {BACKEND_FLAG}"


@dataclass(frozen=True)
class OffloadFlags:
    """What the flags ask for."""

    rank_bytes: int  # the tier of one data-parallel rank
    lmcache: bool  # a server of the user's holds the blocks instead, and vLLM ignores the size


def read_flags(args: Sequence[str]) -> OffloadFlags | None:
    """None if there is no size, or if the flags cannot be read. They are then left for vLLM to judge."""
    ambiguous = any(flags.names(arg, SIZE_FLAG) and flags.names(arg, BACKEND_FLAG) for arg in args)
    backend = flags.value(args, BACKEND_FLAG)
    if ambiguous or backend not in (None, "native", "lmcache"):
        return None
    try:
        size_bytes = float(flags.value(args, SIZE_FLAG) or "") * 1024**3
    except ValueError:
        return None
    if not 0 <= size_bytes < math.inf:
        return None
    if backend == "lmcache":
        return OffloadFlags(rank_bytes=0, lmcache=True)
    return OffloadFlags(rank_bytes=int(size_bytes), lmcache=False)
