"""Lets the web pages of listed origins call the router."""

from collections.abc import Sequence

from baton_router.errors import HttpError
from baton_router.http.parser import IncomingRequest
from baton_router.http.server import Responder
from baton_router.http.sink import Headers

_EXPOSED = (
    b"x-request-id, x-baton-prefill, x-baton-decode, x-baton-error, retry-after, metadata, x-should-retry, "
    b"x-baton-weights-version, x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests, "
    b"x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens"
)
_VARY = (b"vary", b"origin")


def reply_headers(request: IncomingRequest, origins: Sequence[str]) -> Headers:
    """For any reply, errors included."""
    if not _is_allowed(request, origins):
        return [_VARY]
    origin = request.headers[b"origin"]
    return [_VARY, (b"access-control-allow-origin", origin), (b"access-control-expose-headers", _EXPOSED)]


def is_preflight(request: IncomingRequest) -> bool:
    return request.method == "OPTIONS" and b"access-control-request-method" in request.headers


def answer_preflight(responder: Responder, origins: Sequence[str]) -> None:
    """Any header is allowed, since each SDK adds its own."""
    request = responder.request
    if not _is_allowed(request, origins):
        responder.send_error(HttpError(403, "origin_not_allowed", "This origin is not among the router's corsOrigins."))
        return
    headers = [
        (b"access-control-allow-methods", b"GET, HEAD, POST"),
        (b"access-control-allow-headers", request.headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]
    responder.reply(200, headers, b"")


def _is_allowed(request: IncomingRequest, origins: Sequence[str]) -> bool:
    origin = request.headers.get(b"origin")
    return origin is not None and ("*" in origins or origin.decode("latin-1") in origins)
