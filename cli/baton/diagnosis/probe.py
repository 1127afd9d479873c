"""Looks at an engine or a router from its own container or machine.

This file's text is sent there and run by whichever Python it has, so it uses the standard library alone. It returns
chosen values and never a whole command line or environment, which may hold secrets.
"""

import contextlib
import ctypes
import ctypes.util
import http.client
import json
import os
import re
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_DIAL_SECONDS = 5.0  # as long as vLLM's own handshake waits
_REQUEST_SECONDS = 50.0
_ZMTP_GREETING = b"\xff"
_CONFIG_KEYS = re.compile(r"head|multi_query|kv_lora_rank|mamba|layer_types|layers_block_type|hybrid_override_pattern")


def dial(addresses: list[tuple[str, int]]) -> list[str]:
    """Why each side channel cannot be reached from here, or "" if it can."""
    with ThreadPoolExecutor(32) as threads:
        return list(threads.map(_dial, addresses))


def _dial(address: tuple[str, int]) -> str:
    try:
        with socket.create_connection((address[0], address[1]), _DIAL_SECONDS) as connection:
            # The kernel accepts connections for a frozen process too, but only a live one greets.
            return "" if connection.recv(1) == _ZMTP_GREETING else "something other than a side channel answers"
    except OSError as error:
        return (error.strerror or str(error)).lower()


def post(request: dict[str, Any]) -> dict[str, Any]:
    """The status and body of the answer. With no answer, the status is 0 and the body says why."""
    address = request["host"], request["port"]
    connection = http.client.HTTPConnection(*address, timeout=_REQUEST_SECONDS)
    if request["tls"]:
        # The certificate is for the name by which clients know the pool, which may be another.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*address, timeout=_REQUEST_SECONDS, context=context)
    try:
        with contextlib.closing(connection):
            connection.request("POST", request["path"], request["body"], request["headers"])
            response = connection.getresponse()
            return {"status": response.status, "body": response.read(4096).decode(errors="replace")}
    except (OSError, http.client.HTTPException) as error:
        return {"status": 0, "body": str(error) or type(error).__name__}


def describe(port: int, root: str = "/") -> dict[str, Any] | None:
    """The facts of `Host`, for the engine that was started with this `--port`. None if there is no such process."""
    system = Path(root)
    process = _find_engine(system, port)
    env = _environment(process) if process else {}
    if not (process and env):
        return None
    argv = _words(process, "cmdline")
    shared_memory = os.statvfs(system / "dev/shm")
    expert_parallel = bool({"--enable-expert-parallel", "--enable_expert_parallel", "-ep"} & set(argv))
    names_rdma_device = ":" in env.get("UCX_NET_DEVICES", "")  # such as mlx5_0:1
    facts = {
        "tensor_parallel": int(_option(argv, "--tensor-parallel-size", "-tp") or 1),
        "data_parallel": int(_option(argv, "--data-parallel-size", "-dp") or 1),
        "side_channel_host": env.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost"),
        "side_channel_port": int(env.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)),
        "shared_memory_bytes": shared_memory.f_blocks * shared_memory.f_frsize,
        "wants_rdma": names_rdma_device or ((system / "dev/infiniband").exists() and "UCX_TLS" not in env),
        "has_prompt_ids_flag": _option(argv, "--enable-prompt-token-ids") is not None,
        "model_config": _model_config(process, argv, env),
    }
    return facts | {"experts": _experts(system, argv, env) if expert_parallel else None}


def engine_key(port: int) -> str | None:
    """The one secret that is returned, and only when asked for. The kernel shows it to the engine's own user alone."""
    process = _find_engine(Path("/"), port)
    return _environment(process).get("VLLM_API_KEY") if process else None


def _find_engine(system: Path, port: int) -> Path | None:
    processes = sorted(system.glob("proc/[0-9]*"))
    return next((path for path in processes if _serves(_words(path, "cmdline"), port)), None)


def _environment(process: Path) -> dict[str, str]:
    return dict(variable.partition("=")[::2] for variable in _words(process, "environ"))


def _words(process: Path, name: str) -> list[str]:
    return [word for word in _text(process / name).split("\0") if word]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _serves(argv: list[str], port: int) -> bool:
    if not {"serve", "simulated-engine"} & set(argv):
        return False
    is_launcher = Path(argv[0]).name == "srun"  # which has the engine's words, but may not have its environment
    return not is_launcher and (_option(argv, "--port") or "8000") == str(port)


def _option(argv: list[str], *flags: str) -> str | None:
    """The value that follows the last use of any of these words."""
    value = None
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        name, equals, attached = word.partition("=")
        if name.replace("_", "-") in flags:
            value = attached if equals else following
    return value


def _model_config(process: Path, argv: list[str], env: dict[str, str]) -> dict[str, Any] | None:
    model = _option(argv, "--model") or _option(argv, "serve", "simulated-engine") or ""
    home = env.get("HF_HOME") or Path(env.get("HOME", "/root"), ".cache/huggingface")
    cache = Path(env.get("HF_HUB_CACHE") or Path(home, "hub"), "models--" + model.replace("/", "--"))
    revision = _option(argv, "--revision") or "main"
    snapshot = cache / "snapshots" / (_text(cache / "refs" / revision).strip() or revision)
    for directory in (process / "cwd" / model, snapshot):
        with contextlib.suppress(ValueError):
            config = json.loads(_text(directory / "config.json"))
            config = config.get("text_config") or config
            return {key: value for key, value in config.items() if _CONFIG_KEYS.search(key)}
    return None


def _experts(system: Path, argv: list[str], env: dict[str, str]) -> dict[str, Any]:
    interpreter = Path(argv[0]).parent.parent
    packages = [*interpreter.glob("lib/python*/*-packages"), *(Path(path) for path in sys.path if "-packages" in path)]
    packages += [Path(path) for path in env.get("PYTHONPATH", "").split(":") if path]
    directories: list[Path] = []
    for path in packages:
        directories += [*path.glob("nixl*.libs"), *path.glob("nvidia/nvshmem/lib")]
    directories += [Path(path) for path in env.get("LD_LIBRARY_PATH", "").split(":") if path]

    def library(name: str) -> str | None:
        files = (file for directory in directories for file in sorted(directory.glob(f"lib{name}[-.]*")))
        return next((str(file) for file in files if ".so" in file.name), None) or ctypes.util.find_library(name)

    return {
        "backend": _option(argv, "--all2all-backend") or "",
        "ucx_version": _ucx_version(library("ucp")),
        "nvshmem": library("nvshmem_host"),
        "ibgda_variable": env.get("NVSHMEM_IB_ENABLE_IBGDA"),
        "driver_parameters": _text(system / "proc/driver/nvidia/params") or None,
        "gdrcopy": (system / "dev/gdrdrv").exists(),
    }


def _ucx_version(library: str | None) -> str | None:
    if library is None:
        return None
    try:
        version = ctypes.CDLL(library).ucp_get_version_string
    except (OSError, AttributeError):
        return None
    version.restype = ctypes.c_char_p
    return str(version().decode())
