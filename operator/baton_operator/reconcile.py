"""One pool's reconcile: observe, autoscale, decide, apply, report. `_reconcile` calls each step's folder."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from baton_core.documents import parse
from baton_core.errors import InputError
from baton_core.pool import rules
from baton_core.pool.names import ROLES, ROUTER_PORT, UPDATABLE_LABEL, Role
from baton_core.pool.pods import is_paused
from baton_core.pool.spec import InferencePool, Metadata
from baton_core.pool.status import PoolStatus
from baton_operator.apply import pods
from baton_operator.apply.children import Children
from baton_operator.apply.endpoint import mark_routers, share_service
from baton_operator.apply.held_pods import HeldPods, may_be_held
from baton_operator.apply.loader import Loader
from baton_operator.autoscaling.autoscaler import HELD_FOR_ROLLOUT, Scaling
from baton_operator.autoscaling.step import PoolScaler
from baton_operator.cluster import ApiError, Cluster
from baton_operator.decide import key_change
from baton_operator.decide.decision import Decision, decide
from baton_operator.decide.engine_sets import all_engines
from baton_operator.events import Event
from baton_operator.installation import Installation
from baton_operator.kinds import Object
from baton_operator.manifests.identity import Owner, child_name
from baton_operator.observe import endpoint, problems, serving
from baton_operator.observe.observation import Observation, observe, read_pods
from baton_operator.observe.problems import Problem
from baton_operator.observe.routers import read_leaving, read_reports, read_unready
from baton_operator.report import publish, restarts, status
from baton_operator.report.outcome import Outcome

log = logging.getLogger(__name__)

# A change in the cluster wakes the reconcile. These cover what time alone changes, and a watch that has gone silent.
WARMING_SECONDS = 1.0
UNSETTLED_SECONDS = 10.0
AT_REST_SECONDS = 60.0
ROUTER_POLL_SECONDS = 5.0  # what routers see changes nothing in the cluster, so no watch reports it
# Conflicts, and objects that go as they are written, are routine and pass with the next try.
UNREPORTED_FAILURES = 2


class _PoolWithoutSpec(NamedTuple):
    """A pool whose spec cannot be used, or that has been deleted."""

    metadata: Metadata


class Reconciler:
    """All that it remembers between runs only saves work or time, so the operator may restart at any point."""

    def __init__(self, cluster: Cluster, installation: Installation) -> None:
        self.status = PoolStatus()  # as last read or written
        self._cluster = cluster
        self._installation = installation
        self._children = Children(cluster, installation)
        self._held_pods = HeldPods(cluster)
        self._loader = Loader(cluster.pod_transport)
        self._scaler: PoolScaler | None = None
        self._last_manifest: Object | None = None
        self._last_seen: Observation | None = None
        self._needs_canaries = False  # as the last run found
        self._events: list[Event] = []  # not yet recorded, so a run that fails leaves them to the next
        self._warned_of: list[str] = []
        self._requeue_seconds = AT_REST_SECONDS
        self._api_error: ApiError | None = None  # of this run
        self._failures_in_a_row = 0

    async def run(self, manifest: Object) -> None:
        """An ApiError is raised, so that the run is tried again. One that lasts is first put in the status."""
        self._last_manifest = manifest
        previous = _status_of(manifest)
        self.status = previous
        self._api_error = None
        try:
            current = await self._describe(manifest, previous)
        except ApiError as error:
            self._api_error = error
            current = status.unobserved(_metadata_of(manifest), problems.of_api_error(error), previous, time.time())
        if self._api_error is None:
            self._failures_in_a_row = 0
            await self._publish(manifest, previous, current)
            return
        self._failures_in_a_row += 1
        if self._failures_in_a_row > UNREPORTED_FAILURES:
            # Or the echo of this write would cut the wait short, for ever if the error's words differ each time.
            self._last_manifest = await self._publish(manifest, previous, current)
        raise self._api_error

    async def _describe(self, manifest: Object, previous: PoolStatus) -> PoolStatus:
        try:
            pool = parse(InferencePool, manifest, manifest["metadata"]["name"])
            return await self._reconcile(pool, previous, is_paused(manifest))
        except InputError as error:
            return await self._describe_invalid(manifest, str(error), previous)

    async def _reconcile(self, pool: InferencePool, previous: PoolStatus, paused: bool) -> PoolStatus:
        seen = await self._observe(pool)
        pool = key_change.staged(pool, seen)
        seen.endpoint_services = await endpoint.read_services(self._cluster, pool)
        conflict = endpoint.conflict(pool, seen)
        if conflict:
            pool = pool.model_copy(update={"spec": pool.spec.model_copy(update={"endpoint": None})})

        scaling = await self._autoscale(pool, previous, seen, paused)
        counts = scaling.counts if scaling else _fixed_counts(pool, previous, paused)
        decision = decide(pool, counts, self._installation, seen, previous)
        self._needs_canaries = decision.needs_canaries

        try:
            obstacles = [] if paused else await self._apply(pool, decision, seen)
        except ApiError as error:
            self._api_error = error
            obstacles = [problems.of_api_error(error)]
        self._requeue_seconds = _requeue_seconds(decision, seen)
        endpoint_problem = conflict or endpoint.old_routers(pool, seen)
        if endpoint_problem:  # another pool's change may end it, and that does not wake this one
            self._requeue_seconds = min(self._requeue_seconds, UNSETTLED_SECONDS)
        elif not paused and endpoint.lagging_routers(pool, seen):
            self._requeue_seconds = WARMING_SECONDS

        self._warn_of_spec(pool)
        current = status.describe(Outcome(pool, seen, scaling, decision, obstacles, paused, endpoint_problem), previous)
        if not _is_ready(current) and serving.has_new_pods(seen):
            self._requeue_seconds = WARMING_SECONDS
        return current

    def _warn_of_spec(self, pool: InferencePool) -> None:
        """A new operator warns once more, which tells a stored pool of what a new Baton has learnt."""
        warnings = rules.warnings(pool)
        self._events += [Event("Warning", "CheckSpec", each) for each in warnings if each not in self._warned_of]
        self._warned_of = warnings

    async def _observe(self, pool: InferencePool | _PoolWithoutSpec) -> Observation:
        seen = await observe(self._cluster, pool, self._last_seen)
        seen = await self._with_routers(seen)
        if any(pod.label(UPDATABLE_LABEL) for pod in seen.pods):
            seen.leaving_routers = await read_leaving(seen.pods, self._cluster.read_page)
            seen.loads = self._loader.loads
        if None in seen.routers.values():
            seen.router_silent_since = (self._last_seen and self._last_seen.router_silent_since) or seen.now
        if not _is_ready(self.status):
            seen.service_accepts = await self._service_accepts(pool, seen)
        self._events += restarts.answers(pool, seen, self._last_seen)
        self._last_seen = seen
        return seen

    async def _with_routers(self, seen: Observation) -> Observation:
        read_page = self._cluster.read_page
        ready, unready = await asyncio.gather(read_reports(seen.pods, read_page), read_unready(seen.pods, read_page))
        return replace(seen, routers=ready, unready_routers=unready)

    async def _service_accepts(self, pool: Owner, seen: Observation) -> bool:
        """kube-proxy trails a pod's readiness. It is not waited for long, since a policy may shut out the operator."""
        service = seen.children.get(("Service", child_name(pool)), {})
        address = service.get("spec", {}).get("clusterIP")
        routers = [pod for pod in seen.pods if pod.routes and pod.ready]
        if address and routers and all(serving.is_new(pod, seen.now) for pod in routers):
            return await self._cluster.accepts(address, ROUTER_PORT)
        return True

    async def _autoscale(
        self, pool: InferencePool, previous: PoolStatus, seen: Observation, paused: bool
    ) -> Scaling | None:
        if paused or not pool.spec.autoscaling:
            self._scaler = None
            return None
        if self._scaler is None:
            self._scaler = PoolScaler(lambda address, port: self._cluster.read_page(address, port, "/metrics"))
            before = previous.condition("Autoscaling")
            self._needs_canaries |= before is not None and before.reason == HELD_FOR_ROLLOUT
        scaling = await self._scaler.step(pool, previous.autoscaling, seen.pods, seen.now, self._needs_canaries)
        self._events += scaling.events
        return scaling

    async def _apply(self, pool: InferencePool, decision: Decision, seen: Observation) -> list[Problem]:
        """Returns what kept it from applying all of the spec."""
        obstacles = await self._children.apply(pool, decision, seen, self._events)
        await mark_routers(self._cluster, pool, seen)
        await pods.update_weights(self._cluster, self._loader, pool, decision, self._events)
        replaced = [] if obstacles else await pods.replace_engines(self._cluster, decision, self._events)
        await pods.supervise_multinode_engines(self._cluster, pool, decision, replaced, seen, self._events)
        await pods.remove_stuck_pods(self._cluster, seen, self._events)
        await self._held_pods.remove(seen, self._events)
        await share_service(self._cluster, pool, seen)
        return obstacles

    async def _publish(self, manifest: Object, previous: PoolStatus, current: PoolStatus) -> Object:
        """Returns the pool as it then is."""
        if current != previous:
            manifest = await publish.write_status(self._cluster, manifest, current)
            self.status = current
        events = dict.fromkeys([*self._events, *status.changes(previous, current)])  # failed runs may repeat one
        self._events = []
        await publish.record_events(self._cluster, manifest, events)
        return manifest

    async def _describe_invalid(self, manifest: Object, error: str, previous: PoolStatus) -> PoolStatus:
        """Whatever already runs is left as it is."""
        self._scaler = None
        self._requeue_seconds = AT_REST_SECONDS
        self._events.clear()  # the autoscaler may have announced a size that is now not applied
        pool = _PoolWithoutSpec(_metadata_of(manifest))
        seen = await self._observe(pool)
        return status.invalid(pool, error, seen, previous)

    async def remove_last_pods(self, namespace: str, name: str) -> bool:
        """Of a pool that has been deleted. Returns whether one may still have to be forced out."""
        pool = _PoolWithoutSpec(Metadata(name=name, namespace=namespace))
        pods = await read_pods(self._cluster, pool)
        events: list[Event] = []
        await self._held_pods.remove(Observation(time.time(), pods=pods), events)
        for event in events:
            log.warning("%s/%s: %s", namespace, name, event.message)
        return any(map(may_be_held, pods))

    async def until_due(self) -> None:
        """Returns when it should run again, even if nothing has changed in the cluster."""
        if self._scaler is None:
            await asyncio.sleep(self._requeue_seconds)
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._requeue_seconds):
                await self._scaler.until_due(time.time())

    async def until_routers_differ(self) -> None:
        """Returns when the routers would have the pool's conditions change. It asks the API server nothing."""
        last = self._last_seen
        while True:
            await asyncio.sleep(ROUTER_POLL_SECONDS)
            if last is None:
                continue
            latest = await self._with_routers(replace(last, now=time.time()))
            if serving.of_pool(latest) != serving.of_pool(last):
                return

    def has_seen(self, uid: str, version: str) -> bool:
        """Whether the last run knew of this version of an object, or of a later one."""
        objects = [self._last_manifest] if self._last_manifest else []
        if self._last_seen:
            objects += self._last_seen.children.values()
            objects += [pod.manifest for pod in self._last_seen.pods]
        for each in objects:
            if each["metadata"]["uid"] == uid:
                known = each["metadata"]["resourceVersion"]
                return known.isdecimal() and version.isdecimal() and int(version) <= int(known)
        return False


def _is_ready(pool_status: PoolStatus) -> bool:
    ready = pool_status.condition("Ready")
    return ready is not None and ready.status == "True"


def _metadata_of(manifest: Object) -> Metadata:
    return Metadata.model_validate(manifest["metadata"])


def _status_of(manifest: Object) -> PoolStatus:
    try:
        return PoolStatus.model_validate(manifest.get("status", {}))
    except ValidationError:
        return PoolStatus()


def _fixed_counts(pool: InferencePool, previous: PoolStatus, paused: bool) -> dict[Role, int]:
    """The engines of each role while no autoscaler runs. One that is paused leaves its last size."""
    if paused and pool.spec.autoscaling:
        return {role: previous.role(role).replicas for role in ROLES}
    return pool.spec.counts()


def _requeue_seconds(decision: Decision, seen: Observation) -> float:
    engines = all_engines(decision.engine_sets)
    if decision.updates.is_under_way or any(engine.is_warming(seen.now) for engine in engines):
        return WARMING_SECONDS
    proof = decision.proof
    if proof.is_due:  # no watch reports what the routers find
        is_testing = seen.routers and (proof.untested or proof.awaited) and not decision.plan.halted_by
        return WARMING_SECONDS if is_testing else UNSETTLED_SECONDS
    unready = [engine for engine in engines if not engine.ready]
    may_come_up = any(engine.nodes > 1 or not engine.problem for engine in unready)
    starting_or_stopping = any(pod.terminating or (pod.node and not pod.ready) for pod in seen.pods)
    is_waiting = decision.awaited_router or any(update.awaited for update in decision.updates.all)
    return UNSETTLED_SECONDS if may_come_up or starting_or_stopping or is_waiting else AT_REST_SECONDS
