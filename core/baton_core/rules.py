"""The rules that span a pool's fields, each in CEL for the API server and in Python for everything else.

The two forms stand side by side, and one table of pools is tested against both. In CEL, a field with no default needs
`has()`, and lists and maps have no default.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic.alias_generators import to_camel, to_snake

from baton_core import flags
from baton_core.names import NAMED_RATIOS, ROLES, Role

if TYPE_CHECKING:
    from baton_core.pool import InferencePool, PoolSpec

# A label value has 63 characters, and Kubernetes labels each pod with NAME-prefill-HASH.
MAX_NAME_LENGTH = 44
_NAME = "^[a-z]([-a-z0-9]*[a-z0-9])?$"


@dataclass(frozen=True)
class Rule:
    at: str  # the path of the value that the rule reads; `*` stands for each item of a list
    field: str  # the path from there to the field that the message blames
    message: str
    cel: str
    holds: Callable[[Any], object] | None  # None for a rule about a change, which only the API server sees


def violations(pool: "InferencePool") -> list[str]:
    """A line for each rule that the pool breaks."""
    return [
        f"{'.'.join(filter(None, [path, rule.field]))}: {rule.message}"
        for rule in RULES
        for path, value in _values(pool, rule.at)
        if rule.holds and not rule.holds(value)
    ]


def warnings(pool: "InferencePool") -> list[str]:
    """A line for each thing that is allowed but probably not meant."""
    spec, found = pool.spec, []
    downloads = not (spec.engine.simulate or spec.model.weights or spec.model.name.startswith(("/", ".")))
    if downloads and "://" not in spec.model.name and not re.fullmatch("[0-9a-f]{7,40}", spec.model.revision or ""):
        found.append("spec.model.revision: is not a commit, so engines that start later may load other weights")
    if spec.engine.image and not re.search(r"@|:[^/]*[0-9][^/]*$", spec.engine.image):
        found.append("spec.engine.image: has no version or digest, so engines that start later may run another vLLM")
    if spec.disaggregated and spec.replicas == 1:
        found.append("spec.replicas: a running pool has an engine of each role, so 1 gives 2 engines")
    return found


def _values(pool: "InferencePool", at: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = [("", pool)]
    for step in filter(None, at.split(".")):
        if step == "*":
            found = [(f"{path}[{index}]", item) for path, items in found for index, item in enumerate(items)]
        else:
            children = [(f"{path}.{step}".lstrip("."), getattr(value, to_snake(step))) for path, value in found]
            found = [(path, child) for path, child in children if child is not None]
    return found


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


def _size() -> Iterator[Rule]:
    yield Rule(
        "spec",
        "replicas",
        "give either spec.replicas and spec.ratio, or each role's replicas; kubectl scale needs the first form",
        "!(has(self.replicas) || has(self.ratio)) || !(has(self.prefill.replicas) || has(self.decode.replicas))",
        lambda s: (s.replicas is None and s.ratio is None) or s.prefill.replicas is s.decode.replicas is None,
    )
    yield Rule(
        "spec",
        "topology",
        "an aggregated pool has decode engines only: remove spec.ratio and spec.prefill.replicas",
        "self.topology != 'Aggregated'"
        " || !(has(self.ratio) || has(self.prefill.replicas) && self.prefill.replicas > 0)",
        lambda s: s.disaggregated or not (s.ratio or s.prefill.replicas),
    )
    named = "".join(f"self.ratio == '{name}' ? '{ratio}' : " for name, ratio in NAMED_RATIOS.items())
    yield Rule(
        "spec",
        "router.mode",
        "Sidecar needs at least two decode engines, so that one serves while the other is replaced",
        "self.router.mode != 'Sidecar' || has(self.autoscaling) && !self.autoscaling.recommendOnly || ("
        "!has(self.replicas) && !has(self.ratio) ? has(self.decode.replicas) && self.decode.replicas != 1"
        " : has(self.replicas) && self.replicas == 0 ? true"
        " : self.topology == 'Aggregated' ? has(self.replicas) && self.replicas >= 2"
        f" : [(!has(self.ratio) ? '1:1' : {named}self.ratio).split(':')].all(r, [int(r[0]) + int(r[1])].all(parts,"
        " [has(self.replicas) ? self.replicas : parts].all(total,"
        " total > 2 && (2 * total * int(r[0]) + parts) / (2 * parts) <= total - 2))))",
        lambda s: (
            s.router.mode != "Sidecar"
            or (s.autoscaling and not s.autoscaling.recommend_only)
            or s.counts()["decode"] != 1
        ),
    )


def _layout() -> Iterator[Rule]:
    yield Rule(
        "spec",
        "decode.tensorParallel",
        "must divide spec.prefill.tensorParallel or be a multiple of it, or NIXL refuses every transfer",
        "self.topology == 'Aggregated' || self.prefill.tensorParallel % self.decode.tensorParallel == 0"
        " || self.decode.tensorParallel % self.prefill.tensorParallel == 0",
        lambda s: not s.disaggregated or _nested(s.prefill.tensor_parallel, s.decode.tensor_parallel),
    )
    for role in ROLES:
        yield Rule(
            f"spec.{role}",
            "nodes",
            "must split the engine's GPUs evenly, so that a pod holds whole ranks or an equal part of one",
            "self.tensorParallel * self.dataParallel % self.nodes == 0"
            " && (self.nodes % self.dataParallel == 0 || self.dataParallel % self.nodes == 0)",
            lambda own: own.gpus % own.nodes == 0 and _nested(own.nodes, own.data_parallel),
        )


def _nested(a: int, b: int) -> bool:
    return max(a, b) % min(a, b) == 0


REFUSED_FLAGS = {
    "Baton sets this from spec.model": "--model --served-model-name --revision --lora-modules",
    "Baton sets this from each role's tensorParallel, dataParallel and nodes": """
        --tensor-parallel-size -tp --nnodes -n --node-rank -r --master-addr --headless --device-ids
        --data-parallel-size-local -dpl --data-parallel-rank -dpn --data-parallel-start-rank -dpr
        --data-parallel-address -dpa --data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe
        --data-parallel-multi-port-external-lb -dpm --data-parallel-size -dp""",
    "NIXL cannot move the KV cache of this layout: use tensorParallel and nodes": """
        --pipeline-parallel-size -pp --prefill-context-parallel-size -pcp""",
    "Baton sets how an engine listens, reports, transfers and stops, and this flag would change that": """
        --host --port --uds --grpc --root-path --ssl-keyfile --ssl-certfile --config --kv-transfer-config
        --shutdown-timeout --disable-log-stats""",
    "this would put a secret on a command line: use spec.router.engineKeySecret or spec.model.tokenSecret": """
        --api-key --hf-token""",
}
_MODEL_FLAGS = {
    "dtype": "--dtype",
    "quantization": "--quantization -q",
    "kv_cache_dtype": "--kv-cache-dtype",
    "max_length": "--max-model-len",
    "load_format": "--load-format",
}
_ROLE_FLAGS = {
    "max_sequences": "--max-num-seqs",
    "max_batched_tokens": "--max-num-batched-tokens",
    "gpu_memory_fraction": "--gpu-memory-utilization --device-memory-utilization",
}
_OWN_VARIABLES = ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_PORT", "VLLM_API_KEY"]


def _arguments() -> Iterator[Rule]:
    for part in ("engine", *ROLES):
        yield Rule(
            f"spec.{part}.args.*",
            "",
            "a flag and its value must be two items of the list, or be joined by =",
            r"!self.matches(r'^-[-\w.]+ ')",
            lambda arg: not re.match(r"-[-\w.]+ ", arg, re.ASCII),
        )
        for message, refused in REFUSED_FLAGS.items():
            yield _refuse(part, refused, message)
    for field, spellings in _MODEL_FLAGS.items():
        yield _set_once("model", field, "engine", spellings)
    for role in ROLES:
        yield _refuse(role, flags.SHARED, "both roles must agree on this flag: move it to spec.engine.args")
        for field, spellings in _ROLE_FLAGS.items():
            yield from (_set_once(role, field, part, spellings) for part in ("engine", role))


def _refuse(part: str, refused: str, message: str) -> Rule:
    cel = f"!{flags.names_in_cel('self', refused)}"
    return Rule(f"spec.{part}.args.*", "", message, cel, lambda arg: not flags.names(arg, refused))


def _set_once(owner: str, field: str, part: str, spellings: str) -> Rule:
    path = f"{owner}.{to_camel(field)}"
    return Rule(
        "spec",
        f"{part}.args",
        f"{spellings.split()[0]} clashes with spec.{path}: keep one of them",
        f"!has(self.{path}) || !has(self.{part}.args)"
        f" || !self.{part}.args.exists(a, {flags.names_in_cel('a', spellings)})",
        lambda s: getattr(getattr(s, owner), field) is None or not flags.given(getattr(s, part).args, spellings),
    )


def _environment() -> Iterator[Rule]:
    for part in ("engine", *ROLES):
        yield Rule(
            f"spec.{part}.env.*",
            "name",
            "Baton sets each engine's address and ports, and takes its key from spec.router.engineKeySecret",
            f"!(self.name in {_OWN_VARIABLES})",
            lambda variable: variable.name not in _OWN_VARIABLES,
        )
        yield Rule(
            f"spec.{part}.env.*",
            "valueFrom",
            "cannot be given together with value",
            "!(has(self.value) && has(self.valueFrom))",
            lambda variable: variable.value is None or variable.value_from is None,
        )
        yield _fixed_memory(part)


def _fixed_memory(part: str) -> Rule:
    name, value, allocator = "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", "--enable-cumem-allocator"
    return Rule(
        "spec",
        f"{part}.env",
        f"{value} moves memory that NIXL has registered: remove it, or add {allocator} to spec.engine.args",
        f"self.topology == 'Aggregated' || has(self.engine.args) && '{allocator}' in self.engine.args"
        f" || !has(self.{part}.env)"
        f" || !self.{part}.env.exists(v, v.name == '{name}' && has(v.value) && v.value.contains('{value}'))",
        lambda s: (
            not s.disaggregated
            or allocator in s.engine.args
            or not any(v.name == name and value in (v.value or "") for v in getattr(s, part).env)
        ),
    )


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


RULES = (*_names(), *_model(), *_size(), *_layout(), *_arguments(), *_environment(), *_autoscaling())
