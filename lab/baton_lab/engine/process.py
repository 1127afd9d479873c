"""The simulated engine as a process that is started like `vllm serve`."""

import argparse
import asyncio
import json
import logging
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from baton_core.errors import BatonError, InputError
from baton_core.pool.names import SIDE_CHANNEL_PORT, Role
from baton_core.vllm.handoff import LEASE_SECONDS
from baton_core.vllm.weights import DEV_MODE_VARIABLE, RUNTIME_LORA_VARIABLE
from baton_lab.engine.server import SimulatedServer
from baton_lab.timing import Profile

logger = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "decode"}
# vLLM's handshake compares only the first three, but engines that differ in any of them must not be paired.
_REVISION_FLAGS = ("dtype", "kv-cache-dtype", "revision", "quantization", "tokenizer", "chat-template")
_EXTRA_CONFIG = "kv_connector_extra_config"
_SUFFIXES = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def read_args(args: Sequence[str]) -> argparse.Namespace:
    """The flags of `vllm serve` that mean something to a simulation. The rest are ignored."""
    parser = _Parser(allow_abbrev=False, add_help=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name", nargs="+", default=[])
    parser.add_argument("--lora-modules", nargs="+", default=[], type=_adapter_name)
    parser.add_argument("--kv-transfer-config", type=_json_object, default={})
    parser.add_argument("--data-parallel-size", type=_count, default=1)
    parser.add_argument("--tensor-parallel-size", type=_count, default=1)
    parser.add_argument("--max-model-len", type=_count, default=131_072)
    parser.add_argument("--max-num-seqs", type=_count)
    parser.add_argument("--max-num-batched-tokens", type=_count)
    parser.add_argument("--block-size", type=_count, default=16)
    parser.add_argument("--num-gpu-blocks-override", type=_count)
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--enable-prompt-tokens-details", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--shutdown-timeout", type=float, default=0)
    parser.add_argument("--tool-call-parser")
    parser.add_argument("--reasoning-parser")
    parser.add_argument("--api-key")
    parser.add_argument("--headless", action="store_true")
    for name in _REVISION_FLAGS:
        parser.add_argument(f"--{name}")
    dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), arg) for arg in args]
    return parser.parse_known_args(dashed)[0]


def build_server(model: str, args: argparse.Namespace, env: Mapping[str, str], profile: Profile) -> SimulatedServer:
    connectors = _connectors(args.kv_transfer_config)
    nixl = connectors.get("NixlConnector", {})
    if nixl and nixl.get("kv_role") not in _ROLES:
        raise InputError(f"--kv-transfer-config: kv_role must be one of {', '.join(_ROLES)}")
    limits = {
        "max_sequences": args.max_num_seqs,
        "max_batched_tokens": args.max_num_batched_tokens,
        "kv_tokens": args.num_gpu_blocks_override and args.num_gpu_blocks_override * args.block_size,
    }
    names = args.served_model_name or [model]
    revision = [model, *(getattr(args, name.replace("-", "_")) for name in _REVISION_FLAGS)]
    return SimulatedServer(
        _ROLES[nixl["kv_role"]] if nixl else None,
        model=names[0],
        source=model,
        aliases=tuple(names[1:]),
        adapters=tuple(args.lora_modules),
        revision=json.dumps(revision),
        profile=profile.model_copy(update={name: limit for name, limit in limits.items() if limit}),
        ranks=args.data_parallel_size,
        workers=args.tensor_parallel_size,
        offload_bytes=_offload_bytes(connectors.get("OffloadingConnector")),
        max_length=args.max_model_len,
        block_tokens=args.block_size,
        prefix_caching=args.enable_prefix_caching,
        report_cached_tokens=args.enable_prompt_tokens_details,
        lease_seconds=float(nixl.get(_EXTRA_CONFIG, {}).get("kv_lease_duration", LEASE_SECONDS)),
        recompute=args.kv_transfer_config.get("kv_load_failure_policy") == "recompute",
        host=args.host,
        port=args.port,
        side_channel_host=env.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1"),
        side_channel_port=_whole_number(env, "VLLM_NIXL_SIDE_CHANNEL_PORT", SIDE_CHANNEL_PORT),
        keep_alive_seconds=_whole_number(env, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE", 5),
        api_key=args.api_key or env.get("VLLM_API_KEY"),
        dev_mode=env.get(DEV_MODE_VARIABLE) == "1",
        runtime_adapters=env.get(RUNTIME_LORA_VARIABLE) == "1",
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
    )


async def serve(server: SimulatedServer, args: argparse.Namespace, startup_seconds: float, fault: str | None) -> None:
    """Run until SIGTERM or SIGINT."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    stopped = asyncio.create_task(stopping.wait())
    await asyncio.wait([stopped], timeout=startup_seconds)
    if stopping.is_set():
        return
    if fault == "start":
        raise BatonError("the simulated engine failed to start, as --fault asked")
    if args.headless:
        logger.info("Simulating a worker of an engine that spans several nodes. It serves no HTTP.")
        await stopped
        return
    server.faults.transfers = fault == "transfers"
    server.faults.wrong_answers = fault == "answers"
    server.faults.error_status = 500 if fault == "requests" else None
    try:
        await server.start()
    except (OSError, OverflowError) as error:
        await server.close()
        raise BatonError(f"cannot listen: {error}") from None
    if fault == "side-channel":
        await server.close_side_channel()
    logger.info(
        "Simulating %s with the profile %s at %s", server.settings.model, server.settings.profile.name, server.url
    )
    await stopped
    await server.shut_down(args.shutdown_timeout)
    await server.close()


def _connectors(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each connector's own config, by its name."""
    if config.get("kv_connector") != "MultiConnector":
        return {config.get("kv_connector", "NixlConnector"): config}
    try:
        return {child["kv_connector"]: child for child in config[_EXTRA_CONFIG]["connectors"]}
    except (KeyError, TypeError):
        raise InputError("--kv-transfer-config: MultiConnector needs connectors, each with a kv_connector") from None


def _offload_bytes(config: dict[str, Any] | None) -> int:
    if config is None:
        return 0
    try:
        return _count(str(int(config[_EXTRA_CONFIG]["cpu_bytes_to_use"])))
    except (KeyError, TypeError, ValueError, argparse.ArgumentTypeError):
        raise InputError("--kv-transfer-config: OffloadingConnector needs cpu_bytes_to_use, above zero") from None


def _count(text: str) -> int:
    """A number as vLLM reads it, where 8k is 8,000 and 8K is 8,192."""
    match = re.fullmatch(r"([1-9][0-9]*)([kKmM]?)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
    return int(match[1]) * _SUFFIXES[match[2]]


def _whole_number(env: Mapping[str, str], name: str, default: int) -> int:
    text = env.get(name) or str(default)
    if not text.isdecimal():
        raise InputError(f"{name}: {text!r} is not a whole number")
    return int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError("must be a JSON object") from None


def _adapter_name(text: str) -> str:
    return str(_json_object(text).get("name")) if text.startswith("{") else text.partition("=")[0]
