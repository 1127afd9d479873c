"""Where a pod stands in its engine, and the annotations that take a pod or a pool out of Baton's hands.

A role's pods come from one StatefulSet, and so from one template. With N pods to an engine, ordinals 0 to N-1 are the
first engine, the next N are the second, and the first pod of each is its leader: the only one that serves HTTP.
"""

import json
from collections.abc import Mapping
from typing import Any

from baton_core.pool.check import Check
from baton_core.pool.names import (
    CHECK_ANNOTATION,
    DRAIN_ANNOTATION,
    ENGINE_CONTAINER,
    GROUP,
    PAUSE_ANNOTATION,
    UPDATABLE_LABEL,
    WEIGHTS_ANNOTATION,
)
from baton_core.pool.weights import UNASSIGNED, Assignment

NODES_LABEL = f"{GROUP}/nodes"  # the pods in each engine of this pod's role


def ordinal(pod: Mapping[str, Any]) -> int:
    """The number at the end of a StatefulSet pod's name."""
    return _number(pod["metadata"]["name"].rpartition("-")[2], otherwise=0)


def nodes(pod: Mapping[str, Any]) -> int:
    """How many pods the engine of this pod spans."""
    return max(1, _number(pod["metadata"].get("labels", {}).get(NODES_LABEL, ""), otherwise=1))


def is_leader(pod: Mapping[str, Any]) -> bool:
    return ordinal(pod) % nodes(pod) == 0


def is_drained(pod: Mapping[str, Any]) -> bool:
    """Routers and the operator must agree on this, or a rollout could count on an engine that gets no request."""
    return _is_annotated(pod, DRAIN_ANNOTATION)


def check_of(pod: Mapping[str, Any]) -> Check | None:
    """What the pod's engine must answer. A later Baton may have written fields that this one does not know."""
    try:
        written = json.loads(pod["metadata"].get("annotations", {})[CHECK_ANNOTATION])
        return Check(prompt=written["prompt"], answer_contains=written["answerContains"])
    except (KeyError, TypeError, ValueError):
        return None


def restarts(pod: Mapping[str, Any]) -> int:
    """Of the engine's container."""
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return sum(status.get("restartCount", 0) for status in statuses if status["name"] == ENGINE_CONTAINER)


def assignment_of(pod: Mapping[str, Any]) -> Assignment | None:
    """As it was written, perhaps for an earlier process. None unless the pod's engine is updatable."""
    metadata = pod["metadata"]
    if UPDATABLE_LABEL not in metadata.get("labels", {}):
        return None
    try:
        return Assignment.model_validate_json(metadata.get("annotations", {})[WEIGHTS_ANNOTATION])
    except (KeyError, ValueError):
        return UNASSIGNED


def is_paused(pool: Mapping[str, Any]) -> bool:
    """Whether the operator is told to leave the pool's pods and other children as they are."""
    return _is_annotated(pool, PAUSE_ANNOTATION)


def _is_annotated(resource: Mapping[str, Any], annotation: str) -> bool:
    annotations = resource["metadata"].get("annotations", {})
    return str(annotations.get(annotation)).lower() == "true"


def _number(text: str, *, otherwise: int) -> int:
    return int(text) if text.isdecimal() else otherwise
