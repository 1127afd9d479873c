"""Estimates the profiles of the engines that a pool describes."""

from dataclasses import replace

from baton_core.errors import InputError
from baton_core.pool.names import Role
from baton_core.pool.spec import PoolSpec
from baton_lab.profiling.estimate import estimate_profile
from baton_lab.profiling.gpus import Gpu
from baton_lab.profiling.kernels import read_checkpoint
from baton_lab.profiling.setup import Parallelism, Setup
from baton_lab.timing import Profile


def estimate_for_pool(spec: PoolSpec, gpu: Gpu) -> dict[Role, Profile]:
    return {role: estimate_profile(_setup(spec, role, gpu)) for role in spec.roles}


def _setup(spec: PoolSpec, role: Role, gpu: Gpu) -> Setup:
    model = spec.model
    own = spec.role(role)
    checkpoint = read_checkpoint(model.name)
    if own.pipeline_parallel > 1:
        raise InputError(f"spec.{role}.pipelineParallel: --gpu has no timings for a pipeline. Use --profile.")
    # For a quantized checkpoint, the field only names the kernels that read it.
    quantization = None if checkpoint.quantization else model.quantization
    if quantization not in (None, "fp8"):
        raise InputError("spec.model.quantization: --gpu has timings only for fp8, and for quantized checkpoints")
    parallelism = Parallelism(own.tensor_parallel)  # the ranks of a dense model share nothing
    if checkpoint.has_experts:
        parallelism = Parallelism(own.tensor_parallel, own.data_parallel, own.expert_parallel)
    has_fp8_cache = (model.kv_cache_dtype or "").startswith("fp8")
    setup = Setup(model.name, gpu, parallelism, quantization, "fp8" if has_fp8_cache else None)
    return replace(
        setup,
        max_batched_tokens=own.max_batched_tokens or setup.max_batched_tokens,
        gpu_memory_fraction=own.gpu_memory_fraction or setup.gpu_memory_fraction,
    )
