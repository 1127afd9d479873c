"""Finds where a reply can be carried on, with the help of engines' tokenizers."""

import logging
import random
from functools import partial

from baton_core.vllm.request import Fields
from baton_router.endpoints.endpoint import PROBE_SECONDS, Endpoint, Rank
from baton_router.endpoints.registry import ENGINES_ASKED, Endpoints
from baton_router.http.client import TransportError
from baton_router.proxy.context import RequestContext
from baton_router.streams.splice import Splice
from baton_router.streams.tokenizer import CannotResumeError, Tokenizer

log = logging.getLogger(__name__)

_PROMPT_BYTES_PER_SECOND = 20_000  # an engine may have to compute the prompt, while others ask the same of it
_NO_SUCH_ROUTE = (403, 404)


async def find_splice(context: RequestContext, rank: Rank, endpoints: Endpoints) -> Splice | None:
    """`rank` is the engine that has been writing the reply. None if there is no such point."""
    if not (context.relay.started and context.relay.resumable):
        return None
    try:
        return await context.relay.find_splice(Tokenizer(context.request, partial(_ask, context, rank, endpoints)))
    except CannotResumeError as error:
        log.info("request %s cannot be resumed: %s", context.record.id, error)
    except Exception:  # the reply can still finish where it is, or be replayed
        log.exception("request %s cannot be resumed", context.record.id)
    return None


async def _ask(context: RequestContext, rank: Rank, endpoints: Endpoints, path: str, fields: Fields) -> bytes | None:
    body = context.request.encode(fields)
    seconds = PROBE_SECONDS + sum(map(len, body)) / _PROMPT_BYTES_PER_SECOND
    for endpoint in _engines_to_ask(context, rank, endpoints)[:ENGINES_ASKED]:
        try:
            answer = await endpoint.connections.fetch(path, body, context.headers, seconds=seconds)
        except TransportError:
            continue
        if answer.status == 200:
            return answer.body
        if answer.status in _NO_SUCH_ROUTE and endpoint.has_served_lately:
            break
    return None


def _engines_to_ask(context: RequestContext, rank: Rank, endpoints: Endpoints) -> list[Endpoint]:
    """Those that have the prompt in their cache come first. All the streams of a dead engine ask at once."""
    others = endpoints.usable(rank.revision)
    random.shuffle(others)
    others.sort(key=lambda endpoint: (not endpoint.has_served_lately, endpoint.info.name != context.record.prefill))
    is_draining = rank.endpoint.health == "ready" and rank.endpoint not in others
    return [rank.endpoint, *others] if is_draining else others
