"""Finds the engine that has stored a response.

A response is in one engine's memory, and routers share nothing. So its id says which engine to ask. If that one lacks
it, as when the client chose the id, all the others are asked.
"""

import asyncio
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from baton_core.vllm.request import RESPONSES, error_message
from baton_router.endpoints.endpoint import PROBE_SECONDS, Endpoint, Rank
from baton_router.endpoints.registry import Endpoints
from baton_router.errors import HttpError, response_not_found, response_unavailable
from baton_router.http.client import Exchange, LocalError, NoAnswerError, TransportError
from baton_router.http.sink import Headers
from baton_router.proxy.calls import router_overloaded
from baton_router.routes.responses import ID_PREFIX


class Stored(NamedTuple):
    endpoint: Endpoint
    path: str
    body: bytes

    @property
    def name_headers(self) -> Headers:
        return [(b"x-baton-decode", self.endpoint.info.name.encode())]


def is_response_id(text: str) -> bool:
    """Any other would make the path of a different route."""
    return "/" not in text and bool(text.strip("."))


def path_of(response_id: str) -> str:
    if not is_response_id(response_id):
        raise response_not_found()
    return f"{RESPONSES}/{quote(response_id)}"


async def find_response(endpoints: Endpoints, response_id: str, headers: bytes) -> Stored:
    """Engines are asked whatever their state, since one that is draining still has its responses."""
    path = path_of(response_id)
    named = [endpoint for endpoint in endpoints if response_id.startswith(ID_PREFIX + endpoint.tag)]
    others = [endpoint for endpoint in endpoints if endpoint not in named]
    stored, doubts = await _ask_all(named, path, headers)
    if not stored:
        stored, other_doubts = await _ask_all(others, path, headers)
        doubts = doubts if named else other_doubts
    if stored:
        return stored
    raise doubts[0] if doubts else response_not_found()


async def ranks_that_have(endpoints: Endpoints, response_id: str, headers: bytes) -> tuple[Rank, ...]:
    stored = await find_response(endpoints, response_id, headers)
    if not stored.endpoint.ranks:  # it has just been removed
        raise response_not_found()
    return tuple(stored.endpoint.ranks.values())


async def _ask_all(endpoints: list[Endpoint], path: str, headers: bytes) -> tuple[Stored | None, list[HttpError]]:
    """The first that has the response, and the errors of those that could not say."""
    questions = [asyncio.create_task(ask_for_response(endpoint, path, headers)) for endpoint in endpoints]
    doubts = []
    try:
        for question in asyncio.as_completed(questions):
            try:
                stored = await question
            except HttpError as error:
                doubts.append(error)
                continue
            if stored:
                return stored, doubts
    finally:
        for question in questions:
            question.cancel()
        await asyncio.gather(*questions, return_exceptions=True)
    return None, doubts


async def ask_for_response(endpoint: Endpoint, path: str, headers: bytes) -> Stored | None:
    try:
        answer = await fetch_from(endpoint, path, None, headers)
    except HttpError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    if answer.status == HTTPStatus.OK:
        return Stored(endpoint, path, answer.body)
    if answer.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED):
        return None
    raise refusal_of(endpoint, answer)


async def fetch_from(endpoint: Endpoint, path: str, body: bytes | None, headers: bytes) -> Exchange:
    try:
        return await endpoint.connections.fetch(path, body, headers, seconds=PROBE_SECONDS)
    except TransportError as error:
        raise failure_of(endpoint, error) from None


def failure_of(endpoint: Endpoint, error: TransportError) -> HttpError:
    if isinstance(error, LocalError):
        return router_overloaded(endpoint.info.name, error)
    if error.sent or isinstance(error, NoAnswerError):
        return response_unavailable(f"engine {endpoint.info.name} {error}")
    return response_not_found()  # nothing listens, so the process that had it is gone


def refusal_of(endpoint: Endpoint, answer: Exchange) -> HttpError:
    if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return HttpError(answer.status, "engine_refused", error_message(answer.body))
    return response_unavailable(f"engine {endpoint.info.name} answered {answer.status}")
