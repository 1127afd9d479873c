"""The state of one request that all its attempts share."""

from dataclasses import dataclass, field

from baton_core.vllm.request import Request
from baton_router.endpoints.endpoint import Rank
from baton_router.endpoints.weights import ReplyWeights
from baton_router.http.sink import Headers, Sink
from baton_router.proxy.keep_alive import KeepAlive
from baton_router.proxy.prompts import Prompt
from baton_router.proxy.protocol import ApiProtocol
from baton_router.scheduling import Tenant
from baton_router.scheduling.retries import Failure
from baton_router.streams.relay import Relay
from baton_router.telemetry.record import RequestRecord


@dataclass(eq=False, slots=True)
class RequestContext:
    protocol: ApiProtocol
    request: Request
    prompt: Prompt
    headers: bytes  # whole lines, for the engines
    priority: int
    prefill_hint: Rank | None  # the engine that the client's gateway chose
    sink: Sink
    relay: Relay
    record: RequestRecord
    requirement: str | None = None  # without which an engine lacks its route
    pinned: tuple[Rank, ...] = ()  # of the server that has stored the response that it continues
    session_name: int | None = None
    tenant: Tenant | None = None
    revision: str | None = None  # of its model, if the engines serve several
    keep_alive: KeepAlive | None = None  # the same as `sink`, if the client reads a stream
    weights: ReplyWeights | None = None  # of its latest attempt, to which a committed reply must keep
    failures: list[Failure] = field(default_factory=list)

    @property
    def is_committed(self) -> bool:
        """Whether the client has been sent the status 200, so that an error can only be an event."""
        return self.relay.started or (self.keep_alive is not None and self.keep_alive.started)

    @property
    def engine_name_headers(self) -> Headers:
        """The reply headers that name its engines and their weights."""
        names = (
            (b"x-baton-prefill", self.record.prefill),
            (b"x-baton-decode", self.record.decode),
            (b"x-baton-weights-version", self.record.weights_version),
        )
        return [(header, name.encode()) for header, name in names if name]
