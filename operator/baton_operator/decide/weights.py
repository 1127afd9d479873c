"""Decides the next step of an update of the weights: a rollout that reloads engines instead of replacing them.

It knows nothing of Kubernetes, so the local runner takes the same steps. All that it remembers is in the engines'
assignments and in the status, so it carries on after a restart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton_core.pool.names import ROLES
from baton_core.pool.spec import PoolSpec
from baton_core.pool.weights import Assignment, Weights, WeightsStatus
from baton_operator.decide import rollout
from baton_operator.decide.assignments import MOST_FAILED_LOADS, Engine, brought_up_to_date, held_back, towards

MOST_CRASHES = 2  # one may be chance


@dataclass(frozen=True)
class Target:
    weights: Weights
    generation: int | None  # a failed update is tried again when this changes
    replicas: int  # the engines that the pool should have
    own_path: str | None  # from where engines can reload the model's own weights, if they can


@dataclass(frozen=True)
class Update:
    engines: Sequence[Engine]  # with their next assignments
    assign: dict[str, Assignment]  # those that have changed, by the engine's name
    load: list[Engine]
    restart: list[Engine]
    status: WeightsStatus
    own_path: str | None
    problem: str | None  # why engines do not get the wanted weights
    awaited: str | None  # None once every engine that is up serves with the weights that it is to have
    is_under_way: bool  # an engine is out of use, and should soon be back

    @property
    def has_withdrawn_engines(self) -> bool:
        return any(engine.is_up and engine.has_work_to_do for engine in self.engines) and not self.problem


def plan(spec: PoolSpec, target: Target, engines: Sequence[Engine], status: WeightsStatus, now: float) -> Update:
    written = {engine.name: engine.assignment for engine in engines}
    if status.generation != target.generation:
        status = status.model_copy(update={"generation": target.generation, "failure": None, "crashes": ()})
    status = _count_crashes(target, engines, status)
    engines = [replace(engine, assignment=brought_up_to_date(engine, now)) for engine in engines]
    status = _give_up_if_bad(target.weights, engines, status)

    goal = status.last_good if status.failure and status.last_good else target.weights
    is_proven = goal == status.last_good or _count_passed(engines, goal) > 0
    casualty = None if is_proven else _casualty(engines, goal, status)
    turn = _whose_turn(spec, target, goal, engines, is_proven=is_proven, hold=casualty is not None)
    engines = [_reassigned(engine, goal, spec.drain_timeout, has_turn=engine.name in turn) for engine in engines]
    assign = {engine.name: engine.assignment for engine in engines if engine.assignment != written[engine.name]}
    due = [engine for engine in engines if engine.name not in assign and _is_due(engine, goal, now)]
    restart = [engine for engine in due if _needs_restart(engine, target)]

    awaited = _awaited(engines, goal, target.replicas)
    if casualty:
        awaited = (
            f"{casualty.name} to work again, since it failed with {describe(goal)} and no engine has passed with it"
        )
    if not awaited and _count_passed(engines, goal):
        status = status.model_copy(update={"last_good": goal, "version": goal.version})
    return Update(
        engines=engines,
        assign=assign,
        load=[engine for engine in due if engine not in restart],
        restart=restart,
        status=status.model_copy(update={"updated_replicas": _count_passed(engines, target.weights)}),
        own_path=target.own_path,
        problem=status.failure or _why_failing(engines, goal, is_proven=is_proven),
        awaited=awaited,
        is_under_way=any(_is_on_its_way(engine, now) for engine in engines),
    )


def describe(weights: Weights) -> str:
    names = ", ".join(adapter.name for adapter in weights.adapters)
    return f"version {weights.version}" + (f" with the adapters {names}" if names else "")


def _count_passed(engines: Sequence[Engine], weights: Weights) -> int:
    return sum(engine.is_assigned(weights) and engine.has_passed for engine in engines)


def _count_crashes(target: Target, engines: Sequence[Engine], status: WeightsStatus) -> WeightsStatus:
    """Weights can load and still kill an engine, at once or at its next request."""
    if status.failure or target.weights == status.last_good or _count_passed(engines, target.weights):
        return status
    crashed = [
        engine.process
        for engine in engines
        if engine.is_assigned(target.weights)
        and engine.assignment.after_restarts(engine.restarts) != engine.assignment
        and not _needs_restart(engine, target)
    ]
    return status.model_copy(update={"crashes": tuple(sorted({*status.crashes, *crashed}))[:MOST_CRASHES]})


def _casualty(engines: Sequence[Engine], weights: Weights, status: WeightsStatus) -> Engine | None:
    """One that these weights may have killed or hung. It is to try them again before another engine is risked."""
    for engine in engines:
        has_had_them = engine.is_assigned(weights) or engine.process in status.crashes
        if has_had_them and (engine.is_failing or not engine.is_up):
            return engine
    return None


def _give_up_if_bad(wanted: Weights, engines: Sequence[Engine], status: WeightsStatus) -> WeightsStatus:
    """A pool that has nothing to go back to keeps trying instead."""
    if status.failure or status.last_good in (None, wanted):
        return status
    assert status.last_good
    served = [status.last_good, *(engine.assignment.weights for engine in engines if not engine.assignment.change)]
    failure = next(filter(None, (_why_ambiguous(wanted, earlier) for earlier in served)), None)
    failure = failure or _why_failing(engines, wanted, is_proven=_count_passed(engines, wanted) > 0)
    if not failure and len(status.crashes) >= MOST_CRASHES:
        failure = f"engines died {len(status.crashes)} times with {describe(wanted)}, and none generated"
    return status.model_copy(update={"failure": failure})


def _why_ambiguous(wanted: Weights, earlier: Weights) -> str | None:
    new = wanted.checkpoint
    old = earlier.checkpoint
    if not (new and old) or new == old:
        return None
    if new.version == old.version:
        return f"version {old.version} already names {old.path}: give {new.path} another"
    if new.path == old.path:
        return f"{old.path} holds version {old.version}: save version {new.version} in a directory of its own"
    return None


def _why_failing(engines: Sequence[Engine], weights: Weights, *, is_proven: bool) -> str | None:
    """Once one engine has passed with these weights, another's failure to generate is its own."""
    for engine in engines:
        if not engine.is_assigned(weights):
            continue
        change = engine.assignment.change
        if change and change.cause:
            return f"{engine.name} {change.cause}"
        if engine.why_suspended and not is_proven:
            return f"with {describe(weights)}, {engine.name} {engine.why_suspended}"
    return None


def _whose_turn(
    spec: PoolSpec, target: Target, goal: Weights, engines: Sequence[Engine], *, is_proven: bool, hold: bool
) -> set[str]:
    """The rollout's own order and limits. Only engines that are up count, so a missing one holds nothing up.

    `hold` withdraws no engine that serves.
    """
    up = [engine for engine in engines if engine.is_up]
    # An unwell engine would be no test of new weights, and one that has them would never give its turn back.
    counted = [each for each in up if not each.is_unwell or (is_proven and not each.is_assigned(goal))] or up
    by_role = {role: [engine for engine in counted if engine.role == role] for role in ROLES}
    roles = []
    for role, own in by_role.items():
        states = tuple(_state(engine, index, goal) for index, engine in enumerate(own))
        roles.append(rollout.RoleState(role, len(own), states, on_trial=not is_proven))
    goes_by_restarts = not (goal.checkpoint or target.own_path) and any(
        engine.assignment.weights.checkpoint for engine in engines
    )
    is_last_of_several = len(counted) == 1 and target.replicas > 1
    step = rollout.plan(
        roles,
        max_unavailable=max(spec.rollout.max_unavailable, 1) if is_proven else 1,
        routers_ready=True,  # a sidecar goes on routing while its engine reloads
        hold=hold or is_last_of_several or (goes_by_restarts and len(up) < target.replicas),
    )
    return {by_role[state.role][state.index].name for state in step.replace}


def _state(engine: Engine, index: int, goal: Weights) -> rollout.EngineState:
    if engine.is_assigned(goal):
        return rollout.EngineState(engine.role, index, ready=engine.has_passed)
    is_in_use = not (engine.assignment.change or engine.is_unwell)
    return rollout.EngineState(engine.role, index, updated=False, ready=is_in_use)


def _reassigned(engine: Engine, goal: Weights, drain_seconds: float, *, has_turn: bool) -> Engine:
    if engine.is_assigned(goal) or engine.is_loading:
        return engine
    if has_turn:
        return replace(engine, assignment=towards(engine, goal, drain_seconds))
    if not (engine.is_up or engine.assignment.change):
        return replace(engine, assignment=held_back(engine, drain_seconds))
    return engine


def _is_on_its_way(engine: Engine, now: float) -> bool:
    change = engine.assignment.change
    is_resting = change is not None and now < change.retry_at
    return engine.is_up and not (engine.has_passed or engine.is_unwell or is_resting)


def _is_due(engine: Engine, goal: Weights, now: float) -> bool:
    is_released = engine.has_work_to_do and not engine.awaited_router
    return is_released and engine.is_assigned(goal) and _is_on_its_way(engine, now) and not engine.is_loading


def _needs_restart(engine: Engine, target: Target) -> bool:
    assignment = engine.assignment
    change = assignment.change
    if not change:
        return False
    has_nothing_to_reload = change.reloads and not (assignment.weights.checkpoint or target.own_path)
    return has_nothing_to_reload or change.failures >= MOST_FAILED_LOADS


def _awaited(engines: Sequence[Engine], goal: Weights, replicas: int) -> str | None:
    """An engine that is not up is not waited for, since it is loaded before it gets any traffic."""
    up = [engine for engine in engines if engine.is_up]
    left = [each for each in up if not (each.is_assigned(goal) and (each.has_passed or each.is_unwell))]
    if not left:
        return "an engine that works" if replicas and not _count_passed(up, goal) else None
    engine = min(left, key=lambda each: not each.is_assigned(goal))
    if engine.load and engine.load.obstacle:
        return f"{engine.name}, which {engine.load.obstacle}"
    if not engine.is_assigned(goal):
        return f"the turn of {engine.name}"
    if not engine.assignment.change:
        return f"the routers to test {engine.name}"
    if engine.awaited_router:
        return f"{engine.awaited_router} to take its requests off {engine.name}"
    return f"{engine.name} to load"
