"""Builds a pool's status, and the events that announce a change in it."""

from datetime import UTC, datetime

from baton_core.pool import names
from baton_core.pool.autoscaling import AutoscalingStatus
from baton_core.pool.spec import Metadata
from baton_core.pool.status import Condition, PoolStatus, RoleStatus
from baton_operator.decide.engine_sets import EngineSet, all_engines
from baton_operator.events import Event, Verdict
from baton_operator.manifests.identity import Owner
from baton_operator.observe import serving
from baton_operator.observe.engine import count_ready
from baton_operator.observe.observation import Observation
from baton_operator.observe.problems import Problem
from baton_operator.report import weights
from baton_operator.report.conditions import has_ready_router, judge
from baton_operator.report.outcome import Outcome

_MAX_MESSAGE_LENGTH = 1000
_BAD = {("Ready", "False"), ("Degraded", "True")}


def describe(outcome: Outcome, previous: PoolStatus) -> PoolStatus:
    metadata = outcome.pool.metadata
    engine_sets = outcome.decision.engine_sets
    verdicts = judge(outcome, previous)
    roles = {each.role: _role_status(each) for each in engine_sets}
    scheme = "https" if outcome.pool.spec.router.tls_secret else "http"
    conditions = _conditions(verdicts, previous, metadata.generation, outcome.seen.now)
    update = outcome.decision.updates.wanted
    return PoolStatus(
        observed_generation=metadata.generation,
        conditions=conditions,
        reason=_main_reason(conditions),
        url=f"{scheme}://{metadata.name}.{metadata.namespace}.svc:{names.ROUTER_PORT}",
        revision=outcome.decision.revision,
        replicas=len([engine for engine in all_engines(engine_sets) if engine.pods]),
        selector=f"{names.POOL_LABEL}={metadata.name},{names.ROLE_LABEL} in (decode,prefill)",
        prefill=roles.get("prefill", RoleStatus()),
        decode=roles["decode"],
        default_engine_image=_default_images(outcome, previous, verdicts["Progressing"].reason == "Complete"),
        proven_templates=outcome.decision.proven_templates or None,
        autoscaling=_autoscaling_status(outcome, previous),
        weights=update.status if update else None,
    )


def invalid(pool: Owner, message: str, seen: Observation, previous: PoolStatus) -> PoolStatus:
    """The status of a pool whose spec the API server let through but the operator cannot use.

    While the pool still serves, Ready stays true for the generation that it last described. `kubectl wait` takes a
    condition of an older generation as not met, so it does not pass for the spec that failed.
    """
    generation = pool.metadata.generation
    before = previous.condition("Ready")
    ready = {role: count_ready(seen.pods, role) for role in names.ROLES}
    verdicts = _halted_by(Problem("InvalidSpec", message))
    if has_ready_router(pool, seen) and any(ready.values()) and serving.of_pool(seen).can_answer:
        verdicts["Ready"] = Verdict(True, "Serving", f"{sum(ready.values())} engines are ready, on an earlier spec")
    readiness, *others = _conditions(verdicts, previous, generation, seen.now)
    if before:
        readiness = readiness.model_copy(update={"observed_generation": before.observed_generation})
    roles: dict[str, RoleStatus] = {
        role: _counted(previous.role(role).replicas, ready[role], updated=0) for role in names.ROLES
    }
    return _with_conditions(previous, generation, (readiness, *others)).model_copy(update=roles)


def unobserved(metadata: Metadata, problem: Problem, previous: PoolStatus, now: float) -> PoolStatus:
    """The status of a pool whose objects cannot be read. Serving does not need that, so Ready stays as it was."""
    readiness, *others = _conditions(_halted_by(problem), previous, metadata.generation, now)
    return _with_conditions(previous, metadata.generation, (previous.condition("Ready") or readiness, *others))


def _with_conditions(status: PoolStatus, generation: int | None, conditions: tuple[Condition, ...]) -> PoolStatus:
    """Any other condition goes, since it is not known to hold for this generation."""
    changed = {"observed_generation": generation, "conditions": conditions, "reason": _main_reason(conditions)}
    return status.model_copy(update=changed)


def _main_reason(conditions: tuple[Condition, ...]) -> str:
    """A fault comes first, and then whatever is changing in a pool that serves."""
    ready, progressing, degraded = conditions[:3]
    if degraded.status == "True":
        return degraded.reason
    is_held = progressing.status == "False" and progressing.reason != "Complete"
    is_changing = progressing.status == "True" and ready.reason == "Serving"
    return progressing.reason if is_held or is_changing else ready.reason


def _halted_by(problem: Problem) -> dict[str, Verdict]:
    return {
        "Ready": Verdict(False, problem.reason, problem.message),
        "Progressing": Verdict(False, "RolloutHalted", "whatever already runs is left as it is"),
        "Degraded": Verdict(True, problem.reason, problem.message),
    }


def changes(previous: PoolStatus, status: PoolStatus) -> list[Event]:
    """An event for each condition that has a new reason. The autoscaler reports its own, and Progressing an update."""
    events = []
    for condition in status.conditions:
        before = previous.condition(condition.type)
        reason_before = before.reason if before else "Healthy"
        if condition.reason == reason_before or condition.type in ("Autoscaling", weights.CONDITION):
            continue
        was_true = before is not None and before.status == "True"
        if condition.type == "Ready" and condition.status == "False" and not was_true:
            continue  # the other two conditions say why
        bad = condition.reason == "RolloutHalted" or (condition.type, condition.status) in _BAD
        reason = "NotReady" if bad and condition.type == "Ready" else condition.reason
        events.append(Event("Warning" if bad else "Normal", reason, condition.message))
    return events


def _autoscaling_status(outcome: Outcome, previous: PoolStatus) -> AutoscalingStatus | None:
    """A paused pool keeps its autoscaler's targets, to carry on from."""
    if outcome.scaling:
        return outcome.scaling.status
    return previous.autoscaling if outcome.pool.spec.autoscaling else None


def _default_images(outcome: Outcome, previous: PoolStatus, complete: bool) -> dict[str, str] | None:
    """A default that the spec has left is remembered until the rollout ends, so that a revert comes back to it."""
    engine = outcome.pool.spec.engine
    images: dict[str, str] = {}
    if not complete:
        images |= previous.default_engine_image or {}
    if not engine.image and not engine.simulate:
        images[engine.device] = outcome.decision.image
    return images or None


def _role_status(engine_set: EngineSet) -> RoleStatus:
    ready = sum(engine.ready for engine in engine_set.engines)
    updated = sum(engine.runs(engine_set.template) for engine in engine_set.engines)
    return _counted(engine_set.state.wanted, ready, updated)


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
