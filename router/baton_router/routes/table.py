"""Every route that the client port forwards. No other route of an engine is exposed."""

from typing import NamedTuple

from baton_core.vllm.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES
from baton_router.errors import HttpError
from baton_router.proxy.protocol import ApiProtocol
from baton_router.routes.chat import Chat
from baton_router.routes.completions import Completions
from baton_router.routes.embeddings import Embeddings
from baton_router.routes.llumnix import Generate, GenerateBenchmark
from baton_router.routes.messages import Messages
from baton_router.routes.responses import Responses


class Route(NamedTuple):
    method: str
    protocol: ApiProtocol | None  # None for a lookup, which needs no GPU and so skips the queue


ROUTES = {
    CHAT: Route("POST", Chat()),
    COMPLETIONS: Route("POST", Completions()),
    RESPONSES: Route("POST", Responses()),
    MESSAGES: Route("POST", Messages()),
    EMBEDDINGS: Route("POST", Embeddings()),
    "/generate": Route("POST", Generate()),
    "/generate_benchmark": Route("POST", GenerateBenchmark()),
    "/tokenize": Route("POST", None),
    "/detokenize": Route("POST", None),
    "/v1/models": Route("GET", None),
    "/version": Route("GET", None),
}


def find_route(method: str, path: str) -> Route:
    route = ROUTES.get(path)
    if not route:
        raise HttpError(404, "unknown_route", f"There is no such route. The routes are {', '.join(ROUTES)}.")
    if method != route.method:
        raise HttpError(405, "wrong_method", f"{path} takes {route.method}.")
    return route
