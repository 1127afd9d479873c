"""Stored and background responses, as vLLM has them with `VLLM_ENABLE_RESPONSES_API_STORE=1`."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_lab.engine.generation import json_response
from baton_lab.engine.replies import Reply
from baton_lab.engine.requests import ApiError, Body, Json

_KEPT_RESPONSES = 64  # vLLM keeps them all, which a long benchmark cannot afford


class StoreOptions(msgspec.Struct):
    store: bool | None = True
    background: bool | None = False
    previous_response_id: str | None = None
    request_id: str | None = None


@dataclass
class _Stored:
    reply: Reply
    status: str | None = None  # until it is the reply's own
    task: asyncio.Task[None] | None = None
    messages: list[Message] = field(default_factory=list)  # of ASGI, which a background response has sent
    grown: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def document(self) -> Json:
        document = self.reply.whole() | {"kv_transfer_params": None}
        return document | {"status": self.status, "output": [], "usage": None} if self.status else document

    async def keep(self, message: Message) -> None:
        self.messages.append(message)
        self.grown.set()

    async def stream(self, skipped_events: int, scope: Scope, receive: Receive, send: Send) -> None:
        """As in vLLM, it hangs unless it comes to the last event, and breaks if there are no events."""
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        if not (self.task and self.reply.body.stream):
            raise ConnectionAbortedError
        position = 1 + skipped_events
        while True:
            self.grown.clear()
            for message in self.messages[position:]:
                position += 1
                if message.get("body"):
                    await send(message)
                if message.get("body", b"").startswith(b"event: response.completed"):
                    await send({"type": "http.response.body"})
                    return
            if position >= len(self.messages):
                await self.grown.wait()


class ResponseStore:
    def __init__(self, tasks: set[asyncio.Task[None]]) -> None:
        """`tasks` are those that end when the server dies."""
        self._tasks = tasks
        self._responses: dict[str, _Stored] = {}

    def prepare(self, data: bytes, body: Body) -> StoreOptions:
        """Puts the conversation that a request continues before its input."""
        try:
            options = msgspec.json.decode(data, type=StoreOptions, strict=False)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"1 validation error: {error}") from None
        if options.previous_response_id is not None:
            earlier = self._find(options.previous_response_id).reply
            answer = {"role": "assistant", "content": earlier.outputs[0].text}
            body.input = [*_items(earlier.body), answer, *_items(body)]
        return options

    def storing(self, options: StoreOptions, reply: Reply, respond: ASGIApp) -> ASGIApp:
        reply.id = options.request_id or reply.id
        if not options.background:
            return partial(self._respond_and_store, reply, respond) if options.store else respond
        stored = _Stored(reply, "queued")
        self._add(stored)
        stored.task = asyncio.create_task(_run_in_background(stored, respond))
        self._tasks.add(stored.task)
        stored.task.add_done_callback(self._tasks.discard)
        return partial(stored.stream, 0) if reply.body.stream else json_response(stored.document)

    async def retrieve(self, request: Request) -> ASGIApp:
        stored = self._find(request.path_params["id"])
        if request.query_params.get("stream") == "true":
            return partial(stored.stream, int(request.query_params.get("starting_after", -1)) + 1)
        return json_response(stored.document)

    async def cancel(self, request: Request) -> Response:
        stored = self._find(request.path_params["id"])
        if not stored.task or stored.status != "queued":
            raise ApiError(400, "Cannot cancel a synchronous response.", "response_id")
        stored.status = "cancelled"
        stored.task.cancel()
        return json_response(stored.document)

    async def _respond_and_store(
        self, reply: Reply, respond: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        await respond(scope, receive, send)
        self._add(_Stored(reply))

    def _add(self, stored: _Stored) -> None:
        self._responses[stored.reply.id] = stored
        if len(self._responses) > _KEPT_RESPONSES:
            del self._responses[next(iter(self._responses))]

    def _find(self, response_id: str) -> _Stored:
        if response_id not in self._responses:
            raise ApiError(404, f"Response with id '{response_id}' not found.", "response_id")
        return self._responses[response_id]


async def _run_in_background(stored: _Stored, respond: ASGIApp) -> None:
    async def never_leave() -> Message:
        return await asyncio.Future()

    status: str | None = "failed"
    with contextlib.suppress(ApiError, ConnectionAbortedError):
        await respond({"type": "http"}, never_leave, stored.keep)
        status = None
    stored.status = status


def _items(body: Body) -> list[int | str | list[int] | Json]:
    return body.input if isinstance(body.input, list) else [{"role": "user", "content": body.input or ""}]
