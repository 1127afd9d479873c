"""The port that clients use."""

import asyncio
import random
import re
import time

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from baton_core.errors import InputError
from baton_core.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, read_request
from baton_router import llumnix
from baton_router.access import Keys
from baton_router.dispatch import Dispatcher
from baton_router.journey import Journey
from baton_router.lookups import Lookups
from baton_router.refusal import Headers, Refusal, as_refusal
from baton_router.sink import ClientSink, Sink
from baton_router.trip import Trip

MAX_BODY_BYTES = 128 * 2**20
MAX_HELD_BYTES = 2 * 2**30  # the bodies of all requests together
BODY_SECONDS = 120.0

_JOURNEYS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, *llumnix.ROUTES)
_METHODS = dict.fromkeys((*_JOURNEYS, "/tokenize", "/detokenize"), "POST") | {"/v1/models": "GET", "/version": "GET"}
# Any other header stays behind. Some would pick a data-parallel rank or jump the engine's queue.
_FORWARDED = frozenset(
    {b"traceparent", b"tracestate", b"baggage", b"x-session-id", b"anthropic-version", b"anthropic-beta"}
)
_REQUEST_ID = re.compile(rb"[\w.:/=+@-]{1,128}")


class Front:
    """A plain ASGI app: a request costs too little for a framework's routing and middleware to go unnoticed."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.keys = Keys(None)
        self.stopping = False
        self.requests: set[asyncio.Task[object]] = set()
        self._dispatcher = dispatcher
        self._lookups = Lookups(dispatcher)
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path in ("/health", "/is_ready"):
            await self._probe(path)(scope, receive, send)
            return
        headers = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else b"%032x" % random.getrandbits(128)
        trip = Trip(request_id.decode(), path if path in _METHODS else "other", time.monotonic())
        sink = ClientSink(send, lambda: self._closing([(b"x-request-id", request_id)]))
        task = asyncio.current_task()
        assert task
        self.requests.add(task)
        try:
            await self._serve(scope["method"], path, headers, receive, sink, trip)
        except asyncio.CancelledError:  # the client has left, or has stopped reading
            task.uncancel()
        finally:
            self.requests.discard(task)
            sink.close()
            self._dispatcher.telemetry.record(trip)

    def _probe(self, path: str) -> Response:
        dispatcher = self._dispatcher
        if path == "/is_ready" and self.stopping:
            refusal = Refusal(503, "shutting_down", "The router is shutting down.")
        elif path == "/is_ready" and not (dispatcher.fleet.can_serve() or dispatcher.settings.wake_timeout):
            refusal = dispatcher.no_engine()
        else:
            return JSONResponse(True)
        return Response(refusal.body, refusal.status, media_type="application/json")

    def _closing(self, headers: Headers) -> Headers:
        """A client that is told to close its connection cannot be caught reusing it as the router goes."""
        return [*headers, (b"connection", b"close")] if self.stopping else headers

    async def _serve(
        self, method: str, path: str, headers: dict[bytes, bytes], receive: Receive, sink: ClientSink, trip: Trip
    ) -> None:
        pieces: list[bytes] = []
        watcher = None
        try:
            _check_route(method, path)
            self.keys.check(headers)
            await self._read_body(receive, headers, pieces)
            watcher = asyncio.create_task(_cancel_on_disconnect(receive, sink))
            await self._route(path, headers, b"".join(pieces), sink, trip)
        except Exception as error:
            refusal = as_refusal(error, trip.id)
            trip.conclude(refusal.status, refusal.code)
            await sink.reply(refusal.status, refusal.headers, refusal.body)
        finally:
            self._held_bytes -= sum(map(len, pieces))
            if watcher:
                watcher.cancel()

    async def _read_body(self, receive: Receive, headers: dict[bytes, bytes], pieces: list[bytes]) -> None:
        size = 0
        check_size(int(headers.get(b"content-length", 0)))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise asyncio.CancelledError
                    pieces.append(piece := message.get("body", b""))
                    self._held_bytes += len(piece)
                    check_size(size := size + len(piece))
                    if self._held_bytes > MAX_HELD_BYTES:
                        raise Refusal(429, "router_full", "The router holds too many large requests.", retry_seconds=1)
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            raise Refusal(
                400, "slow_request", f"The request body took more than {BODY_SECONDS:g} s to arrive."
            ) from None
        pieces[:] = [b"".join(pieces)]

    async def _route(self, path: str, headers: dict[bytes, bytes], body: bytes, sink: Sink, trip: Trip) -> None:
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

    def _upstream_headers(self, headers: dict[bytes, bytes], trip: Trip) -> bytes:
        lines = [b"x-request-id: %b\r\n" % trip.id.encode(), self._dispatcher.fleet.authorization]
        lines += [b"%b: %b\r\n" % (name, headers[name]) for name in _FORWARDED & headers.keys()]
        # With no keys of its own, the router leaves it to the engines to check the client's.
        if b"authorization" in headers and not (self.keys.required or self._dispatcher.fleet.authorization):
            lines.append(b"authorization: %b\r\n" % headers[b"authorization"])
        return b"".join(lines)


async def _cancel_on_disconnect(receive: Receive, sink: ClientSink) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    sink.abandon()


def _check_route(method: str, path: str) -> None:
    if path not in _METHODS:
        raise Refusal(404, "unknown_route", f"There is no such route. The routes are {', '.join(_METHODS)}.")
    if method != _METHODS[path]:
        raise Refusal(405, "wrong_method", f"{path} takes {_METHODS[path]}.")


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, "body_too_large", f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.")


def _priority(headers: dict[bytes, bytes]) -> int:
    given = headers.get(b"x-baton-priority")
    if given is not None and not re.fullmatch(rb"[+-]?\d{1,9}", given):
        raise InputError("The header x-baton-priority must be a whole number. Lower goes first.")
    return int(given or 0)
