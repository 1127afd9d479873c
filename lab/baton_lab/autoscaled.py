"""Puts the operator's autoscaler in charge of a simulated pool."""

from collections.abc import Mapping

from baton_core.demand import Demand
from baton_core.errors import InputError
from baton_core.pool.autoscaling import AutoscalingStatus
from baton_core.pool.names import Role
from baton_core.pool.spec import PoolSpec
from baton_operator.autoscaling.autoscaler import Autoscaler
from baton_operator.autoscaling.snapshot import EngineView, Snapshot


class AutoscalingController:
    """A `controller` for `simulate`. Each run needs its own."""

    def __init__(self, spec: PoolSpec) -> None:
        if not spec.autoscaling:
            raise InputError("the pool has no spec.autoscaling")
        self.interval_seconds = spec.autoscaling.interval
        self.decisions: list[tuple[float, str]] = []  # each one's time and message
        self._spec = spec
        self._autoscaler = Autoscaler()
        self._status: AutoscalingStatus | None = None

    def __call__(self, now: float, demands: list[Demand], engines: list[EngineView]) -> Mapping[Role, int]:
        routers = {f"router-{number}": demand for number, demand in enumerate(demands)}
        scaling = self._autoscaler.decide(self._spec, self._status, Snapshot(now, routers, tuple(engines)))
        self._status = scaling.status
        self.decisions += [(now, event.message) for event in scaling.events]
        return scaling.counts
