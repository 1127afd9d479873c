"""A pool's `status`, which the operator writes."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from baton_core.pool.autoscaling import AutoscalingStatus
from baton_core.pool.names import Role
from baton_core.pool.weights import WeightsStatus
from baton_core.schema import Schema


class Condition(Schema):
    type: str
    """Ready, Progressing, Degraded, Autoscaling or WeightsLoaded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str = ""
    """The cause, for people."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation of the spec that the condition describes."""


class RoleStatus(Schema):
    replicas: int = 0
    """The engines that the role should have."""
    ready_replicas: int = 0
    """The engines that can serve."""
    updated_replicas: int = 0
    """The engines that run the present spec."""
    ready: str = "0/0"
    """Ready and wanted engines, as `kubectl get` shows them."""


class PoolStatus(Schema):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    conditions: tuple[Condition, ...] = Field(
        (), json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Whether the pool serves, whether it is changing, and what is wrong with it."""
    reason: str | None = None
    """The reason of the condition that matters most now, as `kubectl get` shows it."""
    url: str | None = None
    """The pool's address inside the cluster."""
    revision: str | None = None
    """The revision that the spec describes. Engines exchange KV caches only within one revision."""
    replicas: int = 0
    """The engines that exist, in both roles."""
    selector: str | None = None
    """The label selector of the engine pods, for the scale subresource."""
    prefill: RoleStatus = RoleStatus()
    """The prefill engines."""
    decode: RoleStatus = RoleStatus()
    """The decode engines."""
    default_engine_image: dict[str, str] | None = None
    """By device, the image used while `spec.engine.image` is unset. A pool keeps it when Baton is upgraded."""
    proven_templates: dict[str, str] | None = None
    """By role, the pod template with which the pool began or its last rollout ended. Any other is still on trial."""
    autoscaling: AutoscalingStatus | None = None
    """The autoscaler's targets and latest decisions."""
    weights: WeightsStatus | None = None
    """The weights of an updatable pool, and how far an update has come."""

    def role(self, role: Role) -> RoleStatus:
        return self.prefill if role == "prefill" else self.decode

    def condition(self, type_: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type_), None)
