"""Chooses the nodes of each engine. It does no I/O."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

Placement = dict[str, list[str]]  # each engine's nodes, its leader first


@dataclass(frozen=True)
class Shape:
    """What one engine takes."""

    nodes: int
    gpus_per_node: int  # none on CPUs, or when simulated


def place(engines: Mapping[str, Shape], free_gpus: Mapping[str, int]) -> Placement | None:
    """None if they do not fit.

    Packing leaves whole nodes free, and keeps KV transfers within a node where it can. But it can leave too few nodes
    for an engine that spans several, and spreading is then tried. Engines that need no GPU are always spread.
    """
    uses_gpus = any(shape.gpus_per_node for shape in engines.values())
    packed = _fit(engines, free_gpus, spread=False) if uses_gpus else None
    return packed or _fit(engines, free_gpus, spread=True)


def needs(engines: Mapping[str, Shape], node_gpus: int) -> Shape:
    """The fewest nodes that hold the engines, each with `node_gpus` or with what the widest engine needs."""
    total = sum(shape.nodes * shape.gpus_per_node for shape in engines.values())
    widest = max(shape.gpus_per_node for shape in engines.values())
    per_node = min(max(node_gpus, widest), total)
    fewest = max(total // (per_node or 1), 1)
    counts = itertools.count(fewest)
    nodes = next(count for count in counts if place(engines, dict.fromkeys(map(str, range(count)), per_node)))
    return Shape(nodes, per_node)


def _fit(engines: Mapping[str, Shape], free_gpus: Mapping[str, int], *, spread: bool) -> Placement | None:
    free = dict(free_gpus)
    steps: Counter[str] = Counter()
    placement = {}
    hardest_first = sorted(engines, key=lambda name: (-engines[name].gpus_per_node, -engines[name].nodes))
    for name in hardest_first:
        shape = engines[name]
        candidates = [node for node in free if free[node] >= shape.gpus_per_node]
        if len(candidates) < shape.nodes:
            return None
        if spread:
            candidates.sort(key=lambda node: -free[node] if shape.gpus_per_node else steps[node])
        placement[name] = candidates[: shape.nodes]
        for node in placement[name]:
            free[node] -= shape.gpus_per_node
            steps[node] += 1
    return placement
