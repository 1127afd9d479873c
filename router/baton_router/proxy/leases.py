"""Short calls that the router makes to engines for its own purposes, on a request's behalf."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from baton_core.vllm import handoff
from baton_core.vllm.request import COMPLETIONS, Request
from baton_router.endpoints.endpoint import PROBE_SECONDS, Rank
from baton_router.endpoints.registry import Endpoints
from baton_router.http.client import UpstreamError
from baton_router.proxy.calls import Call
from baton_router.proxy.queue import Dispatcher

_ENGINES_ASKED = 3
_ARRIVAL_SECONDS = 1.0  # by when a request that was sent has surely reached the engine's handler


@dataclass(slots=True)
class Lease:
    """Blocks that an engine keeps for a decode engine to pull."""

    params: handoff.Handoff
    source: Rank
    tokens: int
    taken_at: float = field(default_factory=time.monotonic)

    @classmethod
    async def take(
        cls, source: Rank, request: Request, resume: handoff.Continuation, headers: bytes, seconds: float
    ) -> "Lease | None":
        """Lease the blocks of a reply that is under way. None if the engine has no connector or does not answer."""
        path, body = handoff.prefill_step(request, resume)
        try:
            answer = await source.member.origin.fetch(path, body, headers + source.header, seconds=seconds)
            params = handoff.read_reply(answer.body).handoff
        except (UpstreamError, ValueError):
            return None
        return cls(params, source, resume.tokens) if params else None

    def may_be_unclaimed(self, call: Call, *, abandoned: bool) -> bool:
        """An engine that has the request frees the blocks itself, even when the request is aborted."""
        age = time.monotonic() - self.taken_at
        arrived = call.exchange is not None and (call.exchange.status == 200 or age > _ARRIVAL_SECONDS)
        return call.source is not None and age < handoff.LEASE_SECONDS and not (abandoned and arrived)


async def release(dispatcher: Dispatcher, request: Request, headers: bytes, lease: Lease, call: Call) -> None:
    """Free a lease that nobody will claim. Only a decode engine can tell its holder (docs/vllm.md, section 3)."""
    if call.exchange and not call.exchange.status:
        await asyncio.sleep(_ARRIVAL_SECONDS)  # the aborted request must not pull blocks that have been freed
    body = handoff.release_step(request, lease.params)
    others = [next(iter(member.ranks.values())) for member in dispatcher.fleet.usable(lease.source.revision)]
    messengers = [
        rank for rank in dict.fromkeys([call.rank, *others]) if rank.role == "decode" and rank is not lease.source
    ]
    for rank in [rank for rank in messengers if rank.member.health == "ready"][:_ENGINES_ASKED]:
        try:
            answer = await rank.member.origin.fetch(COMPLETIONS, body, headers + rank.header, seconds=PROBE_SECONDS)
        except UpstreamError:
            continue
        if answer.status in (400, 404):
            return
    dispatcher.scheduler.abandon_lease(lease.source, lease.tokens)


async def detokenize(fleet: Endpoints, rank: Rank, request: Request, headers: bytes, ids: Sequence[int]) -> str | None:
    """The text of some tokens, from this engine or another of its revision."""
    model = {"model": request.options.model} if request.options.model else {}
    body = msgspec.json.encode(model | {"tokens": list(ids)})
    own = [rank.member] if rank.member.health == "ready" else []
    for member in list(dict.fromkeys(fleet.usable(rank.revision) + own))[:_ENGINES_ASKED]:
        try:
            answer = await member.origin.fetch("/detokenize", body, headers, seconds=PROBE_SECONDS)
            return str(msgspec.json.decode(answer.body)["prompt"])
        except (UpstreamError, ValueError, LookupError, TypeError):
            continue
    return None
