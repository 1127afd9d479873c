"""The settings of a pool that a timing profile overrules."""

from collections.abc import Iterable, Mapping

from baton_core.pool.names import Role
from baton_core.pool.placement import placement_fields
from baton_core.pool.role_settings import role_speculation
from baton_core.pool.spec import PoolSpec
from baton_lab.timing import Profile


def another_models_timings(model: str | None, profiles: Iterable[Profile]) -> list[str]:
    """A warning for each profile that names a model other than this one."""
    if not model:
        return []
    others = {profile.name: profile.model for profile in profiles if profile.model and profile.model != model}
    return [
        f"These timings are those of {other} (the profile {name}), not of {model}. To get that model's, give "
        "--gpu to `baton plan`, `baton simulate` or `baton profile`."
        for name, other in others.items()
    ]


def ignored_settings(spec: PoolSpec, profiles: Mapping[Role, Profile], *, made_for_it: bool = False) -> list[str]:
    """A warning for each. `made_for_it` says that the profiles were estimated from this pool."""
    found = [] if made_for_it else another_models_timings(spec.model.name, profiles.values())
    for role, profile in profiles.items():
        own = spec.role(role)
        if own.tensor_parallel != profile.gpus:
            found.append(f"{role}.tensorParallel is {profile.gpus} here, as in the profile {profile.name}.")
        if own.gpu_memory_fraction and not made_for_it:
            found.append(f"{role}.gpuMemoryFraction has no effect here: the profile sets the KV cache's size.")
        if own.expert_parallel and not profile.expert_parallel:
            found.append(f"{role}.expertParallel has no effect here: the profile sets the time of a step.")
        if own.pipeline_parallel > 1:
            found.append(f"{role}.pipelineParallel has no effect here: the profile sets a rank's GPUs and speed.")
    if role_speculation(spec, "decode"):
        found.append("Speculative decoding has no effect here: the profile sets the time per token.")
    if spec.engine.transfer:
        found.append("engine.transfer has no effect here: the profile sets the link's speed.")
    if spec.router.tenants:
        found.append("router.tenants has no effect here: the workload's requests belong to no tenant.")
    if spec.model.updatable:
        found.append("model.updatable and model.checkpoint have no effect here: the weights never change.")
    if spec.endpoint:
        found.append("endpoint has no effect here: the pool gets the whole workload.")
    placed_by = placement_fields(spec)
    if placed_by:
        found.append(f"The profile sets the kind of GPU, so this has no effect here: {', '.join(placed_by)}.")
    return found
