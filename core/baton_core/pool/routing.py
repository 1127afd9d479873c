"""The router's settings: what a pool's `spec.router` says, and the file that a router process reads."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from baton_core.keys import TENANT_NAME_PATTERN
from baton_core.pool.check import Check
from baton_core.pool.endpoint import SharedEndpoint
from baton_core.pool.names import ROUTER_PORT, Role
from baton_core.pool.scheduling import Objectives, Scheduling
from baton_core.pool.weights import Assignment
from baton_core.quantities import parse_bytes
from baton_core.schema import Duration, Schema
from baton_core.vllm.markup import Parsers

# A sidecar outlives upgrades of Baton, and the first release refuses a file with a setting that it does not know. So
# later settings go in a second file, which has the first one's name and this suffix. A router skips what is new in it.
LATER_SUFFIX = ".later"
LATER_SETTINGS = frozenset(
    {
        "aliases",
        "assignments",
        "check",
        "corsOrigins",
        "decodeOffloadBytes",
        "decodeTensorParallel",
        "keepAliveWhileQueued",
        "models",
        "otherEngineKeyFiles",
        "prefillOffloadBytes",
        "prefillTensorParallel",
        "reasoningParser",
        "sharedEndpoint",
        "tenants",
        "toolCallParser",
    }
)

Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][-+.a-z0-9]*://[^/\s*A-Z]+)$", max_length=256)]
Bytes = Annotated[int, BeforeValidator(lambda size: parse_bytes(str(size)))]


class TenantSettings(Schema):
    name: str = Field(pattern=TENANT_NAME_PATTERN, max_length=63)
    """The name that follows a key in the keys file."""
    weight: StrictFloat = Field(1.0, ge=0.001, le=1000)
    """Its share of the engines' time, relative to the other tenants of its priority that have requests."""
    priority: StrictInt = Field(0, ge=-1000, le=1000)
    """Its class. A tenant with a lower number is served first, and refused last."""
    max_concurrent: StrictInt | None = Field(None, ge=1)
    """The most requests that it may have waiting or running. The next one gets 429."""
    requests_per_minute: StrictInt | None = Field(None, ge=1)
    """The most requests that it may send in a minute."""
    tokens_per_minute: StrictInt | None = Field(None, ge=1)
    """The most prompt and output tokens that it may use in a minute."""


class Routing(Scheduling):
    """The settings that a running router reloads."""

    stall_timeout: Duration = 60.0
    """How long an engine that has work may make no progress before its requests move elsewhere."""
    keep_alive_while_queued: StrictBool = False
    """Send keep-alives to a stream that waits in the queue too. A refusal after the first is an event, not a status."""
    cors_origins: tuple[Origin, ...] = Field((), max_length=64)
    """The origins of web pages that may call the pool, such as `https://chat.example.com`, or `*` for all."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe message that the router logs."""
    request_log: StrictBool = True
    """Log one JSON line per request. It never holds the prompt or the reply."""
    generate_delimiter: Literal["newline", "nul"] = "newline"
    """What ends each object in a `/generate` stream."""
    tenants: tuple[TenantSettings, ...] = Field((), max_length=128)
    """Weights, priorities and limits of the tenants that keys name. One that is not listed has the defaults."""


class RouterSettings(Routing, Objectives):
    """What `baton router --config` reads. The operator and the local runner write it from a pool."""

    host: str | None = None
    """The address that both ports bind: every address in a pod, and loopback elsewhere."""
    port: int = Field(ROUTER_PORT, ge=1, le=65535)
    """The port that serves clients."""
    admin_port: int | None = Field(None, ge=1, le=65535)
    """The port for metrics and admin routes. By default, 1000 above `port`."""
    prefill: tuple[str, ...] = ()
    """URLs of prefill engines. They are named prefill-0, prefill-1 and so on."""
    decode: tuple[str, ...] = ()
    """URLs of decode engines. They are named decode-0, decode-1 and so on."""
    check: Check | None = None
    """What each listed engine must answer before it is used. An engine that is a pod brings its own."""
    assignments: dict[str, Assignment] = Field(default_factory=dict)
    """The weights of each listed engine of an updatable pool, by its URL. The local runner keeps this up to date."""
    pool: str | None = None
    """Find the engines by watching this pool's pods, in the namespace of the router's own pod."""
    pod: str | None = None
    """The decode pod in which this router is a sidecar."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """More names that clients may put in `model`, each with the name that the engines know."""
    parsers: bool = False
    """The engines run a reasoning or tool-call parser. Unless the next two name it, their streams are only replayed."""
    tool_call_parser: str | None = None
    """The engines' `--tool-call-parser`."""
    reasoning_parser: str | None = None
    """The engines' `--reasoning-parser`."""
    prefill_offload_bytes: Bytes = 0
    """The KV tier in CPU memory of each data-parallel rank of a prefill engine, such as 64Gi."""
    decode_offload_bytes: Bytes = 0
    """The same for a decode engine."""
    prefill_tensor_parallel: int = Field(1, ge=1)
    """The workers of a prefill engine. Its metrics add up the times of copies that they make side by side."""
    decode_tensor_parallel: int = Field(1, ge=1)
    """The workers of a decode engine."""
    wake_timeout: Duration | None = None
    """The pool scales from zero: with no engine, a request waits this long for one instead of getting 503."""
    models: tuple[str, ...] = ()
    """With `wakeTimeout` or `sharedEndpoint`, the names of the model and its adapters until an engine has said."""
    shared_endpoint: SharedEndpoint | None = None
    """The address that the pool shares with others."""
    api_keys_file: Path | None = None
    """A file of the keys that clients may use. Each line is `KEY` or `KEY TENANT`."""
    engine_key_file: Path | None = None
    """A file holding the key that the router presents to engines."""
    other_engine_key_files: tuple[Path, ...] = ()
    """Files of keys to try on an engine that refuses that one, while the key is changed. A missing file is skipped."""
    tls_cert_file: Path | None = None
    """A PEM certificate chain. With `tlsKeyFile`, the client port serves HTTPS."""
    tls_key_file: Path | None = None
    """The PEM key of the certificate."""
    otlp_endpoint: str | None = None
    """The OTLP/HTTP collector that receives spans, such as http://collector:4318."""

    def offload_bytes(self, role: Role) -> int:
        return self.prefill_offload_bytes if role == "prefill" else self.decode_offload_bytes

    def tensor_parallel(self, role: Role) -> int:
        return self.prefill_tensor_parallel if role == "prefill" else self.decode_tensor_parallel

    @property
    def named_parsers(self) -> Parsers | None:
        """None if the engines have parsers whose names are not known."""
        named = Parsers(self.tool_call_parser, self.reasoning_parser)
        return None if self.parsers and not any(named) else named
