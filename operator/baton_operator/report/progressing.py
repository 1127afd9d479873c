"""Judges a pool's Progressing condition: whether a change is under way, or why it has halted."""

from collections.abc import Sequence

from baton_core.pool import names
from baton_operator.decide.decision import Decision
from baton_operator.decide.engine_sets import EngineSet
from baton_operator.decide.proof import Proof
from baton_operator.decide.rollout import EngineState
from baton_operator.events import Verdict
from baton_operator.manifests.identity import template_hash
from baton_operator.observe import deadlines, endpoint, problems
from baton_operator.observe.problems import Problem
from baton_operator.report.outcome import Outcome


def progressing(outcome: Outcome, found: list[Problem]) -> Verdict:
    if outcome.paused:
        return Verdict(False, "Paused", f"the annotation {names.PAUSE_ANNOTATION} keeps the operator from any change")
    cause = _cause_of_halt(outcome, found) or outcome.weights_problem or _pod_in_the_way(outcome)
    if cause:
        return Verdict(False, "RolloutHalted", f"{cause.message}; fix that, or revert the spec")
    if outcome.decision.awaited_router:
        return Verdict(True, "RollingOut", f"waiting for {outcome.decision.awaited_router}")
    engines_changing = _engines_changing(outcome.decision)
    if engines_changing:
        return engines_changing
    if not _routers_updated(outcome):
        replacing = any(pod.ready for pod in outcome.seen.pods_of(names.ROUTER))
        return Verdict(True, "RollingOut" if replacing else "Starting", "waiting for the routers")
    if outcome.weights_loaded and not outcome.weights_loaded.holds:
        return Verdict(True, "RollingOut", outcome.weights_loaded.message)
    if outcome.endpoint_problem:
        return Verdict(False, "RolloutHalted", outcome.endpoint_problem.message)
    lagging = endpoint.lagging_routers(outcome.pool, outcome.seen)
    if lagging:
        return Verdict(True, "RollingOut", f"waiting for {lagging[0].name} to take up spec.endpoint")
    if _is_untried(outcome.decision.engine_sets):
        return Verdict(False, "Untried", "the spec changed while the pool had no engine, so none has run it yet")
    return Verdict(False, "Complete", "every pod runs the present spec")


def _cause_of_halt(outcome: Outcome, found: list[Problem]) -> Problem | None:
    if outcome.obstacles:
        return outcome.obstacles[0]
    decision = outcome.decision
    plan = decision.plan
    if plan.halted_by:
        return _why_failed(decision, plan.halted_by)
    states = [state for each in decision.engine_sets for state in each.state.engines]
    outdated = any(not state.updated for state in states)
    is_resizing = any(plan.sizes[each.role] != len(each.engines) for each in decision.engine_sets)
    may_go_on = plan.replace or is_resizing or decision.proof.awaited or decision.awaited_router
    if may_go_on or not outdated or not all(state.ready or state.failed for state in states):
        return None
    # With nothing left that might come up by itself, engines that have failed use up maxUnavailable for good.
    failed = next((state for state in states if state.failed), None)
    if failed:
        return _why_failed(decision, failed)
    return _no_room_to_surge(outcome) or next(iter(found), None)


def _why_failed(decision: Decision, state: EngineState) -> Problem:
    engine_set = next(each for each in decision.engine_sets if each.role == state.role)
    engine = engine_set.engines[state.index]
    problem = engine.problem or decision.proof.failures[engine.name]
    is_extra = state.index >= engine_set.state.wanted
    if is_extra and any(pod.unschedulable for pod in engine.pods):
        return Problem(problem.reason, f"{problem.message}. It is an extra engine, which rollout.maxSurge asks for")
    return problem


def _no_room_to_surge(outcome: Outcome) -> Problem | None:
    engine_sets = outcome.decision.engine_sets
    frees_gpus = any(pod.terminating for each in engine_sets for pod in each.pods)
    if outcome.pool.spec.rollout.max_unavailable or frees_gpus:
        return None
    if not any(each.state.has_outdated and not each.state.surge for each in engine_sets):
        return None
    message = "autoscaling.gpuBudget has no room for an extra engine, and rollout.maxUnavailable is 0"
    return Problem("InsufficientGPUs", message)


def _engines_changing(decision: Decision) -> Verdict | None:
    engine_sets = decision.engine_sets
    states = [state for each in engine_sets for state in each.state.engines]
    wanted = sum(each.state.wanted for each in engine_sets)
    outdated = any(not state.updated for state in states)
    staying = [state for each in engine_sets for state in each.state.engines[: each.state.wanted]]
    too_few = sum(state.updated and state.ready for state in staying) < wanted
    up = sum(_count_up(each, decision.proof) for each in engine_sets)

    is_unfinished = too_few or decision.proof.awaited
    for each in engine_sets:
        if each.pods and (outdated or (is_unfinished and (each.state.on_trial or not each.state.settled))):
            return Verdict(True, "RollingOut", f"{up} of {wanted} engines are updated and ready{_wait(decision.proof)}")
    surplus = [pod.name for each in engine_sets for pod in each.pods if pod.ordinal >= each.state.wanted * each.nodes]
    if surplus:
        return Verdict(True, "Scaling", f"waiting for {', '.join(surplus)} to drain")
    if too_few:
        drained = ", ".join(pod.name for each in engine_sets for pod in each.pods if pod.drained)
        why = f"; {names.DRAIN_ANNOTATION} is set on {drained}" if drained else ""
        return Verdict(True, "Starting", f"{up} of {wanted} engines are up{why}")
    return None


def _count_up(engine_set: EngineSet, proof: Proof) -> int:
    """Unlike the planner, this counts the engines that routers may not have found or tested yet."""
    staying = engine_set.engines[: engine_set.state.wanted]
    running = [engine for engine in staying if engine.ready and engine.runs(engine_set.template)]
    return sum(engine.name not in proof.failures for engine in running)


def _wait(proof: Proof) -> str:
    if proof.is_blind:
        return "; no router reports on them, so they are not tested"
    if proof.untested:
        return f"; waiting for the routers to test {min(proof.untested)}"
    return f"; waiting for {proof.awaited}" if proof.awaited else ""


def _is_untried(engine_sets: Sequence[EngineSet]) -> bool:
    return any(each.state.on_trial for each in engine_sets) and not any(each.state.wanted for each in engine_sets)


def _pod_in_the_way(outcome: Outcome) -> Problem | None:
    """An engine that does not end, or a router of the present spec that does not start."""
    seen = outcome.seen
    found = [deadlines.of_drain(pod, seen.now) for pod in seen.pods if pod.role != names.ROUTER]
    deployment = outcome.router_deployment
    if deployment and not _routers_updated(outcome):
        wanted = template_hash(deployment["spec"]["template"])
        found += [deadlines.of_router(pod, seen) for pod in seen.pods_of(names.ROUTER) if pod.template_hash == wanted]
        found.append(problems.of_deployment(deployment))
    return next(filter(None, found), None)


def _routers_updated(outcome: Outcome) -> bool:
    deployment = outcome.router_deployment
    if deployment is None:
        return True
    if outcome.pool.spec.router.mode != "Deployment":
        return False
    status = deployment.get("status", {})
    if status.get("observedGeneration") != deployment["metadata"]["generation"]:
        return False
    wanted = deployment["spec"]["replicas"]
    return all(status.get(count) == wanted for count in ("replicas", "updatedReplicas", "readyReplicas"))
