"""Reads a role's engines from its StatefulSet and pods, and compares them with what the spec asks for."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

from baton_core.pool.names import Role
from baton_core.pool.spec import InferencePool
from baton_operator.decide import rollout
from baton_operator.installation import Installation
from baton_operator.kinds import Object
from baton_operator.manifests import engines
from baton_operator.manifests.identity import IMAGE_ANNOTATION, TEMPLATE_LABEL, child_name
from baton_operator.observe import problems
from baton_operator.observe.observation import Observation
from baton_operator.observe.pod import Pod, by_engine
from baton_operator.observe.problems import Problem

# A new engine counts as a replacement only once routers have had time to find it.
WARM_UP_SECONDS = 4


@dataclass(frozen=True)
class Engine:
    name: str  # its leader's
    nodes: int
    pods: tuple[Pod, ...]  # those that exist, in order
    problem: Problem | None

    @property
    def complete(self) -> bool:
        return len(self.pods) == self.nodes and not any(pod.terminating for pod in self.pods)

    @property
    def ready(self) -> bool:
        return self.complete and all(pod.ready and not pod.drained for pod in self.pods)

    def warming(self, now: float) -> bool:
        return self.ready and any(now < pod.since("Ready") + WARM_UP_SECONDS for pod in self.pods)

    def runs(self, template: Object) -> bool:
        return self.complete and all(pod.template == _hash(template) for pod in self.pods)


@dataclass(frozen=True)
class Fleet:
    """One role of a pool."""

    role: Role
    template: Object  # the wanted one
    nodes: int  # pods to an engine, as the pods now are
    engines: tuple[Engine, ...]
    pods: tuple[Pod, ...]  # those of engines that are being scaled away too
    group: rollout.Group


def survey(
    pool: InferencePool, role: Role, wanted: int, image: str, installation: Installation, seen: Observation
) -> Fleet:
    name = child_name(pool, role)
    live = seen.children.get(("StatefulSet", name))
    own = tuple(sorted((pod for pod in seen.pods if pod.role == role), key=lambda pod: pod.ordinal))
    template = _wanted_template(pool, role, image, installation, live, own)
    nodes = pool.spec.role(role).nodes
    if live is None:
        return Fleet(role, template, nodes, (), own, rollout.Group(role, wanted))

    shape = max({pod.nodes for pod in own} - {nodes}, default=nodes)
    found = []
    for index in range(math.ceil(live["spec"]["replicas"] / shape)):
        members = tuple(pod for pod in own if pod.ordinal // shape == index)
        problem = problems.of_engine(members, shape, live, seen)
        found.append(Engine(f"{name}-{index * shape}", shape, members, problem))

    partition = live["spec"]["updateStrategy"].get("rollingUpdate", {}).get("partition")
    fallback = live.get("status", {}).get("currentRevision")
    settled = any(pod.template == _hash(template) and pod.label("controller-revision-hash") == fallback for pod in own)
    applied = _hash(live["spec"]["template"]) == _hash(template)
    states = []
    for index, engine in enumerate(found):
        returns_current = settled or (applied and index * shape >= (partition or 0))
        states.append(_state(role, index, engine, template, returns_current, seen.now))
    group = rollout.Group(role, wanted, tuple(states), settled, shape != nodes, unpartitioned=partition is None)
    return Fleet(role, template, shape, tuple(found), own, group)


def count_ready(pods: Iterable[Pod], role: Role) -> int:
    """The role's ready engines, from its pods alone."""
    return sum(Engine(own[0].name, own[0].nodes, tuple(own), None).ready for own in by_engine(pods, role).values())


def _state(
    role: Role, index: int, engine: Engine, template: Object, returns_current: bool, now: float
) -> rollout.Engine:
    current = engine.runs(template) if engine.complete else returns_current
    # Pods that cannot even be created are not on their way back, so there is nothing to wait for.
    refused = not engine.pods and engine.problem is not None and not current
    return rollout.Engine(
        role,
        index,
        current=current,
        ready=engine.ready and not (current and engine.warming(now)),
        failed=engine.problem is not None,
        gone=not engine.complete and not refused,
        routes=any(pod.routes for pod in engine.pods),
    )


def _wanted_template(
    pool: InferencePool, role: Role, image: str, installation: Installation, live: Object | None, own: tuple[Pod, ...]
) -> Object:
    """Pods that run Baton's image keep the one that they have until something else about them changes."""
    template = engines.pod_template(pool, role, image, installation)
    for existing in [*([live["spec"]["template"]] if live else []), *(pod.manifest for pod in own)]:
        if _hash(existing) == _hash(template):
            kept = existing["metadata"].get("annotations", {}).get(IMAGE_ANNOTATION, installation.image)
            if kept != installation.image:
                return engines.pod_template(pool, role, image, dataclasses.replace(installation, image=kept))
            break
    return template


def _hash(template: Object) -> str:
    return str(template["metadata"].get("labels", {}).get(TEMPLATE_LABEL, ""))
