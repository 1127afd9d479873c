"""One pool's reconcile: look at what exists, decide one step, take it, and report."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError

from baton_core.documents import parse
from baton_core.errors import InputError
from baton_core.pool import names, rules
from baton_core.pool.names import Role
from baton_core.pool.pods import is_paused
from baton_core.pool.spec import InferencePool, Metadata
from baton_core.pool.status import PoolStatus
from baton_operator import manifests
from baton_operator.apply.children import Children
from baton_operator.autoscaling.autoscaler import Scaling
from baton_operator.autoscaling.step import PoolScaler
from baton_operator.cluster import ApiError, Cluster
from baton_operator.decide import multinode, rollout
from baton_operator.decide.engine_sets import Engine, Fleet, survey
from baton_operator.events import Event
from baton_operator.installation import Installation
from baton_operator.kinds import Object
from baton_operator.manifests import identity
from baton_operator.observe.observation import Observation, observe
from baton_operator.observe.problems import Problem
from baton_operator.report import status

log = logging.getLogger(__name__)

# A change in the cluster wakes the reconcile. These cover what time alone changes, and a watch that has gone silent.
WARMING_SECONDS, UNSETTLED_SECONDS, AT_REST_SECONDS = 1.0, 10.0, 60.0


class _Unusable(NamedTuple):
    """A pool whose spec cannot be used."""

    metadata: Metadata


class Reconciler:
    """All that it remembers between runs only saves work or time, so the operator may restart at any point."""

    def __init__(self, cluster: Cluster, installation: Installation) -> None:
        self._cluster = cluster
        self._installation = installation
        self._children = Children(cluster)
        self._scaler: PoolScaler | None = None
        self._last: Observation | None = None
        self._events: list[Event] = []
        self._pause_seconds = AT_REST_SECONDS
        self._pool: Object | None = None

    def has_seen(self, uid: str, version: str) -> bool:
        """Whether the last run knew of this version of an object, or of a later one."""
        last = self._last or Observation(0)
        for each in filter(None, [self._pool, *last.children.values(), *(pod.manifest for pod in last.pods)]):
            if each["metadata"]["uid"] == uid:
                known = each["metadata"]["resourceVersion"]
                return known.isdecimal() and version.isdecimal() and int(version) <= int(known)
        return False

    async def run(self, manifest: Object) -> None:
        self._pool, previous = manifest, _status_of(manifest)
        try:
            pool = parse(InferencePool, manifest, manifest["metadata"]["name"])
            current = await self._reconcile(pool, previous, is_paused(manifest))
        except InputError as error:
            current = await self._leave_as_it_is(manifest, str(error), previous)
        await self._report(manifest, previous, current)

    async def until_due(self) -> None:
        """Returns when it should run again, even if nothing has changed in the cluster."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._pause_seconds):
                await (self._scaler.until_due(time.time()) if self._scaler else asyncio.Future())

    async def _reconcile(self, pool: InferencePool, previous: PoolStatus, paused: bool) -> PoolStatus:
        image = self._engine_image(pool, previous)

        seen = self._last = await observe(self._cluster, pool, self._last)
        scaling = await self._autoscale(pool, previous, seen, paused)
        fleets = self._survey(pool, image, scaling.counts if scaling else _counts(pool, previous, paused), seen)
        deployment = _needs_deployment(pool, fleets, seen)
        plan = rollout.plan(
            [fleet.group for fleet in fleets],
            max_unavailable=pool.spec.rollout.max_unavailable,
            routers_ready=deployment and any(pod.ready for pod in seen.pods if pod.role == names.ROUTER),
        )
        obstacles: list[Problem] = []
        if not paused:
            obstacles = await self._apply(pool, fleets, plan, deployment, seen)
            replaced = [] if obstacles else await self._replace_engines(fleets, plan)
            await self._tend_multinode_engines(pool, fleets, replaced, seen)
            await self._remove_stuck_pods(seen)
        self._pause_seconds = _pause_seconds(fleets, seen)
        current = status.describe(
            status.Situation(pool, image, seen, fleets, plan, scaling, obstacles, paused), previous
        )
        if current.revision != previous.revision:
            self._events += [Event("Warning", "CheckSpec", warning) for warning in rules.warnings(pool)]
        return current

    async def _leave_as_it_is(self, manifest: Object, fault: str, previous: PoolStatus) -> PoolStatus:
        self._scaler, self._pause_seconds = None, AT_REST_SECONDS
        self._events.clear()  # the autoscaler may have announced a size that is now not applied
        pool = _Unusable(Metadata.model_validate(manifest["metadata"]))
        seen = self._last = await observe(self._cluster, pool, self._last)
        return status.invalid(pool, fault, seen, previous)

    def _engine_image(self, pool: InferencePool, previous: PoolStatus) -> str:
        engine, pinned = pool.spec.engine, previous.default_engine_image or {}
        return engine.image or pinned.get(engine.device) or self._installation.default_engine_image(engine.device)

    async def _autoscale(
        self, pool: InferencePool, previous: PoolStatus, seen: Observation, paused: bool
    ) -> Scaling | None:
        if paused or not pool.spec.autoscaling:
            self._scaler = None
            return None
        self._scaler = self._scaler or PoolScaler()
        scaling = await self._scaler.step(pool, previous.autoscaling, seen.pods, seen.now)
        self._events += scaling.events
        return scaling

    def _survey(self, pool: InferencePool, image: str, counts: dict[Role, int], seen: Observation) -> list[Fleet]:
        """A pool that has become aggregated keeps its prefill role until the last of those pods has drained."""
        roles = [role for role in names.ROLES if role in pool.spec.roles or any(pod.role == role for pod in seen.pods)]
        return [survey(pool, role, counts[role], image, self._installation, seen) for role in roles]

    async def _apply(
        self, pool: InferencePool, fleets: Sequence[Fleet], plan: rollout.Plan, deployment: bool, seen: Observation
    ) -> list[Problem]:
        """A pool can change size whatever is refused, but takes an engine down only once every object is accepted.

        A new engine may depend on the one that is not, as on a router that has its key.
        """
        held = rollout.held(plan, [fleet.group for fleet in fleets])
        for step in [held] if held == plan else [held, plan]:
            wanted = self._render(pool, fleets, step, deployment)
            if obstacles := await self._children.sync(pool, wanted, seen, self._events):
                return obstacles
        return []

    def _render(
        self, pool: InferencePool, fleets: Sequence[Fleet], plan: rollout.Plan, deployment: bool
    ) -> list[Object]:
        stateful_sets = []
        for fleet in fleets:
            pods, partition = plan.sizes[fleet.role] * fleet.nodes, plan.partitions[fleet.role]
            partition = partition and partition * fleet.nodes
            stateful_sets.append(
                manifests.engines.stateful_set(pool, fleet.role, fleet.template, replicas=pods, partition=partition)
            )
        sidecars = pool.spec.router.mode == "Sidecar" or any(e.routes for f in fleets for e in f.group.engines)
        counts = {fleet.role: fleet.group.wanted for fleet in fleets}
        return manifests.children(
            pool, self._installation, stateful_sets, counts, sidecars=sidecars, deployment=deployment
        )

    async def _replace_engines(self, fleets: Sequence[Fleet], plan: rollout.Plan) -> list[Engine]:
        """Deleting a pod is what drains it: routers stop choosing it, and its preStop hook waits for the rest."""
        by_role = {fleet.role: fleet.engines for fleet in fleets}
        engines = [by_role[engine.role][engine.index] for engine in plan.replace]
        for engine in engines:
            await self._delete(engine, Event("Normal", "Replacing", f"draining {engine.name}, to update it"))
        return engines

    async def _tend_multinode_engines(
        self, pool: InferencePool, fleets: Sequence[Fleet], replaced: Sequence[Engine], seen: Observation
    ) -> None:
        engines = [engine for fleet in fleets for engine in fleet.engines if engine not in replaced]
        actions = multinode.tend(engines, seen.resting, pool.spec.engine.startup_timeout, seen.now)
        seen.resting |= actions.rest
        for engine, reason in actions.restart:
            await self._delete(engine, Event("Warning", "Restarting", f"restarting all of {engine.name}: {reason}"))
        for rank, pod in enumerate(actions.admit.pods if actions.admit else ()):
            gates = [gate for gate in pod.gates if gate["name"] != identity.GATE]
            metadata = {
                "uid": pod.manifest["metadata"]["uid"],
                "labels": {identity.WORKER_LABEL: "true"} if rank else {},
            }
            await self._cluster.patch(pod.manifest, {"metadata": metadata, "spec": {"schedulingGates": gates}})

    async def _remove_stuck_pods(self, seen: Observation) -> None:
        for pod in seen.pods:
            if pod.stuck(seen.now):
                await self._cluster.delete(pod.manifest, force=True)
                self._events.append(
                    Event("Warning", "NodeLost", f"replacing {pod.name}: node {pod.node} does not answer")
                )

    async def _delete(self, engine: Engine, event: Event) -> None:
        if pods := [pod for pod in engine.pods if not pod.terminating]:
            for pod in pods:
                await self._cluster.delete(pod.manifest)
            self._events.append(event)

    async def _report(self, manifest: Object, previous: PoolStatus, current: PoolStatus) -> None:
        pool = {key: manifest[key] for key in ("apiVersion", "kind")}
        identifiers = {key: manifest["metadata"][key] for key in ("namespace", "name", "uid")}
        if current != previous:
            content = current.model_dump(mode="json", exclude_none=True)
            await self._cluster.apply({**pool, "metadata": identifiers, "status": content}, subresource="status")
        events, self._events = [*self._events, *status.changes(previous, current)], []
        for event in events:
            log.info("%s/%s: %s: %s", identifiers["namespace"], identifiers["name"], event.reason, event.message)
            with contextlib.suppress(ApiError):  # as in a namespace that is being deleted
                await self._cluster.create(event.manifest(pool | identifiers))


def _status_of(manifest: Object) -> PoolStatus:
    try:
        return PoolStatus.model_validate(manifest.get("status", {}))
    except ValidationError:
        return PoolStatus()


def _counts(pool: InferencePool, previous: PoolStatus, paused: bool) -> dict[Role, int]:
    if paused and pool.spec.autoscaling:
        return {role: previous.role(role).replicas for role in names.ROLES}
    return pool.spec.counts()


def _needs_deployment(pool: InferencePool, fleets: Sequence[Fleet], seen: Observation) -> bool:
    """On a change to sidecar mode, the router pods stay until every decode engine has a sidecar that is ready."""
    if pool.spec.router.mode == "Deployment":
        return True
    decode = next(fleet.group.engines for fleet in fleets if fleet.role == "decode")
    relieved = all(engine.routes for engine in decode) and (not decode or any(engine.ready for engine in decode))
    return ("Deployment", identity.child_name(pool, names.ROUTER)) in seen.children and not relieved


def _pause_seconds(fleets: Sequence[Fleet], seen: Observation) -> float:
    engines = [engine for fleet in fleets for engine in fleet.engines]
    if any(engine.warming(seen.now) for engine in engines):
        return WARMING_SECONDS
    in_flux = any(not engine.ready and (engine.nodes > 1 or not engine.problem) for engine in engines)
    starting_or_stopping = any(pod.terminating or (pod.node and not pod.ready) for pod in seen.pods)
    return UNSETTLED_SECONDS if in_flux or starting_or_stopping else AT_REST_SECONDS
