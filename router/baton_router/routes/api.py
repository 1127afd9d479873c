"""The routes that clients use."""

import random
import re
import time

from baton_core.errors import InputError
from baton_core.vllm.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, read_request
from baton_router.errors import JSON, HttpError, as_http_error
from baton_router.http.server import Client, Listener
from baton_router.http.sink import Sink
from baton_router.proxy.handler import Journey
from baton_router.proxy.queue import Dispatcher
from baton_router.routes import llumnix
from baton_router.routes.keys import Keys
from baton_router.routes.lookups import Lookups
from baton_router.telemetry.record import RequestRecord

_JOURNEYS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, *llumnix.ROUTES)
_METHODS = dict.fromkeys((*_JOURNEYS, "/tokenize", "/detokenize"), "POST") | {"/v1/models": "GET", "/version": "GET"}
# Any other header stays behind. Some would pick a data-parallel rank or jump the engine's queue.
_FORWARDED = frozenset(
    {b"traceparent", b"tracestate", b"baggage", b"x-session-id", b"anthropic-version", b"anthropic-beta"}
)
_REQUEST_ID = re.compile(rb"[\w.:/=+@-]{1,128}")


class Front:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.keys = Keys(None)
        self.listener = Listener(self.serve)
        self.requests: set[Client] = set()
        self._dispatcher = dispatcher
        self._lookups = Lookups(dispatcher)

    async def serve(self, client: Client) -> None:
        """Give one request its reply. This is cancelled if the client leaves, or stops reading."""
        path, headers = client.request.path, client.request.headers
        if path in ("/health", "/is_ready"):
            self._probe(path, client)
            return
        given_id = headers.get(b"x-request-id")
        request_id = given_id if given_id and _REQUEST_ID.fullmatch(given_id) else b"%032x" % random.getrandbits(128)
        client.reply_headers.append((b"x-request-id", request_id))
        trip = RequestRecord(request_id.decode(), path if path in _METHODS else "other", time.monotonic())
        self.requests.add(client)
        try:
            _check_route(client.request.method, path)
            self.keys.check(headers)
            await self._route(path, headers, await client.read(), client, trip)
        except Exception as error:
            refusal = as_http_error(error, trip.id)
            trip.conclude(refusal.status, refusal.code)
            client.refuse(refusal)
        finally:
            self.requests.discard(client)
            self._dispatcher.telemetry.record(trip)

    def _probe(self, path: str, client: Client) -> None:
        dispatcher = self._dispatcher
        if path == "/is_ready" and self.listener.stopping:
            client.refuse(HttpError(503, "shutting_down", "The router is shutting down."))
        elif path == "/is_ready" and not (dispatcher.fleet.can_serve() or dispatcher.settings.wake_timeout):
            client.refuse(dispatcher.no_engine())
        else:
            client.reply(200, [JSON], b"true")

    async def _route(
        self, path: str, headers: dict[bytes, bytes], body: bytes, sink: Sink, trip: RequestRecord
    ) -> None:
        dispatcher = self._dispatcher
        upstream = self._upstream_headers(headers, trip)
        if path not in _JOURNEYS:
            await self._lookups.serve(path, body if _METHODS[path] == "POST" else None, upstream, sink, trip)
            return
        if adapt := llumnix.ROUTES.get(path):
            path, (body, sink) = COMPLETIONS, adapt(body, headers, sink, trip, dispatcher.settings)
        request = read_request(path, body)
        trip.model = request.options.model and request.options.model[:256]
        trip.priority = _priority(headers)
        if traceparent := headers.get(b"traceparent"):
            trip.traceparent = traceparent.decode("latin-1")
        picked = headers.get(b"x-prefiller-host-port")
        hint = dispatcher.fleet.prefill_at(picked.decode("latin-1")) if picked else None
        await Journey(dispatcher, request, upstream, sink, trip, hint).run()

    def _upstream_headers(self, headers: dict[bytes, bytes], trip: RequestRecord) -> bytes:
        lines = [b"x-request-id: %b\r\n" % trip.id.encode(), self._dispatcher.fleet.authorization]
        lines += [b"%b: %b\r\n" % (name, headers[name]) for name in _FORWARDED & headers.keys()]
        # With no keys of its own, the router leaves it to the engines to check the client's.
        if b"authorization" in headers and not (self.keys.required or self._dispatcher.fleet.authorization):
            lines.append(b"authorization: %b\r\n" % headers[b"authorization"])
        return b"".join(lines)


def _check_route(method: str, path: str) -> None:
    if path not in _METHODS:
        raise HttpError(404, "unknown_route", f"There is no such route. The routes are {', '.join(_METHODS)}.")
    if method != _METHODS[path]:
        raise HttpError(405, "wrong_method", f"{path} takes {_METHODS[path]}.")


def _priority(headers: dict[bytes, bytes]) -> int:
    given = headers.get(b"x-baton-priority")
    if given is not None and not re.fullmatch(rb"[+-]?\d{1,9}", given):
        raise InputError("The header x-baton-priority must be a whole number. Lower goes first.")
    return int(given or 0)
