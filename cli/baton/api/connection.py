"""HTTP to one pool: bounded concurrency, retries and a deadline.

Each request in flight has an httpx client of its own, with one connection. A single shared client walks all of its
connections for every request, which costs more than the request itself once there are a few hundred of them.
"""

import asyncio
import itertools
import os
import random
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
from httpx_sse import EventSource

from baton.api.errors import RequestError, RequestTimeoutError, UnreachableError
from baton_core.addresses import is_http_url, is_loopback
from baton_core.errors import InputError
from baton_core.open_files import allow_open_files

_BUSY_STATUSES = frozenset({429, 503})
_CONNECT_TIMEOUT_SECONDS = 10.0
_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 30.0
_OTHER_OPEN_FILES = 1024
WEIGHTS_VERSION = "x-baton-weights-version"
_NOT_CONNECTED = (httpx.ConnectError, httpx.ConnectTimeout)


@dataclass(frozen=True)
class ConnectionSettings:
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 256
    timeout: float | None = 3600.0
    retries: int = 12
    transport: httpx.AsyncBaseTransport | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.concurrency, int) or self.concurrency < 1:
            raise InputError("concurrency must be an integer of at least 1")
        if not isinstance(self.retries, int) or self.retries < 0:
            raise InputError("retries must be an integer of at least 0")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise InputError("timeout must be a number of seconds above 0")


class Connection:
    def __init__(self, url: str, settings: ConnectionSettings) -> None:
        address = _parse_url(url)
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.concurrency = settings.concurrency
        allow_open_files(self.concurrency + _OTHER_OPEN_FILES)
        self._timeout_seconds = settings.timeout
        self._retries = settings.retries
        self._client_options: dict[str, Any] = {
            "base_url": address,
            "headers": {"content-type": "application/json", **_authorization(settings.api_key)},
            "timeout": httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            # Loading the certificates is slow, so it is done once for all clients, and not at all for plain HTTP.
            "verify": address.scheme == "https" and httpx.create_ssl_context(),
            "trust_env": not is_loopback(address.host),  # A proxy's loopback is not ours.
            "transport": settings.transport,
        }
        self._loop: asyncio.AbstractEventLoop | None = None
        self._slots = asyncio.Semaphore(self.concurrency)
        self._idle: list[httpx.AsyncClient] = []
        # An address that has never answered, or has outlasted a request's retries, is not worth waiting for.
        self._seen_alive = False
        self._closed = False

    async def aclose(self) -> None:
        """Refuses further requests. Those in flight close their own connections as they end."""
        self._adopt_running_loop()
        self._closed = True
        while self._idle:
            await self._idle.pop().aclose()

    async def send(self, path: str, body: bytes | None, headers: Mapping[str, str] | None = None) -> httpx.Response:
        """The pool's whole answer, whatever its status. Without a body, the request is a GET."""
        async with self._exchange(path, body, headers) as response:
            await response.aread()
            return response

    async def fetch(self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> Any:
        """The JSON of a successful answer. It and each streamed event have the header WEIGHTS_VERSION as a key."""
        response = await self.send(path, body, headers)
        if not response.is_success:
            raise error_of(response)
        return self._decode(response.content) | _weights_version(response)

    @asynccontextmanager
    async def stream(self, path: str, body: bytes, headers: Mapping[str, str]) -> AsyncIterator[AsyncIterator[Any]]:
        """The JSON of each server-sent event of a successful answer."""
        async with self._exchange(path, body, headers) as response:
            if not response.is_success:
                await response.aread()
                raise error_of(response)
            yield self._events(response)

    async def _events(self, response: httpx.Response) -> AsyncIterator[Any]:
        done = False
        version = _weights_version(response)
        async with aclosing(EventSource(response).aiter_sse()) as events:
            async for event in events:
                if event.data == "[DONE]":
                    done = True
                elif event.data:
                    yield self._decode_chunk(event.data.encode()) | version
        if not done:
            raise RequestError(f"the stream from {self.url} ended before the reply did")

    def _decode_chunk(self, data: bytes) -> Any:
        chunk = self._decode(data)
        if "error" in chunk:
            raise RequestError(_error_message(data))
        return chunk

    def _decode(self, content: bytes) -> Any:
        try:
            return msgspec.json.decode(content, type=dict)
        except ValueError:
            raise RequestError(f"{self.url} did not answer with a JSON object: {content[:80]!r}") from None

    @asynccontextmanager
    async def _exchange(
        self, path: str, body: bytes | None, headers: Mapping[str, str] | None
    ) -> AsyncIterator[httpx.Response]:
        async with self._client() as client:
            request = client.build_request("GET" if body is None else "POST", path, content=body, headers=headers)
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    response = await self._send_until_accepted(client, request)
                    try:
                        yield response
                    finally:
                        await response.aclose()
            except TimeoutError:
                raise RequestTimeoutError(f"no complete reply within {self._timeout_seconds:g} s") from None
            except _NOT_CONNECTED as error:
                self._seen_alive = False
                raise UnreachableError(f"cannot connect to {self.url}: {_cause(error)}") from error
            except httpx.RequestError as error:
                raise RequestError(f"the connection to {self.url} broke: {_cause(error)}") from error

    async def _send_until_accepted(self, client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        backoff_seconds = _FIRST_BACKOFF_SECONDS
        for attempt in itertools.count():
            if self._closed:
                break
            retry_after_seconds = 0.0
            try:
                response = await client.send(request, stream=True)
            except httpx.TransportError as error:
                is_absent = isinstance(error, _NOT_CONNECTED) and not self._seen_alive
                if is_absent or attempt == self._retries:
                    raise
            else:
                self._seen_alive = True
                if not is_busy(response) or attempt == self._retries:
                    return response
                await response.aclose()
                retry_after = response.headers.get("retry-after", "")
                retry_after_seconds = float(retry_after) if retry_after.isdecimal() else 0.0
            await asyncio.sleep(retry_after_seconds + random.uniform(backoff_seconds / 2, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, _LONGEST_BACKOFF_SECONDS)
        raise RequestError("the pool was stopped")

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[httpx.AsyncClient]:
        self._adopt_running_loop()
        async with self._slots:
            client = self._idle.pop() if self._idle else httpx.AsyncClient(**self._client_options)
            try:
                yield client
            finally:
                if self._closed:
                    await client.aclose()
                else:
                    self._idle.append(client)

    def _adopt_running_loop(self) -> None:
        """Sockets belong to one loop, and a pool can outlive it: across `asyncio.run` calls, or a fork."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop = loop
            self._slots = asyncio.Semaphore(self.concurrency)
            self._idle = []


def _weights_version(response: httpx.Response) -> dict[str, str]:
    return {WEIGHTS_VERSION: response.headers[WEIGHTS_VERSION]} if WEIGHTS_VERSION in response.headers else {}


def is_busy(response: httpx.Response) -> bool:
    """Whether the same request may be served later. One that is larger than its tenant's limit never will be."""
    return response.status_code in _BUSY_STATUSES and response.headers.get("x-should-retry") != "false"


def error_of(response: httpx.Response) -> RequestError:
    """The error that an unsuccessful answer stands for."""
    status = response.status_code
    return RequestError(f"HTTP {status}: {_error_message(response.content) or response.reason_phrase}", status)


def _error_message(content: bytes) -> str:
    try:
        error = msgspec.json.decode(content)["error"]
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, KeyError, TypeError):
        return content[:200].decode(errors="replace").strip()


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__


def _parse_url(url: str) -> httpx.URL:
    """Also takes the address as OpenAI's clients want it, with `/v1` at the end."""
    text = url.strip().rstrip("/").removesuffix("/v1")
    if is_http_url(text):
        with suppress(httpx.InvalidURL):
            return httpx.URL(text)
    raise InputError("the pool's URL must look like http://HOST:PORT or https://HOST")


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or os.environ.get("BATON_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key must be one line of ASCII")
    return {"authorization": f"Bearer {key}"} if key else {}
