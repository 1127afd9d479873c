#!/usr/bin/env python3
"""Stands in front of `vllm`: names whatever this engine's flags need and the container lacks, then runs the real one.

Without it, the same faults show minutes later, after the model has loaded, or only at the first transfer.
"""

import ctypes
import ctypes.util
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

MIN_UCX = (1, 19)
WHOLE_IMAGE = "--kv-transfer-config NixlConnector --all2all-backend deepep"


def missing(arguments: str, devices: str) -> Iterator[str]:
    if "NixlConnector" in arguments:
        if not importlib.util.find_spec("nixl"):
            yield "NIXL: the Python package nixl is not installed"
        version = ucx_version()
        if version is None:
            yield "UCX: libucp is neither in NIXL's wheel nor on the library path, or does not load"
        elif version < MIN_UCX:
            yield "UCX {}.{} or later: this one is {}.{}".format(*MIN_UCX, *version)
    if "deepep" in arguments:
        if not importlib.util.find_spec("deep_ep"):
            yield "DeepEP: the Python package deep_ep is not installed"
        if not library("nvshmem_host", "nvidia/nvshmem/lib"):
            yield "NVSHMEM: libnvshmem_host is neither in a Python package nor on the library path"
    # UCX names an RDMA device with its port, as in mlx5_0:1. A leading ^ lists devices to avoid.
    for device in [] if devices.startswith("^") else devices.split(","):
        name, port, _ = device.partition(":")
        if port and not Path("/sys/class/infiniband", name).exists():
            yield f"the RDMA device {name}: check spec.engine.rdma's resource and devices"


def library(name: str, wheel_directory: str) -> str | None:
    """A shared library from a wheel, which is the one that Python code loads, or else from the system."""
    directories = [found for path in sys.path for found in Path(path).glob(wheel_directory)]
    directories += [Path(path) for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    files = (str(file) for directory in directories for file in sorted(directory.glob(f"lib{name}[-.]*")))
    return next((file for file in files if ".so" in file), None) or ctypes.util.find_library(name)


def ucx_version() -> tuple[int, int] | None:
    path = library("ucp", "*nixl*.libs")
    if path is None:
        return None
    major, minor, release = ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint()
    try:
        ctypes.CDLL(path).ucp_get_version(ctypes.byref(major), ctypes.byref(minor), ctypes.byref(release))
    except OSError:
        return None
    return major.value, minor.value


def main(args: list[str]) -> None:
    building = args == ["--check-image"]
    lacking = list(missing(WHOLE_IMAGE if building else " ".join(args), os.environ.get("UCX_NET_DEVICES", "")))
    here = Path(__file__).resolve().parent
    vllm = shutil.which("vllm", path=":".join(path for path in os.get_exec_path() if Path(path).resolve() != here))
    if vllm is None:
        lacking.append("vLLM: there is no other vllm on PATH")
    if lacking:
        sys.exit(f"vllm: error: this engine lacks {'; '.join(lacking)}")
    if vllm and not building:
        os.execv(vllm, [vllm, *args])


if __name__ == "__main__":
    main(sys.argv[1:])
