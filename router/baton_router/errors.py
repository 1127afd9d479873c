"""The errors that the router itself gives a client."""

import logging
from typing import Any

import msgspec

from baton_core.errors import BatonError, InputError
from baton_core.vllm.request import MESSAGES, RESPONSES
from baton_router.http.sse import DONE, event_of

log = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]
JSON = (b"content-type", b"application/json")

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(BatonError):
    """`code` is a stable word for programs, and the message names the cause for people."""

    def __init__(self, status: int, code: str, message: str, *, retry_seconds: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self._retry_seconds = retry_seconds

    @property
    def headers(self) -> Headers:
        return [JSON, (b"retry-after", b"%d" % self._retry_seconds)] if self._retry_seconds else [JSON]

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"error": self._error()})

    def events(self, path: str) -> bytes:
        """The end of a stream that has begun, in the form that clients of that API raise as an error."""
        error = self._error()
        if path == MESSAGES:
            return event_of({"type": "error", "error": error}, "error")
        if path == RESPONSES:
            return event_of(error | {"type": "error", "error": error}, "error")
        return event_of({"error": error}) + DONE

    def _error(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": str(self), "type": kind, "param": None, "code": self.code}


def as_http_error(error: Exception, request_id: str = "") -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InputError):
        return HttpError(400, "invalid_request", str(error))
    log.error("request %s failed in the router", request_id, exc_info=error)
    return HttpError(500, "internal_error", f"The router failed. Its log has the cause, under the id {request_id}.")
