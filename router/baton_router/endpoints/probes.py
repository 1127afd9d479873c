"""The router's own request to an engine. It is known to be good, so its answer is about the engine alone."""

import random
from enum import Enum, auto

import msgspec

from baton_core.vllm.handoff import BUSY_STATUSES
from baton_core.vllm.request import COMPLETIONS, EMBEDDINGS
from baton_router.endpoints.endpoint import Rank
from baton_router.http.client import LocalError, NoAnswerError, TransportError

_TOKEN_IDS = range(100, 250)  # which every vocabulary has
_NO_SUCH_API = (404, 501)


class Answer(Enum):
    GENERATED = auto()
    FAILED = auto()
    REFUSED = auto()  # perhaps for want of a key that only clients have
    LATE = auto()  # the engine hangs, or has more work than it can take
    NOT_SENT = auto()  # for a fault of the router's own


async def probe(
    rank: Rank, authorization: bytes, seconds: float, *, prompt_tokens: int = 1, output_tokens: int = 1
) -> Answer:
    prompt = random.choices(_TOKEN_IDS, k=prompt_tokens)  # so that none of it is cached
    connections = rank.endpoint.connections
    headers = authorization + rank.header
    try:
        body = msgspec.json.encode({"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True})
        answer = await connections.fetch(COMPLETIONS, body, headers, seconds=seconds)
        if answer.status in _NO_SUCH_API:  # as with an embedding model
            body = msgspec.json.encode({"input": prompt})
            answer = await connections.fetch(EMBEDDINGS, body, headers, seconds=seconds)
    except LocalError:
        return Answer.NOT_SENT
    except NoAnswerError:
        return Answer.LATE
    except TransportError:
        return Answer.FAILED
    if answer.status == 200:
        return Answer.GENERATED
    if answer.status == 503 and rank.is_running:
        return Answer.LATE
    refuses_our_key = answer.status == 401 and bool(authorization)
    if answer.status >= 500 or answer.status in BUSY_STATUSES or refuses_our_key:
        return Answer.FAILED
    return Answer.REFUSED
