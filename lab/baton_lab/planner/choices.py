"""What a plan chooses among: the profiles that it was given, or those estimated for a model and a GPU."""

import itertools
from collections.abc import Sequence

from baton_lab.planner.candidate import Layout
from baton_lab.profiling.gpus import Gpu
from baton_lab.profiling.setup import Setup
from baton_lab.timing import Profile

# A node of eight GPUs commonly has 2 TB, of which the pods take 256 GiB beside their tiers.
_MOST_OFFLOAD_GIB_PER_GPU = 192


def given_layouts(profiles: Sequence[Profile]) -> list[Layout]:
    """Both roles have one profile, since nothing says that two of them could share a KV cache."""
    return [Layout(prefill, profile) for profile in profiles for prefill in (None, profile)]


def estimated_layouts(setup: Setup, most_gpus: int | None) -> list[Layout]:
    """Each role has any parallelism that fits."""
    from baton_lab.profiling.estimate import can_hand_off, estimate_profiles  # these need the extra `plan`

    profiles = estimate_profiles(setup, most_gpus)
    pairs = [pair for pair in itertools.product(profiles, repeat=2) if can_hand_off(setup.model, *pair)]
    return [Layout(None, profile) for profile in profiles] + [Layout(*pair) for pair in pairs]


def most_offload_gib_per_gpu(gpu: Gpu) -> int:
    """A tier holds a copy of what the GPU has, so it helps only by being larger."""
    return min(2 * gpu.gibibytes, _MOST_OFFLOAD_GIB_PER_GPU)
