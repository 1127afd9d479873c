"""Moves a real KV cache between each pair of engines, and takes the decode engine's count of bytes as the proof."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from rich.filesize import decimal

from baton.api.errors import RequestError
from baton.diagnosis.checks.side_channels import UNREACHABLE_FIX, unreachable
from baton.diagnosis.examination import Examination
from baton.diagnosis.findings import Check, Finding
from baton.diagnosis.fleet import Engine, engine_figure
from baton_core.errors import BatonError
from baton_core.vllm import handoff
from baton_core.vllm.request import COMPLETIONS, Request
from baton_router.routes.completions import CompletionRequest

_SHORT_TOKENS = 64
_LONG_TOKENS = 4096
_STEP_SECONDS = 60.0
_METRICS_SECONDS = 5.0  # an engine's counters trail its replies a little
_RDMA_BYTES_PER_SECOND = 2e9  # per GPU: a sixth of what the slowest usual link, 100 Gb/s, carries
_TELLING_BYTES = 16e6  # the time of a smaller transfer is mostly latency
_COUNTERS = (
    "nixl_bytes_transferred_sum",
    "nixl_bytes_transferred_count",
    "nixl_xfer_time_seconds_sum",
    "nixl_num_failed_transfers_total",
)

Pair = tuple[Engine, Engine]


@dataclass(frozen=True)
class _Moved:
    size_bytes: float
    pieces: float  # each tensor-parallel worker counts its own
    seconds: float


class _Fault(Exception):
    def __init__(self, subject: str, cause: str, fix: str) -> None:
        self.subject, self.cause, self.fix = subject, cause, fix


async def check_transfers(
    seen: Examination, blocked: set[tuple[str, str]], *, wants_rdma: bool, on_progress: Callable[[str], None]
) -> list[Finding]:
    check = Check("transfer")
    pairs = []
    for prefill, decode in seen.pairs():
        if obstacle := _obstacle(seen, prefill, decode, blocked):
            check.skip(_name(prefill, decode), obstacle)
        else:
            pairs.append((prefill, decode))
    if not seen.pairs():
        check.skip("", "there is no pair of engines")
    moved = await _transfer_all(seen, pairs, _SHORT_TOKENS, check, on_progress)
    size = decimal(round(sum(each.size_bytes for each in moved.values())))
    findings = check.conclude(f"{size} moved, over all {len(moved)} pairs" if len(moved) > 1 else f"{size} moved")
    if wants_rdma or any(host.wants_rdma for hosts in seen.hosts.values() for host in hosts):
        return findings + await _check_speed(seen, list(moved), on_progress)
    return [*findings, Finding("transfer speed", "not checked", "no sign was found that the pool means to use RDMA")]


async def _check_speed(seen: Examination, working: list[Pair], on_progress: Callable[[str], None]) -> list[Finding]:
    """A long prompt is costly, so each engine takes part once or twice. The short one has paid for the handshake."""
    check = Check("transfer speed")
    pairs: list[Pair] = []
    for new_engines in (2, 1):
        for pair in working:
            if len(set(pair).difference(*pairs)) == new_engines:
                pairs.append(pair)
    if not pairs:
        check.skip("", "no transfer worked")
    speeds = []
    for pair, moved in (await _transfer_all(seen, pairs, _LONG_TOKENS, check, on_progress)).items():
        if moved.size_bytes < _TELLING_BYTES * moved.pieces or not moved.seconds:
            check.skip(_name(*pair), "the model's KV cache is too small to tell TCP from RDMA")
            continue
        speeds.append(speed := moved.size_bytes / moved.seconds)
        if speed < _RDMA_BYTES_PER_SECOND:
            fix = (
                "Check spec.engine.rdma: the pod needs the device resource, and `devices` must name ports that are up. "
                "With UCX_PROTO_INFO=y in spec.engine.env, the log shows which transport UCX chose."
            )
            check.fail(_name(*pair), f"{speed / 1e9:.2f} GB/s per GPU suggests TCP where RDMA was meant", fix)
    return check.conclude(f"at least {min(speeds, default=0) / 1e9:.1f} GB/s per GPU")


def _obstacle(seen: Examination, prefill: Engine, decode: Engine, blocked: set[tuple[str, str]]) -> str | None:
    if (prefill.name, decode.url) in blocked:
        return "the side channel is unreachable"
    for engine in (prefill, decode):
        if reason := seen.refused.get(engine.url) or seen.fleet.silent.get(engine.url):
            return reason
    return "they serve different models" if seen.models[prefill.url].id != seen.models[decode.url].id else None


async def _transfer_all(
    seen: Examination, pairs: list[Pair], tokens: int, check: Check, on_progress: Callable[[str], None]
) -> dict[Pair, _Moved]:
    """One at a time into each decode engine, so that its counters tell the transfers apart."""
    moved: dict[Pair, _Moved] = {}
    broken: set[str] = set()
    turns = {decode: asyncio.Lock() for _, decode in pairs}
    # Few enough that no request waits for a connection between its two steps, while its lease runs.
    at_once = asyncio.Semaphore(16)

    async def attempt(prefill: Engine, decode: Engine) -> None:
        async with turns[decode], at_once:
            if prefill.name in broken:
                return
            try:
                moved[prefill, decode] = await _transfer(seen, prefill, decode, tokens)
            except _Fault as fault:
                broken.add(fault.subject)
                check.fail(fault.subject, fault.cause, fault.fix)
            except BatonError as error:
                check.skip(_name(prefill, decode), str(error))
            on_progress(f"Moving KV caches: {len(moved)} of {len(pairs)} pairs")

    await asyncio.gather(*(attempt(*pair) for pair in pairs))
    return moved


async def _transfer(seen: Examination, prefill: Engine, decode: Engine, tokens: int) -> _Moved:
    request = _request(seen, prefill, decode, tokens)
    before = await _counters(seen, decode)
    try:
        params = (await _step(seen, prefill, handoff.prefill_step(request, None)[1])).handoff
    except RequestError as error:
        raise _Fault(prefill.name, f"failed the prefill step: {error}", "See its log.") from None
    if not params:
        raise _Fault(prefill.name, "offers no KV cache", "Start it with NixlConnector in --kv-transfer-config.")
    try:
        await _step(seen, decode, handoff.decode_step(request, params, None, token_ids=False))
        return await _wait_for_bytes(seen, decode, before)
    except RequestError as error:
        with contextlib.suppress(RequestError):
            await _step(seen, decode, handoff.release_step(request, params))
        raise await _explain(seen, prefill, decode, params, str(error)) from None


def _request(seen: Examination, prefill: Engine, decode: Engine, tokens: int) -> Request:
    """Random, so that no cache holds it. Token ids, so that no tokenizer can make the two engines disagree."""
    limits = [seen.models[engine.url].max_model_len or tokens + 1 for engine in (prefill, decode)]
    prompt = random.choices(range(300, 1000), k=min(tokens, min(limits) - 1))
    body = {"model": seen.models[prefill.url].id, "prompt": prompt, "max_tokens": 1}
    return CompletionRequest.parse(msgspec.json.encode(body))


async def _step(seen: Examination, engine: Engine, body: bytes) -> handoff.Reply:
    ranks = sum(other.url == engine.url for other in seen.fleet.engines)
    headers = seen.headers | ({"x-data-parallel-rank": str(engine.rank)} if ranks > 1 else {})
    url = await seen.caller.site.reach(engine.url) + COMPLETIONS
    with contextlib.suppress(msgspec.DecodeError):
        reply = handoff.read_reply(await seen.caller.call(url, body, headers=headers, seconds=_STEP_SECONDS))
        if not reply.failed:
            return reply
    raise RequestError("its reply reports an error")


async def _counters(seen: Examination, decode: Engine) -> list[float]:
    page = await seen.caller.metrics(decode.url)
    return [engine_figure(page, decode, name) or 0 for name in _COUNTERS]


async def _wait_for_bytes(seen: Examination, decode: Engine, before: list[float]) -> _Moved:
    """An engine that recomputes after a failed transfer answers 200 too."""
    deadline = time.monotonic() + _METRICS_SECONDS
    while True:
        *moved, failures = (now - then for now, then in zip(await _counters(seen, decode), before, strict=True))
        if moved[0] > 0 and not failures:
            return _Moved(*moved)
        if failures or time.monotonic() > deadline:
            raise RequestError("the decode engine answered, but computed the prompt itself")
        await asyncio.sleep(0.2)


async def _explain(seen: Examination, prefill: Engine, decode: Engine, params: handoff.Handoff, cause: str) -> _Fault:
    """vLLM's reply never says why a transfer failed, so try the address that the prefill engine really gave."""
    address = msgspec.json.decode(params["remote_host"]), msgspec.json.decode(params["remote_port"])
    with contextlib.suppress(BatonError):
        if refusal := (await seen.dial(decode, [address]))[0]:
            return _Fault(prefill.name, unreachable(*address, refusal), UNREACHABLE_FIX)
    fix = (
        "The decode engine's log has the cause. It is usually UCX's own ports being blocked, a wrong UCX_NET_DEVICES, "
        "or engines that differ in version, dtype or attention backend."
    )
    return _Fault(_name(prefill, decode), f"no bytes moved ({cause})", fix)


def _name(prefill: Engine, decode: Engine) -> str:
    return f"{prefill.name} to {decode.name}"
