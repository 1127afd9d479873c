"""Rules for a pool's name, model, size and parallel layout."""

import re
from collections.abc import Iterator

from baton_core.pool.names import NAMED_RATIOS, ROLES, Role
from baton_core.pool.rules.rule import Rule

# A label value has 63 characters, and Kubernetes labels each pod with NAME-prefill-HASH.
MAX_NAME_LENGTH = 44
_NAME = "^[a-z]([-a-z0-9]*[a-z0-9])?$"
_SERVICE_SUFFIXES = ("", "-engines", "-routers")


def _names() -> Iterator[Rule]:
    yield Rule(
        "",
        "metadata.name",
        f"may have at most {MAX_NAME_LENGTH} characters, to leave room for the names of its pods",
        f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
        lambda pool: len(pool.metadata.name) <= MAX_NAME_LENGTH,
    )
    yield Rule(
        "",
        "metadata.name",
        "names a Service, so it must be lower-case letters, digits and inner dashes, and start with a letter",
        f"self.metadata.name.matches('{_NAME}')",
        lambda pool: re.fullmatch(_NAME, pool.metadata.name),
    )
    own_services = ", ".join(f"self.metadata.name + '{suffix}'" for suffix in _SERVICE_SUFFIXES)
    yield Rule(
        "",
        "spec.endpoint.name",
        "must differ from the names of the pool's own Services: NAME, NAME-engines and NAME-routers",
        f"!has(self.spec.endpoint) || !(self.spec.endpoint.name in [{own_services}])",
        lambda pool: (
            not pool.spec.endpoint
            or pool.spec.endpoint.name not in [pool.metadata.name + suffix for suffix in _SERVICE_SUFFIXES]
        ),
    )


def _model() -> Iterator[Rule]:
    for volume in ("weights", "cache"):
        yield Rule(
            f"spec.model.{volume}",
            "",
            "needs exactly one of claimName and hostPath",
            "has(self.claimName) != has(self.hostPath)",
            lambda volume: (volume.claim_name is None) != (volume.host_path is None),
        )
    yield Rule(
        "spec.model",
        "adapters",
        "each needs a name of its own, other than the model's",
        "!has(self.adapters) || self.adapters.all(a, self.adapters.exists_one(b, b.name == a.name)"
        " && a.name != (has(self.servedName) ? self.servedName : self.name))",
        lambda model: len({model.served_as, *(adapter.name for adapter in model.adapters)}) > len(model.adapters),
    )
    yield Rule(
        "spec.model",
        "aliases",
        "none may be the name of the model or of an adapter",
        "!has(self.aliases) || self.aliases.all(a, a != (has(self.servedName) ? self.servedName : self.name)"
        " && !(has(self.adapters) && self.adapters.exists(b, b.name == a)))",
        lambda model: {model.served_as, *(adapter.name for adapter in model.adapters)}.isdisjoint(model.aliases),
    )


def _tenants() -> Iterator[Rule]:
    yield Rule(
        "spec.router",
        "tenants",
        "each needs a name of its own",
        "!has(self.tenants) || self.tenants.all(a, self.tenants.exists_one(b, b.name == a.name))",
        lambda router: len({tenant.name for tenant in router.tenants}) == len(router.tenants),
    )


def _size() -> Iterator[Rule]:
    yield Rule(
        "spec",
        "replicas",
        "give either spec.replicas and spec.ratio, or each role's replicas; kubectl scale needs the first form",
        "!(has(self.replicas) || has(self.ratio)) || !(has(self.prefill.replicas) || has(self.decode.replicas))",
        lambda spec: (
            (spec.replicas is None and spec.ratio is None)
            or (spec.prefill.replicas is None and spec.decode.replicas is None)
        ),
    )
    yield Rule(
        "spec",
        "topology",
        "an aggregated pool has decode engines only: remove spec.ratio and spec.prefill.replicas",
        "self.topology != 'Aggregated'"
        " || !(has(self.ratio) || has(self.prefill.replicas) && self.prefill.replicas > 0)",
        lambda spec: spec.disaggregated or not (spec.ratio or spec.prefill.replicas),
    )
    named = "".join(f"self.ratio == '{name}' ? '{ratio}' : " for name, ratio in NAMED_RATIOS.items())
    yield Rule(
        "spec",
        "router.mode",
        "Sidecar needs at least two decode engines, so that one serves while the other is replaced",
        "self.router.mode != 'Sidecar' || has(self.autoscaling) && !self.autoscaling.recommendOnly || ("
        "!has(self.replicas) && !has(self.ratio) ? has(self.decode.replicas) && (self.decode.replicas >= 2"
        " || self.decode.replicas == 0"
        " && (self.topology == 'Aggregated' || has(self.prefill.replicas) && self.prefill.replicas == 0))"
        " : has(self.replicas) && self.replicas == 0 ? true"
        " : self.topology == 'Aggregated' ? has(self.replicas) && self.replicas >= 2"
        f" : [(!has(self.ratio) ? '1:1' : {named}self.ratio).split(':')].all(r, [int(r[0]) + int(r[1])].all(parts,"
        " [has(self.replicas) ? self.replicas : parts].all(total,"
        " total > 2 && (2 * total * int(r[0]) + parts) / (2 * parts) <= total - 2))))",
        lambda spec: (
            spec.router.mode != "Sidecar"
            or (spec.autoscaling and not spec.autoscaling.recommend_only)
            or spec.counts()["decode"] >= 2
            or not any(spec.counts().values())
        ),
    )


def _layout() -> Iterator[Rule]:
    yield Rule(
        "spec",
        "decode.tensorParallel",
        "must divide spec.prefill.tensorParallel or be a multiple of it, or NIXL refuses every transfer",
        "self.topology == 'Aggregated' || self.prefill.tensorParallel % self.decode.tensorParallel == 0"
        " || self.decode.tensorParallel % self.prefill.tensorParallel == 0",
        lambda spec: (
            not spec.disaggregated or _one_divides_other(spec.prefill.tensor_parallel, spec.decode.tensor_parallel)
        ),
    )
    for role in ROLES:
        yield _pipeline(role)
        yield Rule(
            f"spec.{role}",
            "nodes",
            "must split the engine's GPUs evenly, so that a pod holds whole ranks or an equal part of one",
            f"{gpus_in_cel('self')} % self.nodes == 0"
            " && (self.nodes % self.dataParallel == 0 || self.dataParallel % self.nodes == 0)",
            lambda own: own.gpus % own.nodes == 0 and _one_divides_other(own.nodes, own.data_parallel),
        )


def _pipeline(role: Role) -> Rule:
    return Rule(
        "spec",
        f"{role}.pipelineParallel",
        "NIXL cannot move the KV cache of a pipeline: use tensorParallel and nodes, or topology: Aggregated",
        f"self.topology == 'Aggregated' || self.{role}.pipelineParallel == 1",
        lambda spec: not spec.disaggregated or spec.role(role).pipeline_parallel == 1,
    )


def gpus_in_cel(role: str) -> str:
    """`RoleSpec.gpus`, of the role at this path."""
    return f"{role}.tensorParallel * {role}.pipelineParallel * {role}.dataParallel"


def _one_divides_other(a: int, b: int) -> bool:
    return max(a, b) % min(a, b) == 0


_ROLLOUT = Rule(
    "spec.rollout",
    "maxUnavailable",
    "cannot be 0 while maxSurge is 0, since no engine could then be replaced",
    "self.maxUnavailable > 0 || self.maxSurge > 0",
    lambda rollout: rollout.max_unavailable or rollout.max_surge,
)

RULES = (*_names(), *_model(), *_tenants(), *_size(), *_layout(), _ROLLOUT)
