"""What the proxy needs to know of an API. Each has its own module in `routes`."""

from collections.abc import Callable

from baton_core.pool.routing import RouterSettings
from baton_core.vllm.request import Request
from baton_router.errors import HttpError
from baton_router.http.sink import Headers, Sink
from baton_router.http.sse import DONE, KEEP_ALIVE, event_of
from baton_router.streams.relay import NoRelay, Relay
from baton_router.telemetry.record import RequestRecord

Parse = Callable[[bytearray], Request]


class ApiProtocol:
    request_type: type[Request]

    def parser(self, headers: dict[bytes, bytes]) -> Parse:
        """What reads a request's body. It may be sent to another process."""
        return self.request_type.parse

    def translate(
        self, request: Request, headers: dict[bytes, bytes], sink: Sink, record: RequestRecord, settings: RouterSettings
    ) -> Sink:
        """For an API that engines do not speak: asks for what its reply needs, and gives a sink that translates it."""
        return sink

    def relay(self, request: Request, sink: Sink, settings: RouterSettings) -> Relay:
        """The relay for a request that streams."""
        return NoRelay(sink)

    def keep_alive_event(self, request: Request) -> bytes | None:
        """What its clients pass over in a stream. None if this client reads no stream."""
        return KEEP_ALIVE if request.streams else None

    def binary_headers(self, engine_headers: dict[bytes, bytes]) -> Headers | None:
        """If an engine's reply is not JSON and goes to the client unread, the headers that go with it."""
        return None

    def error_body(self, error: HttpError) -> bytes:
        return error.body

    def error_event(self, error: HttpError) -> bytes:
        """The end of a stream that has begun, in the form that clients of this API raise as an error."""
        return event_of({"error": error.details}) + DONE
