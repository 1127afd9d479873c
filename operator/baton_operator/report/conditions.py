"""Judges a pool's Ready, Progressing and Degraded conditions, in words that a person can act on."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.pool import names
from baton_core.pool.spec import InferencePool
from baton_core.pool.status import Condition, PoolStatus
from baton_operator.autoscaling.autoscaler import Scaling
from baton_operator.decide.decision import Decision
from baton_operator.decide.engine_sets import EngineSet, all_engines
from baton_operator.events import Verdict
from baton_operator.kinds import Object
from baton_operator.manifests.identity import Owner, child_name
from baton_operator.observe import problems
from baton_operator.observe.observation import Observation
from baton_operator.observe.problems import Problem


@dataclass(frozen=True)
class Outcome:
    """What the earlier steps of one reconcile found and did."""

    pool: InferencePool
    seen: Observation
    scaling: Scaling | None
    decision: Decision
    obstacles: Sequence[Problem]  # what keeps the operator from applying all of the spec
    paused: bool


def judge(outcome: Outcome, previous: PoolStatus) -> dict[str, Verdict]:
    """A verdict for each type of condition that the pool has."""
    found = _problems(outcome)
    verdicts = {
        "Ready": _ready(outcome, found, previous.condition("Ready")),
        "Progressing": _progressing(outcome, found),
        "Degraded": _degraded(found),
    }
    if outcome.scaling:
        verdicts["Autoscaling"] = outcome.scaling.condition
    return verdicts


def has_ready_router(pool: Owner, seen: Observation) -> bool:
    """Whether a request to the pool's address reaches a router."""
    return ("Service", child_name(pool)) in seen.children and any(pod.ready and pod.routes for pod in seen.pods)


def _problems(outcome: Outcome) -> list[Problem]:
    found = [
        *outcome.obstacles,
        *(engine.problem for engine in all_engines(outcome.decision.engine_sets)),
        *(problems.of_pod(pod, outcome.seen) for pod in outcome.seen.pods_of(names.ROUTER)),
        problems.of_deployment(_router_deployment(outcome)),
    ]
    return list(dict.fromkeys(problem for problem in found if problem))


def _ready(outcome: Outcome, found: list[Problem], before: Condition | None) -> Verdict:
    """A pool turns ready once it has come up, and stays so while it can answer, which either role can do alone."""
    engine_sets = outcome.decision.engine_sets
    engines = all_engines(engine_sets)
    wanted = sum(each.state.wanted for each in engine_sets)
    ready = sum(engine.ready for engine in engines)
    routed = has_ready_router(outcome.pool, outcome.seen)
    was_ready_as = before.reason if before and before.status == "True" else None
    both_roles = all(any(engine.ready for engine in each.engines) for each in engine_sets if each.state.wanted)
    came_up = both_roles and all(engine.ready or engine.problem for engine in engines)
    count = f"{ready} of {wanted} engines are ready"

    if routed and ready and (was_ready_as or came_up):
        return Verdict(True, "Serving", count if both_roles else f"{count}, so one role serves requests whole")
    if routed and outcome.scaling and outcome.scaling.asleep:
        return Verdict(True, "ScaledToZero", "the pool is idle and holds no GPU; the next request wakes it")
    if routed and outcome.scaling and was_ready_as in ("ScaledToZero", "Waking") and not found:
        return Verdict(True, "Waking", "requests wait in the router while the engines start")
    if found:
        return Verdict(False, found[0].reason, found[0].message)
    if not wanted and not outcome.scaling:
        return Verdict(False, "Stopped", "the spec asks for no engines")
    return Verdict(False, "Starting", count if routed else f"{count}; no router is ready")


def _progressing(outcome: Outcome, found: list[Problem]) -> Verdict:
    if outcome.paused:
        return Verdict(False, "Paused", f"the annotation {names.PAUSE_ANNOTATION} keeps the operator from any change")
    cause = _cause_of_halt(outcome, found)
    if cause:
        return Verdict(False, "RolloutHalted", f"{cause.message}; fix that, or revert the spec")
    engines_changing = _engines_changing(outcome.decision.engine_sets)
    if engines_changing:
        return engines_changing
    if not _routers_updated(outcome):
        replacing = any(pod.ready for pod in outcome.seen.pods_of(names.ROUTER))
        return Verdict(True, "RollingOut" if replacing else "Starting", "waiting for the routers")
    return Verdict(False, "Complete", "every pod runs the present spec")


def _cause_of_halt(outcome: Outcome, found: list[Problem]) -> Problem | None:
    if outcome.obstacles:
        return outcome.obstacles[0]
    engine_sets = outcome.decision.engine_sets
    plan = outcome.decision.plan
    if plan.halted_by:
        engines = next(each.engines for each in engine_sets if each.role == plan.halted_by.role)
        return engines[plan.halted_by.index].problem
    states = [state for each in engine_sets for state in each.state.engines]
    outdated = any(not state.updated for state in states)
    # With nothing left that might come up by itself, engines that have failed use up maxUnavailable for good.
    at_rest = not plan.replace and all(state.ready or state.failed for state in states)
    return found[0] if found and outdated and at_rest else None


def _engines_changing(engine_sets: Sequence[EngineSet]) -> Verdict | None:
    states = [state for each in engine_sets for state in each.state.engines]
    wanted = sum(each.state.wanted for each in engine_sets)
    outdated = any(not state.updated for state in states)
    too_few = sum(state.updated and state.ready for state in states) < wanted
    # Unlike `too_few`, this counts the engines that routers may not have found yet.
    up = sum(engine.ready and engine.runs(each.template) for each in engine_sets for engine in each.engines)

    for each in engine_sets:
        if each.pods and (outdated or (too_few and not each.state.settled)):
            return Verdict(True, "RollingOut", f"{up} of {wanted} engines are updated and ready")
    surplus = [pod.name for each in engine_sets for pod in each.pods if pod.ordinal >= each.state.wanted * each.nodes]
    if surplus:
        return Verdict(True, "Scaling", f"waiting for {', '.join(surplus)} to drain")
    if too_few:
        drained = ", ".join(pod.name for each in engine_sets for pod in each.pods if pod.drained)
        why = f"; {names.DRAIN_ANNOTATION} is set on {drained}" if drained else ""
        return Verdict(True, "Starting", f"{up} of {wanted} engines are up{why}")
    return None


def _routers_updated(outcome: Outcome) -> bool:
    deployment = _router_deployment(outcome)
    if deployment is None:
        return True
    if outcome.pool.spec.router.mode != "Deployment":
        return False
    status = deployment.get("status", {})
    if status.get("observedGeneration") != deployment["metadata"]["generation"]:
        return False
    wanted = deployment["spec"]["replicas"]
    return all(status.get(count) == wanted for count in ("replicas", "updatedReplicas", "readyReplicas"))


def _router_deployment(outcome: Outcome) -> Object | None:
    return outcome.seen.children.get(("Deployment", child_name(outcome.pool, names.ROUTER)))


def _degraded(found: list[Problem]) -> Verdict:
    if not found:
        return Verdict(False, "Healthy", "no pod has a known problem")
    first, *others = found
    message = first.message
    if others:
        reasons = ", ".join(sorted({problem.reason for problem in others}))
        message += f" (and {len(others)} more: {reasons})"
    return Verdict(True, first.reason, message)
