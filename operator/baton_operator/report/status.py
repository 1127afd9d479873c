"""Says what state a pool is in, in words that a person can act on."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from baton_core.pool import names
from baton_core.pool.revision import revision
from baton_core.pool.spec import InferencePool
from baton_core.pool.status import Condition, PoolStatus, RoleStatus
from baton_operator.autoscaling.autoscaler import Scaling
from baton_operator.decide.engine_sets import Fleet, count_ready
from baton_operator.decide.rollout import Plan
from baton_operator.events import Event, Verdict
from baton_operator.manifests.identity import Owner, child_name
from baton_operator.observe import problems
from baton_operator.observe.observation import Observation
from baton_operator.observe.problems import Problem

_MAX_MESSAGE_LENGTH = 1000
_BAD = {("Ready", "False"), ("Degraded", "True")}


@dataclass(frozen=True)
class Situation:
    pool: InferencePool
    image: str
    seen: Observation
    fleets: Sequence[Fleet]
    plan: Plan
    scaling: Scaling | None
    obstacles: Sequence[Problem]  # what keeps the operator from applying all of the spec
    paused: bool


def describe(situation: Situation, previous: PoolStatus) -> PoolStatus:
    pool, spec, scaling = situation.pool, situation.pool.spec, situation.scaling
    found = _problems(situation)
    verdicts = {
        "Ready": _ready(situation, found, previous.condition("Ready")),
        "Progressing": _progressing(situation, found),
        "Degraded": _degraded(found),
    }
    if scaling:
        verdicts["Autoscaling"] = scaling.condition
    roles = {fleet.role: _role_status(fleet) for fleet in situation.fleets}
    scheme = "https" if spec.router.tls_secret else "http"
    return PoolStatus(
        observed_generation=pool.metadata.generation,
        conditions=_conditions(verdicts, previous, pool.metadata.generation, situation.seen.now),
        url=f"{scheme}://{pool.metadata.name}.{pool.metadata.namespace}.svc:{names.ROUTER_PORT}",
        revision=revision(spec, situation.image),
        replicas=sum(bool(engine.pods) for fleet in situation.fleets for engine in fleet.engines),
        selector=f"{names.POOL_LABEL}={pool.metadata.name},{names.ROLE_LABEL} in (decode,prefill)",
        prefill=roles.get("prefill", RoleStatus()),
        decode=roles["decode"],
        default_engine_image=_default_images(situation, previous, verdicts["Progressing"].reason == "Complete"),
        autoscaling=scaling.status if scaling else previous.autoscaling if spec.autoscaling else None,
    )


def invalid(pool: Owner, message: str, seen: Observation, previous: PoolStatus) -> PoolStatus:
    """The status of a pool whose spec the API server let through but the operator cannot use.

    While the pool still serves, Ready stays true for the generation that it last described. `kubectl wait` takes a
    condition of an older generation as not met, so it does not pass for the spec that failed.
    """
    generation, before = pool.metadata.generation, previous.condition("Ready")
    ready = {role: count_ready(seen.pods, role) for role in names.ROLES}
    verdicts = {
        "Ready": Verdict(False, "InvalidSpec", message),
        "Progressing": Verdict(False, "RolloutHalted", "whatever already runs is left as it is"),
        "Degraded": Verdict(True, "InvalidSpec", message),
    }
    if _routed(pool, seen) and any(ready.values()):
        verdicts["Ready"] = Verdict(True, "Serving", f"{sum(ready.values())} engines are ready, on an earlier spec")
    readiness, *others = _conditions(verdicts, previous, generation, seen.now)
    if before:
        readiness = readiness.model_copy(update={"observed_generation": before.observed_generation})
    roles: dict[str, RoleStatus] = {
        role: _counted(previous.role(role).replicas, ready[role], updated=0) for role in names.ROLES
    }
    return previous.model_copy(update={"observed_generation": generation, "conditions": (readiness, *others), **roles})


def changes(previous: PoolStatus, status: PoolStatus) -> list[Event]:
    """An event for each condition that has a new reason. The autoscaler reports its own."""
    events = []
    for condition in status.conditions:
        before = previous.condition(condition.type)
        if condition.reason == (before.reason if before else "Healthy") or condition.type == "Autoscaling":
            continue
        if condition.type == "Ready" and condition.status == "False" and not (before and before.status == "True"):
            continue  # the other two conditions say why
        bad = condition.reason == "RolloutHalted" or (condition.type, condition.status) in _BAD
        reason = "NotReady" if bad and condition.type == "Ready" else condition.reason
        events.append(Event("Warning" if bad else "Normal", reason, condition.message))
    return events


def _problems(situation: Situation) -> list[Problem]:
    seen = situation.seen
    found = [
        *situation.obstacles,
        *(engine.problem for fleet in situation.fleets for engine in fleet.engines),
        *(problems.of_pod(pod, seen) for pod in seen.pods if pod.role == names.ROUTER),
        problems.of_deployment(seen.children.get(("Deployment", child_name(situation.pool, names.ROUTER)))),
    ]
    return list(dict.fromkeys(problem for problem in found if problem))


def _ready(situation: Situation, found: list[Problem], before: Condition | None) -> Verdict:
    """A pool turns ready once it has come up, and stays so while it can answer, which either role can do alone."""
    fleets, scaling = situation.fleets, situation.scaling
    engines = [engine for fleet in fleets for engine in fleet.engines]
    wanted, ready = sum(fleet.group.wanted for fleet in fleets), sum(engine.ready for engine in engines)
    routed = _routed(situation.pool, situation.seen)
    was = before.reason if before and before.status == "True" else None
    both_roles = all(any(engine.ready for engine in fleet.engines) for fleet in fleets if fleet.group.wanted)
    came_up = both_roles and all(engine.ready or engine.problem for engine in engines)
    count = f"{ready} of {wanted} engines are ready"

    if routed and ready and (was or came_up):
        return Verdict(True, "Serving", count if both_roles else f"{count}, so one role serves requests whole")
    if routed and scaling and scaling.asleep:
        return Verdict(True, "ScaledToZero", "the pool is idle and holds no GPU; the next request wakes it")
    if routed and scaling and was in ("ScaledToZero", "Waking") and not found:
        return Verdict(True, "Waking", "requests wait in the router while the engines start")
    if found:
        return Verdict(False, found[0].reason, found[0].message)
    if not wanted and not scaling:
        return Verdict(False, "Stopped", "the spec asks for no engines")
    return Verdict(False, "Starting", count if routed else f"{count}; no router is ready")


def _routed(pool: Owner, seen: Observation) -> bool:
    """Whether a request to the pool's address reaches a router."""
    return ("Service", child_name(pool)) in seen.children and any(pod.ready and pod.routes for pod in seen.pods)


def _progressing(situation: Situation, found: list[Problem]) -> Verdict:
    fleets = situation.fleets
    states = [engine for fleet in fleets for engine in fleet.group.engines]
    wanted = sum(fleet.group.wanted for fleet in fleets)
    old = any(not state.current for state in states)
    # With nothing left that might come up by itself, engines that have failed use up maxUnavailable for good.
    blocked = old and found and not situation.plan.replace and all(state.ready or state.failed for state in states)

    if situation.paused:
        return Verdict(False, "Paused", f"the annotation {names.PAUSE_ANNOTATION} keeps the operator from any change")
    if situation.obstacles or situation.plan.halted_by or blocked:
        return Verdict(False, "RolloutHalted", f"{_halting(situation, found).message}; fix that, or revert the spec")
    proven = sum(state.current and state.ready for state in states)
    up = sum(engine.ready and engine.runs(fleet.template) for fleet in fleets for engine in fleet.engines)
    if any(fleet.pods and (old or (proven < wanted and not fleet.group.settled)) for fleet in fleets):
        return Verdict(True, "RollingOut", f"{up} of {wanted} engines are updated and ready")
    if leaving := [
        pod.name for fleet in fleets for pod in fleet.pods if pod.ordinal >= fleet.group.wanted * fleet.nodes
    ]:
        return Verdict(True, "Scaling", f"waiting for {', '.join(leaving)} to drain")
    if proven < wanted:
        drained = ", ".join(pod.name for fleet in fleets for pod in fleet.pods if pod.drained)
        why = f"; {names.DRAIN_ANNOTATION} is set on {drained}" if drained else ""
        return Verdict(True, "Starting", f"{up} of {wanted} engines are up{why}")
    if not _routers_updated(situation):
        replacing = any(pod.ready for pod in situation.seen.pods if pod.role == names.ROUTER)
        return Verdict(True, "RollingOut" if replacing else "Starting", "waiting for the routers")
    return Verdict(False, "Complete", "every pod runs the present spec")


def _halting(situation: Situation, found: list[Problem]) -> Problem:
    culprit = None if situation.obstacles else situation.plan.halted_by
    own = (fleet.engines[culprit.index].problem for fleet in situation.fleets if culprit and fleet.role == culprit.role)
    return next(own, None) or found[0]


def _routers_updated(situation: Situation) -> bool:
    deployment = situation.seen.children.get(("Deployment", child_name(situation.pool, names.ROUTER)))
    if deployment is None:
        return True
    status = deployment.get("status", {})
    counts = {status.get(count) for count in ("replicas", "updatedReplicas", "readyReplicas")}
    current = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return current and counts == {deployment["spec"]["replicas"]} and situation.pool.spec.router.mode == "Deployment"


def _degraded(found: list[Problem]) -> Verdict:
    if not found:
        return Verdict(False, "Healthy", "no pod has a known problem")
    others = ", ".join(sorted({problem.reason for problem in found[1:]}))
    return Verdict(
        True, found[0].reason, found[0].message + (f" (and {len(found) - 1} more: {others})" if others else "")
    )


def _default_images(situation: Situation, previous: PoolStatus, complete: bool) -> dict[str, str] | None:
    """A default that the spec has left is remembered until the rollout ends, so that a revert comes back to it."""
    engine = situation.pool.spec.engine
    left = {} if complete else previous.default_engine_image or {}
    in_use: dict[str, str] = {} if engine.image or engine.simulate else {engine.device: situation.image}
    return left | in_use or None


def _role_status(fleet: Fleet) -> RoleStatus:
    updated = sum(engine.runs(fleet.template) for engine in fleet.engines)
    return _counted(fleet.group.wanted, sum(engine.ready for engine in fleet.engines), updated)


def _counted(wanted: int, ready: int, updated: int) -> RoleStatus:
    return RoleStatus(replicas=wanted, ready_replicas=ready, updated_replicas=updated, ready=f"{ready}/{wanted}")


def _conditions(
    verdicts: dict[str, Verdict], previous: PoolStatus, generation: int | None, now: float
) -> tuple[Condition, ...]:
    conditions = []
    for type_, verdict in verdicts.items():
        before = previous.condition(type_)
        unchanged = before if before and before.status == str(verdict.holds) else None
        condition = Condition(
            type=type_,
            status="True" if verdict.holds else "False",
            reason=verdict.reason,
            message=verdict.message[:_MAX_MESSAGE_LENGTH],
            last_transition_time=unchanged.last_transition_time if unchanged else datetime.fromtimestamp(int(now), UTC),
            observed_generation=generation,
        )
        conditions.append(condition)
    return tuple(conditions)
