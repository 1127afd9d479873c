"""uvicorn's HTTP connection, with the faults that ASGI cannot express: a reset, and a reply cut at a chosen byte."""

import asyncio
import socket
import struct
from typing import Any, cast

import uvicorn
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

_NEVER_SECONDS = 365 * 24 * 3600  # uvicorn's keep-alive timeout cannot be switched off


def uvicorn_config(app: ASGIApp, keep_alive_seconds: float | None) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=cast(int, keep_alive_seconds or _NEVER_SECONDS),
    )


class Connection(HttpToolsProtocol):
    """The app finds it in `request.state.connection`. As in vLLM, a request is cancelled if its client leaves."""

    def __init__(self, config: uvicorn.Config, server_state: ServerState) -> None:
        super().__init__(config, server_state, app_state={"connection": self})
        self.app = self._answer
        self._request_task: asyncio.Task[None] | None = None

    def cut_after(self, byte_count: int) -> None:
        """Close the connection once this much of the present reply has been sent."""
        self._cuttable.bytes_until_cut = byte_count

    def reset(self) -> None:
        """End the connection as the kernel does for a process that has been killed."""
        if not self.transport.is_closing():
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._cuttable = _CuttableTransport(transport)
        super().connection_made(cast(asyncio.Transport, self._cuttable))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._request_task:
            self._request_task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request_task = asyncio.current_task()
        try:
            await self.config.loaded_app(scope, receive, send)
        except (asyncio.CancelledError, ClientDisconnect, ConnectionAbortedError):
            self.transport.close()
        finally:
            self._request_task = None
            self._cuttable.bytes_until_cut = None
        if self.transport.is_closing():
            self.cycle.disconnected = True  # or uvicorn would log the unfinished reply as the app's mistake


class _CuttableTransport:
    def __init__(self, transport: asyncio.Transport) -> None:
        self.bytes_until_cut: int | None = None
        self._transport = transport

    def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        if self.bytes_until_cut is None:
            self._transport.write(data)
            return
        self._transport.write(data[: self.bytes_until_cut])
        self.bytes_until_cut -= len(data)
        if self.bytes_until_cut <= 0:
            self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
