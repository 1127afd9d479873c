"""Decides the next step of a rollout or a change of size. It keeps no state, so it carries on after a restart.

A StatefulSet's `partition` says what a missing pod comes back as: the old template below it, the new one from it
upward. The plan lowers it as engines are replaced, so an old engine that is evicted while a bad rollout is halted
comes back as it was. That takes engines from the top down. To mend a broken one out of turn, the plan lifts the
partition altogether (None, the `OnDelete` strategy) until its pods have been made again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.pool.names import Role


@dataclass(frozen=True, slots=True)
class Engine:
    role: Role
    index: int
    current: bool = True  # it runs the wanted template or, if it is gone, will come back on it
    ready: bool = False
    failed: bool = False  # it is not ready, for a known cause
    gone: bool = False  # its pods are terminating or missing
    routes: bool = False  # its pod has a sidecar router


@dataclass(frozen=True, slots=True)
class Group:
    """The engines of one role."""

    role: Role
    wanted: int
    engines: tuple[Engine, ...] = ()  # one for each place in the StatefulSet, in order
    settled: bool = True  # the wanted template is also the one below the partition
    reshaping: bool = False  # its pods were made for another `nodes`, so all must go before any is made again
    unpartitioned: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    sizes: dict[Role, int]
    partitions: dict[Role, int | None]
    replace: tuple[Engine, ...]
    halted_by: Engine | None


def plan(groups: Sequence[Group], *, max_unavailable: int, routers_ready: bool) -> Plan:
    """`routers_ready` says that the pool has a ready router outside its engine pods."""
    sizes = _sizes(groups, routers_ready)
    kept = {group.role: group.engines[: sizes[group.role]] for group in groups}
    on_trial = [e for g in groups if not g.settled for e in kept[g.role] if e.current and not e.ready]
    serving = [engine for engines in kept.values() for engine in engines if engine.ready]
    halted_by = next((engine for engine in on_trial if engine.failed), None)
    rolling = [group for group in groups if not group.reshaping]

    # An old engine that is down costs nothing to replace, unless the new template may turn out worse.
    replace = [
        engine
        for group in rolling
        if group.settled or not on_trial or not serving
        for engine in kept[group.role]
        if not (engine.current or engine.ready or engine.gone)
    ]

    while not halted_by and sum(sizes.values()) - len(serving) < max_unavailable:
        in_turn = [_next_in_turn(kept[group.role], replace) for group in rolling]
        only_engine = sum(group.wanted for group in groups) == sum(sizes.values()) == 1
        spare = [e for e in in_turn if e and (only_engine or _can_spare(e, serving, routers_ready))]
        if not spare:
            break
        # The role that is furthest behind goes next, so that each revision has both roles for as long as it can.
        engine = max(spare, key=lambda e: (e.index + 1) / sizes[e.role])
        replace.append(engine)
        serving.remove(engine)

    partitions = {group.role: _partition(group, sizes[group.role], replace) for group in groups}
    return Plan(sizes, partitions, tuple(replace), halted_by)


def held(step: Plan, groups: Sequence[Group]) -> Plan:
    """The step's changes of size alone, with no engine taken down for an update."""
    sizes = {group.role: len(group.engines) if group.reshaping else step.sizes[group.role] for group in groups}
    partitions = {group.role: _partition(group, sizes[group.role], ()) for group in groups}
    return Plan(sizes, partitions, (), step.halted_by)


def _sizes(groups: Sequence[Group], routers_ready: bool) -> dict[Role, int]:
    """The wanted sizes, except that the last ready engine and the last ready router stay until they are relieved."""
    sizes = {group.role: 0 if group.reshaping else group.wanted for group in groups}
    ready = sorted((e for group in groups for e in group.engines if e.ready), key=lambda e: e.role != "decode")
    can_relieve = {group.role for group in groups if group.wanted}
    for group in groups:
        if group.reshaping and can_relieve == {group.role}:
            ready = [engine for engine in ready if engine.role != group.role]
    routers = [] if routers_ready or any(g.reshaping for g in groups if g.role == "decode") else ready
    for needed in ([engine for engine in routers if engine.routes], ready):
        if can_relieve and needed and not any(engine.index < sizes[engine.role] for engine in needed):
            sizes[needed[0].role] = needed[0].index + 1
    return sizes


def _next_in_turn(engines: Sequence[Engine], replace: Sequence[Engine]) -> Engine | None:
    return next((e for e in reversed(engines) if e.ready and not e.current and e not in replace), None)


def _can_spare(engine: Engine, serving: Sequence[Engine], routers_ready: bool) -> bool:
    others = [other for other in serving if other != engine]
    return bool(others) and (routers_ready or not engine.routes or any(other.routes for other in others))


def _partition(group: Group, size: int, replace: Sequence[Engine]) -> int | None:
    if group.settled or (group.reshaping and size):
        return size  # which also keeps an edit of the StatefulSet from rolling any pod
    engines = group.engines[:size]
    partition = max((e.index + 1 for e in engines if not e.current and e not in replace), default=0)
    out_of_turn = any(e in replace or (e.gone and group.unpartitioned) for e in engines[:partition])
    return None if out_of_turn else partition
