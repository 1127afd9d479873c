"""Judges a pool's conditions, in words that a person can act on."""

from baton_core.pool import names
from baton_core.pool.status import Condition, PoolStatus
from baton_operator.decide.engine_sets import all_engines
from baton_operator.events import Verdict
from baton_operator.manifests.identity import Owner, child_name
from baton_operator.observe import deadlines, problems, serving
from baton_operator.observe.observation import Observation
from baton_operator.observe.problems import Problem
from baton_operator.observe.serving import Serving
from baton_operator.report import weights
from baton_operator.report.outcome import Outcome
from baton_operator.report.progressing import progressing


def judge(outcome: Outcome, previous: PoolStatus) -> dict[str, Verdict]:
    """A verdict for each type of condition that the pool has."""
    found = _problems(outcome)
    view = serving.of_pool(outcome.seen)
    verdicts = {
        "Ready": _ready(outcome, found, view, previous.condition("Ready")),
        "Progressing": progressing(outcome, found),
        "Degraded": _degraded(
            [*filter(None, [view.outage]), *found, *view.problems, *filter(None, [outcome.endpoint_problem])]
        ),
    }
    if outcome.scaling:
        verdicts["Autoscaling"] = outcome.scaling.condition
    if outcome.weights_loaded:
        verdicts[weights.CONDITION] = outcome.weights_loaded
    return verdicts


def has_ready_router(pool: Owner, seen: Observation) -> bool:
    """Whether a request to the pool's address reaches a router."""
    return ("Service", child_name(pool)) in seen.children and any(pod.ready and pod.routes for pod in seen.pods)


def _problems(outcome: Outcome) -> list[Problem]:
    found = [
        *outcome.obstacles,
        outcome.weights_problem,
        *(engine.problem for engine in all_engines(outcome.decision.engine_sets)),
        *(deadlines.of_router(pod, outcome.seen) for pod in outcome.seen.pods_of(names.ROUTER)),
        problems.of_deployment(outcome.router_deployment),
        *(deadlines.of_drain(pod, outcome.seen.now) for pod in outcome.seen.pods),
    ]
    return list(dict.fromkeys(problem for problem in found if problem))


def _ready(outcome: Outcome, found: list[Problem], view: Serving, before: Condition | None) -> Verdict:
    """A pool turns ready once it has come up, and stays so while it can answer, which either role can do alone."""
    engine_sets = outcome.decision.engine_sets
    engines = all_engines(engine_sets)
    wanted = outcome.replicas
    ready = sum(engine.ready for engine in engines)
    routed = has_ready_router(outcome.pool, outcome.seen) and outcome.seen.service_accepts
    was_ready_as = before.reason if before and before.status == "True" else None
    both_roles = all(any(engine.ready for engine in each.engines) for each in engine_sets if each.state.wanted)
    settled = serving.routers_have_settled(outcome.seen) or not serving.has_new_pods(outcome.seen)
    came_up = both_roles and settled and all(engine.ready or engine.problem for engine in engines)
    count = f"{ready} of {wanted} engines are ready"
    causes = [*found, *(problem for problem in view.problems if problem.reason in serving.LOSS_OF_ENGINES)]

    if view.outage:
        return Verdict(False, view.outage.reason, view.outage.message)
    if routed and ready and view.can_answer and (was_ready_as or came_up):
        return Verdict(True, "Serving", count if both_roles else f"{count}, so one role serves requests whole")
    if routed and outcome.scaling and outcome.scaling.asleep:
        return Verdict(True, "ScaledToZero", "the pool is idle and holds no GPU; the next request wakes it")
    if routed and outcome.scaling and was_ready_as in ("ScaledToZero", "Waking") and not causes:
        return Verdict(True, "Waking", "requests wait in the router while the engines start")
    if causes:
        return Verdict(False, causes[0].reason, causes[0].message)
    if not wanted and not outcome.scaling:
        return Verdict(False, "Stopped", "the spec asks for no engines")
    if not outcome.seen.service_accepts:
        return Verdict(False, "Starting", f"{count}; the Service does not accept connections yet")
    if not routed:
        return Verdict(False, "Starting", f"{count}; no router is ready")
    return Verdict(False, "Starting", f"{count}; the routers have yet to take them up" if ready == wanted else count)


def _degraded(found: list[Problem]) -> Verdict:
    if not found:
        return Verdict(False, "Healthy", "no pod or router has a known problem")
    first, *others = dict.fromkeys(found)
    message = first.message
    if others:
        reasons = ", ".join(sorted({problem.reason for problem in others}))
        message += f" (and {len(others)} more: {reasons})"
    return Verdict(True, first.reason, message)
