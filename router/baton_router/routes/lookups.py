"""The routes that need no GPU: models, version, and tokenizing. They skip the queue and go to any engine."""

from baton_router.endpoints.endpoint import Endpoint
from baton_router.errors import JSON, HttpError
from baton_router.http.client import Exchange, SilenceError, UpstreamError
from baton_router.http.sink import Sink
from baton_router.proxy.queue import Dispatcher
from baton_router.scheduling import Job
from baton_router.telemetry.record import RequestRecord

_ENGINES_ASKED = 3


class Lookups:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        # Clients poll for the list of models, which would keep a pool that scales to zero awake.
        self._remembered: dict[str, bytes] = {}

    async def serve(self, path: str, body: bytes | None, headers: bytes, sink: Sink, trip: RequestRecord) -> None:
        dispatcher = self._dispatcher
        if not dispatcher.fleet.can_serve():
            if dispatcher.settings.wake_timeout and path in self._remembered:
                trip.conclude(200)
                sink.reply(200, [JSON], self._remembered[path])
                return
            await self._wake()
        member, answer = await self._ask(path, body, headers)
        if body is None and answer.status == 200:
            self._remembered[path] = answer.body
        trip.decode = member.server.name
        trip.conclude(answer.status)
        content_type = (b"content-type", answer.headers.get(b"content-type", JSON[1]))
        sink.reply(answer.status, [content_type, (b"x-baton-decode", trip.decode.encode())], answer.body)

    async def _wake(self) -> None:
        job = Job(1, whole="no-generation", streamed=False)
        try:
            await self._dispatcher.place(job)
        finally:
            self._dispatcher.finish(job)

    async def _ask(self, path: str, body: bytes | None, headers: bytes) -> tuple[Endpoint, Exchange]:
        refusal = self._dispatcher.no_engine()
        for member in self._dispatcher.fleet.usable()[:_ENGINES_ASKED]:
            try:
                answer = await member.origin.fetch(path, body, headers, seconds=self._dispatcher.settings.stall_timeout)
            except UpstreamError as error:
                problem = str(error)
                if not (error.sent or isinstance(error, SilenceError)):
                    member.lose(error)
            else:
                if answer.status < 500:
                    return member, answer
                problem = f"answered {answer.status}"
            refusal = HttpError(502, "engine_failed", f"Engine {member.server.name} {problem}.")
        raise refusal if self._dispatcher.fleet.can_serve() else self._dispatcher.no_engine()
