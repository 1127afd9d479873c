"""One updatable engine, and the assignments that take it from the weights that it has to others.

An engine is first withdrawn, by an assignment with a `change`. Once every router has released it, the change is loaded.
An assignment without one then gives it back to the routers, which warm it up as they would a new engine.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton_core.pool.names import Role
from baton_core.pool.weights import Assignment, Change, Weights
from baton_operator.observe.loads import Load
from baton_operator.observe.routers import EngineReport

RETRY_SECONDS = 30.0  # before the weights that an engine has just failed to load are tried on it again
MOST_FAILED_LOADS = 3  # in a row, after which the engine is restarted
_FAILING = ("down", "silent", "suspended", "asleep")


@dataclass(frozen=True)
class Engine:
    name: str
    role: Role
    url: str
    process: str  # differs for each one that has run under this name
    restarts: int
    is_up: bool  # it answers /health, and is not going away
    assignment: Assignment
    # What each router says of its ranks. That is nothing, if the router is silent or has yet to find it.
    views: Mapping[str, Sequence[EngineReport]] = field(default_factory=dict)
    load: Load | None = None

    @property
    def is_loading(self) -> bool:
        return self.load is not None and self.load.is_running

    @property
    def has_work_to_do(self) -> bool:
        change = self.assignment.change
        return change is not None and bool(change.reloads or change.adapters)

    def is_assigned(self, weights: Weights) -> bool:
        """It has them, or is on its way to them."""
        return self.assignment.weights == weights and (self.has_work_to_do or not self.assignment.change)

    @property
    def awaited_router(self) -> str | None:
        """One that has yet to follow its assignment, or to take its requests off a withdrawn engine."""
        for name, ranks in sorted(self.views.items()):
            if not (ranks and all(self._follows(rank) for rank in ranks)):
                return name
        return None

    def _follows(self, rank: EngineReport) -> bool:
        report = rank.weights
        if report is None or report.serial != self.assignment.serial:
            return False
        return report.released or not self.assignment.change

    @property
    def _ranks(self) -> list[EngineReport]:
        """As the routers see them with its present weights."""
        if self.assignment.change or self.awaited_router:
            return []
        return [rank for ranks in self.views.values() for rank in ranks]

    @property
    def has_passed(self) -> bool:
        """Every router uses it, and it has generated since it was loaded. `/health` would show neither."""
        ranks = self._ranks
        in_use = all(rank.in_use or rank.state in ("paused", "draining") for rank in ranks)
        has_generated = any(rank.generation and rank.generation.outcome in ("worked", "refused") for rank in ranks)
        return self.is_up and in_use and has_generated

    @property
    def is_failing(self) -> bool:
        return bool(self._ranks) and all(rank.state in _FAILING for rank in self._ranks)

    @property
    def is_unwell(self) -> bool:
        """No router will test it, since it fails or has been drained by hand."""
        return bool(self._ranks) and all(rank.state in (*_FAILING, "draining") for rank in self._ranks)

    @property
    def why_suspended(self) -> str | None:
        """If every router has suspended it, as for failing its warm-up or the pool's check."""
        ranks = self._ranks
        return ranks[0].problem if ranks and all(rank.state == "suspended" for rank in ranks) else None


def brought_up_to_date(engine: Engine, now: float) -> Assignment:
    """Its assignment, after a restart or a load that has ended."""
    written = engine.assignment
    present = written.after_restarts(engine.restarts)
    if present != written:
        return _succeed(engine, present.weights, present.change)
    load = engine.load
    if not (written.change and load) or load.is_running or load.obstacle:
        return written
    if load.is_stuck:
        return _succeed(engine, written.weights, written.change.model_copy(update={"failures": MOST_FAILED_LOADS}))
    if not load.failure:
        return _succeed(engine, written.weights, None)
    failed = {"failures": written.change.failures + 1, "cause": load.failure, "retry_at": now + RETRY_SECONDS}
    return _succeed(engine, written.weights, written.change.model_copy(update=failed))


def towards(engine: Engine, goal: Weights, drain_seconds: float) -> Assignment:
    """A change that was begun may be half made, so whatever it touched is loaded again."""
    had = engine.assignment.weights
    begun = engine.assignment.change or Change()
    reloads = begun.reloads or had.checkpoint != goal.checkpoint
    adapters = {*begun.adapters, *(adapter.name for adapter in set(had.adapters) ^ set(goal.adapters))}
    if not (reloads or adapters):
        return _succeed(engine, goal, None)
    change = Change(reloads=reloads, adapters=tuple(sorted(adapters)), drain_seconds=drain_seconds)
    return _succeed(engine, goal, change)


def held_back(engine: Engine, drain_seconds: float) -> Assignment:
    """For an engine that cannot be loaded now, and must not come back into use with what it has."""
    return _succeed(engine, engine.assignment.weights, Change(drain_seconds=drain_seconds))


def _succeed(engine: Engine, weights: Weights, change: Change | None) -> Assignment:
    return Assignment(serial=engine.assignment.serial + 1, restarts=engine.restarts, weights=weights, change=change)
