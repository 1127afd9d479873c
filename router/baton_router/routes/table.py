"""Every route that the client port forwards. No other route of an engine is exposed."""

from typing import NamedTuple

from baton_core.vllm.request import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    EMBEDDINGS,
    MESSAGES,
    MODELS,
    RESPONSES,
    TOKENIZE,
    Request,
)
from baton_router.errors import HttpError
from baton_router.proxy.protocol import ApiProtocol
from baton_router.routes.chat import Chat, ChatRequest
from baton_router.routes.completions import CompletionRequest, Completions
from baton_router.routes.embeddings import Embeddings
from baton_router.routes.llumnix import Generate, GenerateBenchmark
from baton_router.routes.messages import Messages
from baton_router.routes.responses import Responses, ResponsesRequest


class Route(NamedTuple):
    method: str
    protocol: ApiProtocol | None  # None for a lookup, which needs no GPU and so skips the queue
    requirement: str | None = None  # without which an engine lacks the route

    @property
    def methods(self) -> tuple[str, ...]:
        return ("GET", "HEAD") if self.method == "GET" else (self.method,)


_GENERATES = "a model that generates text"

ROUTES = {
    CHAT: Route("POST", Chat()),
    COMPLETIONS: Route("POST", Completions()),
    RESPONSES: Route("POST", Responses()),
    MESSAGES: Route("POST", Messages()),
    EMBEDDINGS: Route("POST", Embeddings()),
    "/generate": Route("POST", Generate()),
    "/generate_benchmark": Route("POST", GenerateBenchmark()),
    TOKENIZE: Route("POST", None),
    "/detokenize": Route("POST", None),
    COUNT_TOKENS: Route("POST", None, _GENERATES),
    "/tokenizer_info": Route("GET", None, "--enable-tokenizer-info-endpoint in spec.engine.args"),
    f"{CHAT}/render": Route("POST", None, _GENERATES),
    f"{CHAT}/derender": Route("POST", None, _GENERATES),
    f"{COMPLETIONS}/render": Route("POST", None, _GENERATES),
    f"{COMPLETIONS}/derender": Route("POST", None, _GENERATES),
    f"{MESSAGES}/render": Route("POST", None, _GENERATES),
    f"{RESPONSES}/render": Route("POST", None, _GENERATES),
    MODELS: Route("GET", None),
    "/version": Route("GET", None),
}


def find_route(method: str, path: str) -> Route:
    route = ROUTES.get(path)
    if not route:
        raise HttpError(404, "unknown_route", f"There is no such route. The routes are {', '.join(ROUTES)}.")
    if method not in route.methods:
        raise _WrongMethodError(path, route)
    return route


def parse_any_api(body: bytearray) -> Request:
    """The body's fields say which API it is for."""
    request = CompletionRequest.parse(body)
    if "messages" in request.fields:
        return ChatRequest.parse(body)
    if "input" in request.fields:
        return ResponsesRequest.parse(body)
    return request


class _WrongMethodError(HttpError):
    def __init__(self, path: str, route: Route) -> None:
        super().__init__(405, "wrong_method", f"{path} takes {route.method}.")
        self._allowed = ", ".join(route.methods).encode()

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [*super().headers, (b"allow", self._allowed)]
