"""The keyword arguments that make a pool."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

import httpx


class PoolSettings(TypedDict, total=False):
    """How a pool is called."""

    api_key: str | None
    concurrency: int
    timeout: float | None
    retries: int
    progress: bool
    transport: httpx.AsyncBaseTransport | None


class UrlSettings(PoolSettings, total=False):
    """Where a pool at a URL is on Kubernetes, which only changes to its weights need."""

    name: str
    namespace: str | None
    context: str | None


class LocalSettings(PoolSettings, total=False):
    """How a pool runs on this machine, or in its Slurm job."""

    simulate: bool
    first_gpu: int
    port: int | None
    vllm: str | Path | None
    log_dir: str | Path | None
    on: Literal["local", "slurm"]
    srun_args: Sequence[str]
    trusted_network: bool


class ModelSettings(LocalSettings, total=False):
    """What a manifest would say."""

    prefill: int
    decode: int
    tensor_parallel: int
    data_parallel: int
    max_sequences: int | None
    gpu_memory_fraction: float | None
    max_length: int | None
    revision: str | None
    dtype: str | None
    quantization: str | None
    kv_cache_dtype: str | None
    load_format: str | None
    trust_remote_code: bool
    adapters: Mapping[str, str | Path]
    updatable: bool
    device: Literal["GPU", "CPU"]
    args: Sequence[str]
    policy: str
    disaggregate: Literal["auto", "always", "never"]
