"""Deletes, ungates and annotates pods. StatefulSets make them, but the operator chooses when each one goes."""

from collections.abc import Sequence

from baton_core.pool.names import WEIGHTS_ANNOTATION
from baton_core.pool.spec import InferencePool
from baton_operator.apply.loader import Loader
from baton_operator.cluster import Cluster
from baton_operator.decide import multinode
from baton_operator.decide.decision import Decision
from baton_operator.decide.engine_sets import all_engines
from baton_operator.events import Event
from baton_operator.manifests import identity
from baton_operator.observe.engine import EnginePods
from baton_operator.observe.observation import Observation


async def replace_engines(cluster: Cluster, decision: Decision, events: list[Event]) -> list[EnginePods]:
    """Deleting a pod is what drains it: routers stop choosing it, and its preStop hook waits for the rest."""
    by_role = {each.role: each.engines for each in decision.engine_sets}
    engines = [by_role[engine.role][engine.index] for engine in decision.plan.replace]
    for engine in engines:
        if await _delete(cluster, engine):
            events.append(Event("Normal", "Replacing", f"draining {engine.name}, to update it"))
    return engines


async def update_weights(
    cluster: Cluster, loader: Loader, pool: InferencePool, decision: Decision, events: list[Event]
) -> None:
    pods_of = {engine.name: engine for engine in all_engines(decision.engine_sets)}
    for update in decision.updates.all:
        for name, assignment in update.assign.items():
            leader = pods_of[name].pods[0]
            annotations = {WEIGHTS_ANNOTATION: assignment.model_dump_json(exclude_defaults=True)}
            await cluster.patch(leader.manifest, {"metadata": {"uid": leader.uid, "annotations": annotations}})
        for engine in update.load:
            loader.start(engine, update.own_path, pool.spec.engine.startup_timeout)
        for engine in update.restart:
            if await _delete(cluster, pods_of[engine.name]):
                events.append(Event("Warning", "Restarting", f"restarting {engine.name}: it cannot reload its weights"))
    loader.keep_only([engine for update in decision.updates.all for engine in update.engines])


async def supervise_multinode_engines(
    cluster: Cluster,
    pool: InferencePool,
    decision: Decision,
    replaced: Sequence[EnginePods],
    seen: Observation,
    events: list[Event],
) -> None:
    """Adds to `seen.backoff_until`, which the next observation carries on."""
    engines = [engine for engine in all_engines(decision.engine_sets) if engine not in replaced]
    actions = multinode.plan(engines, seen.backoff_until, pool.spec.engine.startup_timeout, seen.now)
    seen.backoff_until |= actions.backoff_until
    for engine, reason in actions.restart:
        if await _delete(cluster, engine):
            events.append(Event("Warning", "Restarting", f"restarting all of {engine.name}: {reason}"))
    if actions.admit:
        await _ungate(cluster, actions.admit)


async def remove_stuck_pods(cluster: Cluster, seen: Observation, events: list[Event]) -> None:
    for pod in seen.pods:
        if pod.is_stuck(seen.now):
            await cluster.delete(pod.manifest, force=True)
            events.append(Event("Warning", "NodeLost", f"replacing {pod.name}: node {pod.node} does not answer"))


async def _delete(cluster: Cluster, engine: EnginePods) -> bool:
    """Returns whether the engine had a pod that was not already terminating."""
    pods = [pod for pod in engine.pods if not pod.terminating]
    for pod in pods:
        await cluster.delete(pod.manifest)
    return bool(pods)


async def _ungate(cluster: Cluster, engine: EnginePods) -> None:
    for rank, pod in enumerate(engine.pods):
        labels = {identity.WORKER_LABEL: "true"} if rank > 0 else {}
        metadata = {"uid": pod.uid, "labels": labels}
        other_gates = [gate for gate in pod.gates if gate["name"] != identity.GATE]
        await cluster.patch(pod.manifest, {"metadata": metadata, "spec": {"schedulingGates": other_gates}})
