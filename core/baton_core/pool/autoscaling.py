"""A pool's `spec.autoscaling`, and the part of its status in which the autoscaler keeps its targets."""

from datetime import datetime
from typing import Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from baton_core.pool.names import Role
from baton_core.schema import Duration, Schema

MAX_ENGINES = 1024


class RoleBounds(Schema):
    min_replicas: StrictInt = Field(1, ge=1, le=MAX_ENGINES)
    """The fewest engines of this role while the pool is awake."""
    max_replicas: StrictInt | None = Field(None, ge=1, le=MAX_ENGINES)
    """The most engines of this role."""


class Thresholds(Schema):
    load: Literal["mean", "max"] = "mean"
    """Whether a role's load is that of its average engine or of its busiest."""
    prefill_high_tokens: StrictInt = Field(8192, ge=1)
    """Add a prefill engine at this many prompt tokens waiting per engine."""
    prefill_low_tokens: StrictInt = Field(800, ge=0)
    """Remove a prefill engine below this many prompt tokens waiting per engine."""
    decode_high_usage: StrictFloat = Field(0.9, gt=0)
    """Add a decode engine when requests need this share of an engine's KV cache."""
    decode_low_usage: StrictFloat = Field(0.6, ge=0)
    """Remove a decode engine when requests need less than this share of an engine's KV cache."""


class Autoscaling(Schema):
    min_replicas: StrictInt = Field(1, ge=0, le=MAX_ENGINES)
    """The fewest engines in all. An awake pool has one of each role at least; with 0, an idle pool has none."""
    max_replicas: StrictInt = Field(ge=1, le=MAX_ENGINES)
    """The most engines in all."""
    prefill: RoleBounds = RoleBounds()
    """Bounds on the prefill engines."""
    decode: RoleBounds = RoleBounds()
    """Bounds on the decode engines."""
    gpu_budget: StrictInt | None = Field(None, ge=1)
    """The most GPUs that the pool's engines may hold, those still draining included."""
    policy: Literal["demand", "queue", "thresholds"] = "demand"
    """How the roles are sized: from demand and the objectives, or one engine at a time by a simple rule."""
    thresholds: Thresholds = Thresholds()
    """Settings of the `thresholds` policy."""
    interval: Duration = 10.0
    """How often the size is decided."""
    scale_down_window: Duration = 120.0
    """How long an engine must have been surplus before it is removed."""
    idle_timeout: Duration = 900.0
    """With `minReplicas: 0`, how long the pool must have had no request before its last engines go."""
    wake_timeout: Duration = 600.0
    """With `minReplicas: 0`, how long a request waits in the router for an engine before it gets 503."""
    recommend_only: StrictBool = False
    """Report each decision in the status and as an event, but leave the pool at the size that its spec gives."""

    def role(self, role: Role) -> RoleBounds:
        return self.prefill if role == "prefill" else self.decode

    @property
    def sleeps(self) -> bool:
        """Whether the pool may be left with no engine."""
        return self.min_replicas == 0 and not self.recommend_only


class Hold(Schema):
    replicas: int
    """A number of engines that was wanted a short while ago."""
    until: datetime
    """The role does not shrink below that number before this time."""


class RoleScale(Schema):
    target: int = 0
    """The engines that the role should have now."""
    wanted: int = 0
    """The engines that the present load calls for, before the scale-down window and the pool's limits."""
    holds: tuple[Hold, ...] = ()
    """The scale-down window. It is kept here so that it outlives the operator's process."""
    startup_seconds: int | None = None
    """How long the latest engine of this role took to become ready."""


class Decision(Schema):
    time: datetime
    """When it was made."""
    message: str
    """What changed and why."""


class AutoscalingStatus(Schema):
    in_effect: bool = True
    """False when the targets are only recommendations."""
    prefill: RoleScale = RoleScale()
    """The size of the prefill role."""
    decode: RoleScale = RoleScale()
    """The size of the decode role."""
    decisions: tuple[Decision, ...] = ()
    """The latest decisions, newest first."""

    def role(self, role: Role) -> RoleScale:
        return self.prefill if role == "prefill" else self.decode
