"""Rules that leave the autoscaler some size to choose, and keep other scalers from fighting it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from baton_core.pool.names import ROLES, Role
from baton_core.pool.rules.rule import Rule

if TYPE_CHECKING:
    from baton_core.pool.spec import PoolSpec


def _fewest(spec: "PoolSpec", role: Role) -> int:
    """The fewest engines of a role in an autoscaled pool that is awake."""
    assert spec.autoscaling
    sidecars = 2 if role == "decode" and spec.router.mode == "Sidecar" else 0
    return max(spec.autoscaling.role(role).min_replicas, sidecars) if role in spec.roles else 0


_FEWEST_IN_CEL = {
    "prefill": "(self.topology == 'Aggregated' ? 0 : @.prefill.minReplicas)",
    "decode": "(self.router.mode == 'Sidecar' && @.decode.minReplicas < 2 ? 2 : @.decode.minReplicas)",
}


def _scaled(field: str, message: str, cel: str, holds: Callable[[Any, Any], object]) -> Rule:
    """A rule for pools with autoscaling. In its CEL, `@` stands for `self.autoscaling`."""
    cel = f"!has(@) || {cel}".replace("@", "self.autoscaling")
    return Rule("spec", f"autoscaling.{field}", message, cel, lambda s: not s.autoscaling or holds(s, s.autoscaling))


def _role_bounds(role: Role) -> Rule:
    return _scaled(
        f"{role}.maxReplicas",
        "is below the role's minReplicas" + (", which is at least 2 in Sidecar mode" if role == "decode" else ""),
        f"!has(@.{role}.maxReplicas) || {_FEWEST_IN_CEL[role]} <= @.{role}.maxReplicas",
        lambda s, a: a.role(role).max_replicas is None or _fewest(s, role) <= a.role(role).max_replicas,
    )


def _autoscaling() -> Iterator[Rule]:
    yield from map(_role_bounds, ROLES)
    yield _scaled(
        "maxReplicas",
        "is below minReplicas, or below the roles' minimums together (one each, and two decode engines for Sidecar)",
        f"@.minReplicas <= @.maxReplicas && {' + '.join(_FEWEST_IN_CEL.values())} <= @.maxReplicas",
        lambda s, a: max(a.min_replicas, sum(_fewest(s, role) for role in ROLES)) <= a.max_replicas,
    )
    yield _scaled(
        "minReplicas",
        "is above the roles' maxReplicas together",
        "!has(@.decode.maxReplicas) || @.minReplicas <= @.decode.maxReplicas + (self.topology == 'Aggregated' ? 0"
        " : has(@.prefill.maxReplicas) ? @.prefill.maxReplicas : @.minReplicas)",
        lambda s, a: a.min_replicas <= sum(a.role(role).max_replicas or a.min_replicas for role in s.roles),
    )
    gpus = (f"{_FEWEST_IN_CEL[role]} * self.{role}.tensorParallel * self.{role}.dataParallel" for role in ROLES)
    yield _scaled(
        "gpuBudget",
        "is below the GPUs that the fewest engines allowed would hold",
        f"!has(@.gpuBudget) || {' + '.join(gpus)} <= @.gpuBudget",
        lambda s, a: not a.gpu_budget or sum(_fewest(s, role) * s.role(role).gpus for role in ROLES) <= a.gpu_budget,
    )
    yield _scaled(
        "minReplicas",
        "cannot be 0 in Sidecar mode: the routers live in the decode pods, so nothing would be left to wake the pool",
        "self.router.mode != 'Sidecar' || @.minReplicas > 0",
        lambda s, a: s.router.mode != "Sidecar" or a.min_replicas > 0,
    )
    yield Rule(
        "spec.autoscaling.thresholds",
        "",
        "each low threshold must be below its high one",
        "self.prefillLowTokens < self.prefillHighTokens && double(self.decodeLowUsage) < double(self.decodeHighUsage)",
        lambda t: t.prefill_low_tokens < t.prefill_high_tokens and t.decode_low_usage < t.decode_high_usage,
    )
    yield Rule(
        "spec",
        "replicas",
        "spec.autoscaling sets this pool's size: remove it, or set recommendOnly, to use kubectl scale, an HPA or KEDA",
        "!has(self.autoscaling) || self.autoscaling.recommendOnly"
        " || !has(oldSelf.autoscaling) || oldSelf.autoscaling.recommendOnly"
        " || !has(self.replicas) || has(oldSelf.replicas) && self.replicas == oldSelf.replicas",
        None,
    )


RULES = tuple(_autoscaling())
