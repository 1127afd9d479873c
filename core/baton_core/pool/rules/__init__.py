"""The rules that span a pool's fields, each in CEL for the API server and in Python for everything else.

The two forms stand side by side, and one table of pools is tested against both. In CEL, a field with no default needs
`has()`, and lists and maps have no default. Only `agreement` has rules that CEL cannot say.
"""

import re
from typing import TYPE_CHECKING, Any

from pydantic.alias_generators import to_snake

from baton_core.pool.rules import (
    agreement,
    arguments,
    bounds,
    connector,
    gpus,
    images,
    kv_offload,
    shape,
    shared_clusters,
    updatable,
)
from baton_core.pool.rules.shape import MAX_NAME_LENGTH

if TYPE_CHECKING:
    from baton_core.pool.spec import InferencePool

__all__ = ["MAX_NAME_LENGTH", "RULES", "violations", "warnings"]

_TOPICS = (shape, arguments, bounds, connector, kv_offload, shared_clusters, updatable)
RULES = tuple(rule for topic in _TOPICS for rule in topic.RULES)


def violations(pool: "InferencePool") -> list[str]:
    """A line for each rule that the pool breaks."""
    lines = []
    for rule in RULES:
        for path, value in _values(pool, rule.at):
            if rule.holds and not rule.holds(value):
                field = ".".join(part for part in (path, rule.field) if part)
                lines.append(f"{field}: {rule.message}")
    return [*lines, *agreement.violations(pool.spec)]


def warnings(pool: "InferencePool") -> list[str]:
    """A line for each thing that is allowed but probably not meant."""
    spec = pool.spec
    found = []
    downloads = not (spec.engine.simulate or spec.model.weights or spec.model.name.startswith(("/", ".")))
    if downloads and "://" not in spec.model.name and not re.fullmatch("[0-9a-f]{7,40}", spec.model.revision or ""):
        found.append("spec.model.revision: is not a commit, so engines that start later may load other weights")
    if spec.engine.image and not re.search(r"@|:[^/]*[0-9][^/]*$", spec.engine.image):
        found.append("spec.engine.image: has no version or digest, so engines that start later may run another vLLM")
    if spec.disaggregated and spec.replicas == 1:
        found.append("spec.replicas: a running pool has an engine of each role, so 1 gives 2 engines")
    sets_shares = any(tenant.weight != 1 or tenant.priority for tenant in spec.router.tenants)
    if sets_shares and spec.router.policy != "latency":
        found.append("spec.router.tenants: weights and priorities need the policy latency. Others hold no request back")
    topics = (agreement, connector, gpus, images, kv_offload)
    return [*found, *(warning for topic in topics for warning in topic.warnings(spec)), *shared_clusters.warnings(pool)]


def _values(pool: "InferencePool", at: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = [("", pool)]
    for step in filter(None, at.split(".")):
        if step == "*":
            found = [(f"{path}[{index}]", item) for path, items in found for index, item in enumerate(items)]
        else:
            children = [(f"{path}.{step}".lstrip("."), getattr(value, to_snake(step))) for path, value in found]
            found = [(path, child) for path, child in children if child is not None]
    return found
