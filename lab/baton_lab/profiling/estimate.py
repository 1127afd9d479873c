"""Estimates profiles with no GPU, from a model's config and the times of its kernels."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from baton_core.errors import InputError
from baton_lab.profiling import known_errors
from baton_lab.profiling.gpus import GPUS
from baton_lab.profiling.kernel_fit import fit_step
from baton_lab.profiling.kernels import LIBRARY, QUANTIZATIONS, Checkpoint, Kernels, Untimed, read_checkpoint
from baton_lab.profiling.setup import Parallelism, Setup
from baton_lab.timing import Profile, load_profile

_ENGINE_SIZES = (1, 2, 4, 8, 16, 32)  # in GPUs
_FEWEST_KV_TOKENS = 8192  # with less, an engine is of no use


def estimate_profile(setup: Setup) -> Profile:
    """A refusal says what would work."""
    setup = _checked(setup)
    try:
        return _estimate(setup)
    except Untimed as error:
        raise InputError(f"{error}. {_what_would_work(setup, _ENGINE_SIZES[-1])}") from error


def estimate_profiles(setup: Setup, most_gpus: int | None = None) -> list[Profile]:
    """One for each parallelism that runs on at most so many GPUs. An engine spans nodes only if it must."""
    setup = _checked(setup)
    most_gpus = most_gpus or _ENGINE_SIZES[-1]
    profiles: list[Profile] = []
    refusals = []
    for each in _with_each_parallelism(setup, most_gpus):
        if profiles and each.nodes > (profiles[0].nodes or 1):
            break
        try:
            profiles.append(_estimate(each))
        except Untimed as error:
            refusals.append(error)
    if not profiles:
        raise InputError(f"{refusals[-1]}. {_what_would_work(setup, most_gpus)}")
    return profiles


def can_hand_off(model: str, prefill: Profile, decode: Profile) -> bool:
    """Whether NIXL can move this model's KV cache between these two. docs/vllm.md, section 6, has the rules."""
    checkpoint = read_checkpoint(model)
    if checkpoint.is_hybrid:
        return prefill.gpus == decode.gpus
    repeats_heads = checkpoint.kv_heads is not None and prefill.gpus > checkpoint.kv_heads
    return not (repeats_heads and prefill.gpus > decode.gpus)


def _checked(setup: Setup) -> Setup:
    """With the precisions that vLLM would use."""
    checkpoint = read_checkpoint(setup.model)
    if setup.quantization and checkpoint.quantization:
        if not checkpoint.quantization.startswith(setup.quantization):
            raise InputError(
                f"{setup.model} is already quantized ({checkpoint.quantization}), so it cannot be made "
                f"{setup.quantization}. Leave the quantization out, or name a checkpoint with 16-bit weights."
            )
        setup = replace(setup, quantization=None)
    if checkpoint.quantization not in (None, *QUANTIZATIONS):
        raise InputError(
            f"{setup.model}: there are no timings for {checkpoint.quantization} weights. "
            f"There are for 16-bit ones, and for {', '.join(QUANTIZATIONS)}."
        )
    if checkpoint.has_fp8_cache:
        setup = replace(setup, kv_cache_dtype=setup.kv_cache_dtype or "fp8")
    return setup


def _estimate(setup: Setup) -> Profile:
    checkpoint = read_checkpoint(setup.model)
    parallelism = setup.parallelism
    kernels, kv_tokens = _fitting_kernels(setup)
    measured = load_profile()
    # A hybrid model keeps a large state for each request, and vLLM does not start unless a full batch's fit.
    states_that_fit = int(kv_tokens * kernels.kv_bytes_per_token / kernels.shortest_request_bytes)
    max_sequences = max(1, min(measured.max_sequences, states_that_fit))
    fitted = fit_step(kernels, kv_tokens, max_sequences, setup.max_batched_tokens)
    source = (
        f"Estimated with no GPU for {setup.model} ({_weights(setup)}) on {setup.gpu.name}, from {LIBRARY}. "
        f"Its kernels were timed under vLLM {kernels.vllm_version}: {kernels.timed_share():.0%} of a step's time is "
        f"measured, and the rest modelled. The fit is within {fitted.error:.1%} of its steps on average. "
        f"requestMs is that of {measured.name}, and the link's speed is an assumption."
    )
    profile = Profile(
        format_version=1,
        name=f"{setup.gpu.name}-{parallelism}",
        model=str(Path(setup.model).resolve()) if Path(setup.model).is_dir() else setup.model,
        quantization=setup.quantization,
        kv_cache_dtype=setup.kv_cache_dtype,
        max_length=checkpoint.context_tokens,
        gpus=parallelism.tensor,
        data_parallel=parallelism.data if parallelism.data > 1 else None,
        expert_parallel=parallelism.expert or None,
        nodes=setup.nodes if setup.nodes > 1 else None,
        source=source,
        accuracy=known_errors.of_nearest_case(describe_case(setup)),
        step=fitted.step,
        request_ms=measured.request_ms,
        kv_tokens=kv_tokens,
        kv_bytes_per_token=round(kernels.kv_bytes_per_token * parallelism.tensor),
        max_sequences=max_sequences,
        max_batched_tokens=setup.max_batched_tokens,
    )
    return profile.with_link(measured.link_gigabytes_per_second)


def manifest_warnings(model: str) -> list[str]:
    """What a planned pool may need that only its user can give."""
    warnings = []
    if read_checkpoint(model).has_own_code:
        warnings.append(
            f"{model} comes with Python code of its own. If vLLM asks for it, and you trust it, "
            "set spec.model.trustRemoteCode."
        )
    if Path(model).is_dir():
        warnings.append("The model is a folder on this machine. On Kubernetes, put it on a volume: spec.model.weights.")
    return warnings


def describe_case(setup: Setup) -> known_errors.Case:
    checkpoint = read_checkpoint(setup.model)
    weights = _weights(setup)
    return known_errors.Case(setup.model, setup.gpu.name, weights, checkpoint.has_experts, checkpoint.layers_by_width)


def _weights(setup: Setup) -> str:
    return setup.quantization or read_checkpoint(setup.model).quantization or "16-bit"


def _fitting_kernels(setup: Setup) -> tuple[Kernels, int]:
    """And the tokens that fit in the KV cache."""
    checkpoint = read_checkpoint(setup.model)
    parallelism = setup.parallelism
    if _weights(setup).startswith("fp8") and not setup.gpu.has_fp8:
        raise Untimed(f"{setup.gpu.name} has no FP8 arithmetic, so FP8 weights have not been timed on it")
    if setup.kv_cache_dtype and not setup.gpu.has_fp8:
        raise Untimed(f"an FP8 KV cache has not been timed on {setup.gpu.name}, so leave it at 16 bits there")
    if not checkpoint.has_experts and (parallelism.expert or parallelism.data > 1):
        raise Untimed(f"{setup.model} has no experts, so its engines have only tensor parallelism")
    if not _divides_heads(checkpoint, parallelism.tensor):
        raise Untimed(f"the attention heads of {setup.model} cannot be divided among {parallelism.tensor} GPUs")
    kernels = Kernels(setup)
    weight_bytes, kv_bytes = kernels.gpu_bytes()
    kv_tokens = int(kv_bytes / kernels.kv_bytes_per_token)
    if kv_tokens < _FEWEST_KV_TOKENS:
        raise Untimed(
            f"{setup.model} does not fit on {parallelism.gpus} {setup.gpu.name}: its weights take "
            f"{weight_bytes / 2**30:,.0f} GiB of each GPU's {setup.gpu.gibibytes}, and the KV cache needs room too"
        )
    return kernels, kv_tokens


def _divides_heads(checkpoint: Checkpoint, gpus: int) -> bool:
    """Several GPUs may share a KV head, but not an attention head."""
    kv_heads = checkpoint.kv_heads or 1
    return checkpoint.attention_heads % gpus == 0 and max(kv_heads, gpus) % min(kv_heads, gpus) == 0


def _with_each_parallelism(setup: Setup, most_gpus: int) -> Iterator[Setup]:
    """The smallest engines first."""
    checkpoint = read_checkpoint(setup.model)
    for gpus in _ENGINE_SIZES:
        choices = [Parallelism(tensor=gpus)]
        if checkpoint.has_experts and gpus > 1:
            choices += [Parallelism(tensor=gpus, expert=True), Parallelism(data=gpus, expert=True)]
        for parallelism in choices:
            if gpus <= most_gpus and _divides_heads(checkpoint, parallelism.tensor):
                yield replace(setup, parallelism=parallelism)


def _what_would_work(setup: Setup, most_gpus: int) -> str:
    """The smallest engine with these settings, with FP8 weights, and on the first GPU that needs a smaller one."""
    as_asked = _smallest(setup, _ENGINE_SIZES[-1])
    ways = [_in_words(as_asked)] if as_asked else []
    fewer_gpus = min(most_gpus, as_asked.parallelism.gpus - 1 if as_asked else most_gpus)
    if not (setup.quantization or read_checkpoint(setup.model).quantization):
        quantized = _smallest(replace(setup, quantization="fp8"), fewer_gpus)
        if quantized:
            ways.append(f"{_in_words(quantized)} with --quantization fp8")
    larger_gpus = [gpu for gpu in GPUS if gpu.gibibytes >= setup.gpu.gibibytes and gpu != setup.gpu]
    elsewhere = next(filter(None, (_smallest(replace(setup, gpu=gpu), fewer_gpus) for gpu in larger_gpus)), None)
    if elsewhere:
        ways.append(_in_words(elsewhere))
    if not ways:
        return "Measure one engine with `baton profile URL` instead, and pass the result as --profile."
    return f"It runs on {', or on '.join(ways)}."


def _smallest(setup: Setup, most_gpus: int) -> Setup | None:
    for each in _with_each_parallelism(setup, most_gpus):
        try:
            kernels, _ = _fitting_kernels(each)
            kernels.mixed_ms(1024, 8, 1024)  # a missing table shows only when it is asked
        except Untimed:
            continue
        return each
    return None


def _in_words(setup: Setup) -> str:
    return f"{setup.parallelism.gpus} {setup.gpu.name} ({setup.parallelism})"
