"""What a policy is given and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from baton_core.pool.autoscaling import Autoscaling
from baton_core.pool.names import Role
from baton_core.pool.spec import PoolSpec
from baton_operator.autoscaling.history import Period
from baton_operator.autoscaling.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Situation:
    spec: PoolSpec
    settings: Autoscaling
    snapshot: Snapshot
    periods: Sequence[Period]  # oldest first, never empty
    replicas: Mapping[Role, int]  # what the pool has been asked to run, starting engines included
    wanted: Mapping[Role, int]  # the policy's last answer
    startup_seconds: Mapping[Role, float]


@dataclass(frozen=True, slots=True)
class Need:
    replicas: int
    load: float  # in engines; it decides which role goes short when the pool cannot have both
    reason: str


Policy = Callable[[Situation, Role], Need]
