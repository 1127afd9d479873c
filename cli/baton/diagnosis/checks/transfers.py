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
from baton.diagnosis.facts import EngineFacts
from baton.diagnosis.findings import Check, Finding
from baton.diagnosis.snapshot import EngineStatus, engine_metric
from baton_core.errors import BatonError
from baton_core.vllm import handoff
from baton_core.vllm.request import COMPLETIONS, Request
from baton_router.routes.completions import CompletionRequest

_SHORT_TOKENS = 64
_LONG_TOKENS = 4096
_STEP_SECONDS = 60.0
_METRICS_SECONDS = 5.0  # an engine's counters trail its replies a little
_RDMA_BYTES_PER_SECOND = 2e9  # per GPU: a sixth of what the slowest usual link, 100 Gb/s, carries
_MIN_TIMED_BYTES = 16e6  # the time of a smaller transfer is mostly latency

Pair = tuple[EngineStatus, EngineStatus]


@dataclass(frozen=True)
class _TransferCounts:
    """A decode engine's NIXL counters, or their increase over one transfer."""

    size_bytes: float
    pieces: float  # each tensor-parallel worker counts its own
    seconds: float
    failures: float

    def since(self, earlier: "_TransferCounts") -> "_TransferCounts":
        return _TransferCounts(
            size_bytes=self.size_bytes - earlier.size_bytes,
            pieces=self.pieces - earlier.pieces,
            seconds=self.seconds - earlier.seconds,
            failures=self.failures - earlier.failures,
        )


class _TransferError(Exception):
    def __init__(self, subject: str, cause: str, fix: str) -> None:
        self.subject = subject
        self.cause = cause
        self.fix = fix


async def check_transfers(
    facts: EngineFacts, blocked: set[tuple[str, str]], *, wants_rdma: bool, on_progress: Callable[[str], None]
) -> list[Finding]:
    check = Check("transfer")
    pairs = []
    for prefill, decode in facts.pairs():
        reason = _reason_to_skip(facts, prefill, decode, blocked)
        if reason:
            check.skip(_name(prefill, decode), reason)
        else:
            pairs.append((prefill, decode))
    if not facts.pairs():
        check.skip("", "there is no pair of engines")
    moved = await _transfer_all(facts, pairs, _SHORT_TOKENS, check, on_progress)
    size = decimal(round(sum(transfer.size_bytes for transfer in moved.values())))
    findings = check.conclude(f"{size} moved, over all {len(moved)} pairs" if len(moved) > 1 else f"{size} moved")
    if wants_rdma or any(host.wants_rdma for hosts in facts.hosts.values() for host in hosts):
        return findings + await _check_speed(facts, list(moved), on_progress)
    return [*findings, Finding("transfer speed", "not checked", "no sign was found that the pool means to use RDMA")]


async def _check_speed(facts: EngineFacts, working: list[Pair], on_progress: Callable[[str], None]) -> list[Finding]:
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
    transfers = await _transfer_all(facts, pairs, _LONG_TOKENS, check, on_progress)
    for pair, moved in transfers.items():
        if moved.size_bytes < _MIN_TIMED_BYTES * moved.pieces or not moved.seconds:
            check.skip(_name(*pair), "the model's KV cache is too small to tell TCP from RDMA")
            continue
        speed = moved.size_bytes / moved.seconds
        speeds.append(speed)
        if speed < _RDMA_BYTES_PER_SECOND:
            fix = (
                "Check spec.engine.rdma: the pod needs the device resource, and `devices` must name ports that are up. "
                "With UCX_PROTO_INFO=y in spec.engine.env, the log shows which transport UCX chose."
            )
            check.fail(_name(*pair), f"{speed / 1e9:.2f} GB/s per GPU suggests TCP where RDMA was meant", fix)
    return check.conclude(f"at least {min(speeds, default=0) / 1e9:.1f} GB/s per GPU")


def _reason_to_skip(
    facts: EngineFacts, prefill: EngineStatus, decode: EngineStatus, blocked: set[tuple[str, str]]
) -> str | None:
    if (prefill.name, decode.url) in blocked:
        return "the side channel is unreachable"
    for engine in (prefill, decode):
        reason = facts.model_errors.get(engine.url) or facts.snapshot.scrape_errors.get(engine.url)
        if reason:
            return reason
    if facts.models[prefill.url].id != facts.models[decode.url].id:
        return "they serve different models"
    return None


async def _transfer_all(
    facts: EngineFacts, pairs: list[Pair], tokens: int, check: Check, on_progress: Callable[[str], None]
) -> dict[Pair, _TransferCounts]:
    """One at a time into each decode engine, so that its counters tell the transfers apart."""
    moved: dict[Pair, _TransferCounts] = {}
    broken: set[str] = set()
    turns = {decode: asyncio.Lock() for _, decode in pairs}
    # Few enough that no request waits for a connection between its two steps, while its lease runs.
    at_once = asyncio.Semaphore(16)

    async def attempt(prefill: EngineStatus, decode: EngineStatus) -> None:
        async with turns[decode], at_once:
            if prefill.name in broken:
                return
            try:
                moved[prefill, decode] = await _transfer(facts, prefill, decode, tokens)
            except _TransferError as error:
                broken.add(error.subject)
                check.fail(error.subject, error.cause, error.fix)
            except BatonError as error:
                check.skip(_name(prefill, decode), str(error))
            on_progress(f"Moving KV caches: {len(moved)} of {len(pairs)} pairs")

    await asyncio.gather(*(attempt(*pair) for pair in pairs))
    return moved


async def _transfer(facts: EngineFacts, prefill: EngineStatus, decode: EngineStatus, tokens: int) -> _TransferCounts:
    request = _request(facts, prefill, decode, tokens)
    before = await _counters(facts, decode)
    try:
        params = (await _step(facts, prefill, b"".join(handoff.prefill_step(request, None)[1]))).handoff
    except RequestError as error:
        raise _TransferError(prefill.name, f"failed the prefill step: {error}", "See its log.") from None
    if not params:
        raise _TransferError(prefill.name, "offers no KV cache", "Start it with NixlConnector in --kv-transfer-config.")
    try:
        await _step(facts, decode, b"".join(handoff.decode_step(request, params, None, token_ids=False)))
        return await _wait_for_bytes(facts, decode, before)
    except RequestError as error:
        with contextlib.suppress(RequestError):
            await _step(facts, decode, handoff.release_step(request, params))
        raise await _explain(facts, prefill, decode, params, str(error)) from None


def _request(facts: EngineFacts, prefill: EngineStatus, decode: EngineStatus, tokens: int) -> Request:
    """Random, so that no cache holds it. Token ids, so that no tokenizer can make the two engines disagree."""
    limits = [facts.models[engine.url].max_model_len or tokens + 1 for engine in (prefill, decode)]
    prompt = random.choices(range(300, 1000), k=min(tokens, min(limits) - 1))
    body = {"model": facts.models[prefill.url].id, "prompt": prompt, "max_tokens": 1}
    return CompletionRequest.parse(msgspec.json.encode(body))


async def _step(facts: EngineFacts, engine: EngineStatus, body: bytes) -> handoff.Reply:
    ranks = [other for other in facts.snapshot.engines if other.url == engine.url]
    headers = dict(facts.headers)
    if len(ranks) > 1:
        headers["x-data-parallel-rank"] = str(engine.rank)
    url = await facts.client.access.url_for(engine.url) + COMPLETIONS
    with contextlib.suppress(msgspec.DecodeError):
        content = await facts.client.request(url, body, headers=headers, timeout_seconds=_STEP_SECONDS)
        reply = handoff.read_reply(content)
        if not reply.failed:
            return reply
    raise RequestError("its reply reports an error")


async def _counters(facts: EngineFacts, decode: EngineStatus) -> _TransferCounts:
    page = await facts.client.metrics(decode.url)
    return _TransferCounts(
        size_bytes=engine_metric(page, decode, "nixl_bytes_transferred_sum") or 0,
        pieces=engine_metric(page, decode, "nixl_bytes_transferred_count") or 0,
        seconds=engine_metric(page, decode, "nixl_xfer_time_seconds_sum") or 0,
        failures=engine_metric(page, decode, "nixl_num_failed_transfers_total") or 0,
    )


async def _wait_for_bytes(facts: EngineFacts, decode: EngineStatus, before: _TransferCounts) -> _TransferCounts:
    """An engine that recomputes after a failed transfer answers 200 too."""
    deadline = time.monotonic() + _METRICS_SECONDS
    while True:
        counters = await _counters(facts, decode)
        moved = counters.since(before)
        if moved.size_bytes > 0 and not moved.failures:
            return moved
        if moved.failures or time.monotonic() > deadline:
            raise RequestError("the decode engine answered, but computed the prompt itself")
        await asyncio.sleep(0.2)


async def _explain(
    facts: EngineFacts, prefill: EngineStatus, decode: EngineStatus, params: handoff.Handoff, cause: str
) -> _TransferError:
    """vLLM's reply never says why a transfer failed, so try the address that the prefill engine really gave."""
    address = msgspec.json.decode(params["remote_host"]), msgspec.json.decode(params["remote_port"])
    with contextlib.suppress(BatonError):
        [dial_error] = await facts.dial(decode, [address])
        if dial_error:
            return _TransferError(prefill.name, unreachable(*address, dial_error), UNREACHABLE_FIX)
    fix = (
        "The decode engine's log has the cause. It is usually UCX's own ports being blocked, a wrong UCX_NET_DEVICES, "
        "or engines that differ in version, dtype or attention backend."
    )
    return _TransferError(_name(prefill, decode), f"no bytes moved ({cause})", fix)


def _name(prefill: EngineStatus, decode: EngineStatus) -> str:
    return f"{prefill.name} to {decode.name}"
