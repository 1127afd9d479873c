"""The GPUs whose kernels have been timed under vLLM."""

import re
from typing import NamedTuple

from baton_core.errors import InputError


class Gpu(NamedTuple):
    name: str
    system: str  # aiconfigurator's name for it
    gibibytes: int
    per_node: int = 8
    has_fp8: bool = True
    is_blackwell: bool = False


GPUS = (
    Gpu("a100", "a100_sxm", 80, has_fp8=False),
    Gpu("l40s", "l40s", 45),
    Gpu("h100", "h100_sxm", 80),
    Gpu("h200", "h200_sxm", 141),
    Gpu("rtx-pro-6000", "rtx_pro_6000_server", 96, is_blackwell=True),
    Gpu("b200", "b200_sxm", 180, is_blackwell=True),
    Gpu("b300", "b300_sxm", 269, is_blackwell=True),
    Gpu("gb200", "gb200", 185, per_node=4, is_blackwell=True),
    Gpu("gb300", "gb300", 278, per_node=4, is_blackwell=True),
)


def find_gpu(name: str) -> Gpu:
    """In any letter case, with or without NVIDIA and SXM, as in `NVIDIA H100 SXM`."""
    for gpu in GPUS:
        if _plain(name) in (_plain(gpu.name), _plain(gpu.system)):
            return gpu
    raise InputError(
        f"--gpu: there are no timings for {name!r}. Choose among {', '.join(gpu.name for gpu in GPUS)}. "
        "For another GPU, measure one engine with `baton profile URL`, and pass the result as --profile."
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|[^a-z0-9]", "", name.lower())
