"""What an estimate is for: a model, a kind of GPU, and an engine's share of both."""

import math
from dataclasses import dataclass

from baton_lab.profiling.gpus import Gpu


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    data: int = 1
    expert: bool = False

    @property
    def gpus(self) -> int:
        return self.tensor * self.data

    def __str__(self) -> str:
        parts = [f"tp{self.tensor}"] if self.tensor > 1 or self.data == 1 else []
        if self.data > 1:
            parts.append(f"dp{self.data}")
        if self.expert:
            parts.append("ep")
        return "-".join(parts)


@dataclass(frozen=True)
class Setup:
    model: str  # a Hugging Face repository or a folder
    gpu: Gpu
    parallelism: Parallelism = Parallelism()
    quantization: str | None = None  # of a checkpoint that has 16-bit weights
    kv_cache_dtype: str | None = None  # by default, the checkpoint's
    max_batched_tokens: int = 8192
    gpu_memory_fraction: float = 0.92  # vLLM's default

    @property
    def nodes(self) -> int:
        return math.ceil(self.parallelism.gpus / self.gpu.per_node)
