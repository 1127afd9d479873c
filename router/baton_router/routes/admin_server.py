"""Runs the admin routes on uvicorn, inside the router's own event loop."""

import contextlib
import socket
from collections.abc import AsyncIterator

import uvicorn
from starlette.types import ASGIApp

from baton_router.background import BackgroundTask
from baton_router.http.server import KEEP_ALIVE_SECONDS

_SHUTDOWN_SECONDS = 2  # for a request that is still arriving


@contextlib.asynccontextmanager
async def serve_admin(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    """It takes the steps of `Server.serve` one by one, since that would take over the signals and cannot restart."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=int(KEEP_ALIVE_SECONDS),
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    main_loop = BackgroundTask("the admin server", server.main_loop)
    try:
        yield
    finally:
        await main_loop.close()
        await server.shutdown([listener])
