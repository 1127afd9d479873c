"""Finds where a reply can be carried on. The router has no tokenizer, so engines turn token ids into text for it."""

from collections.abc import Sequence
from functools import partial

import msgspec

from baton_router.endpoints.endpoint import PROBE_SECONDS, Rank
from baton_router.endpoints.registry import ENGINES_ASKED, Endpoints
from baton_router.http.client import TransportError
from baton_router.proxy.context import RequestContext
from baton_router.streams.splice import Splice


async def find_splice(context: RequestContext, rank: Rank, endpoints: Endpoints) -> Splice | None:
    """`rank` is the engine that has been writing the reply."""
    return await context.relay.find_splice(partial(_detokenize, context, rank, endpoints))


async def _detokenize(context: RequestContext, rank: Rank, endpoints: Endpoints, ids: Sequence[int]) -> str | None:
    model = context.request.options.model
    body = msgspec.json.encode({"model": model, "tokens": ids} if model else {"tokens": ids})
    asked = endpoints.usable(rank.revision)
    if rank.endpoint.health == "ready" and rank.endpoint not in asked:  # it is draining
        asked.append(rank.endpoint)
    for endpoint in asked[:ENGINES_ASKED]:
        try:
            answer = await endpoint.connections.fetch("/detokenize", body, context.headers, seconds=PROBE_SECONDS)
            return str(msgspec.json.decode(answer.body)["prompt"])
        except (TransportError, ValueError, LookupError, TypeError):
            continue
    return None
