"""A router from start to stop."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from baton_core.errors import BatonError, InputError
from baton_core.open_files import allow_open_files
from baton_core.pool.names import ADMIN_PORT, ROUTER_PORT
from baton_core.pool.routing import RouterSettings
from baton_router.config import Config
from baton_router.http.server import KEEP_ALIVE_SECONDS
from baton_router.proxy.queue import Dispatcher
from baton_router.routes.admin import admin_app
from baton_router.routes.api import Front
from baton_router.routes.keys import Keys
from baton_router.telemetry.logs import log_to_stderr

log = logging.getLogger(__name__)

RELOAD_SECONDS = 1.0
_FIRST_POLL_SECONDS = 2.0
_LINGER_SECONDS = 0.5
_FIXED = ("host", "port", "admin_port", "pool", "pod", "tls_cert_file", "tls_key_file", "otlp_endpoint")


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the two ports stop in an order of their own


class Router:
    """`load` is called every second, and a change takes effect when it has been read twice."""

    def __init__(self, load: Callable[[], Config]) -> None:
        self._load = load
        self._config = load()
        self.dispatcher = Dispatcher(self._config.settings)
        self.front = Front(self.dispatcher)
        self._tls: ssl.SSLContext | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Leaving the block turns the router unready, and waits for the requests that it has."""
        settings, fleet = self._config.settings, self.dispatcher.fleet
        async with contextlib.AsyncExitStack() as stack:
            self._load_certificate(settings)
            admin_port = settings.admin_port or (settings.port + ADMIN_PORT - ROUTER_PORT) % 65536
            client = stack.enter_context(_listen(settings, settings.port, "--port"))
            admin = stack.enter_context(_listen(settings, admin_port, "--admin-port"))
            stack.push_async_callback(self.dispatcher.close)
            self._apply(self._config)
            chores = [asyncio.create_task(chore) for chore in (self.dispatcher.run(), self._reload(), self._discover())]
            stack.push_async_callback(_cancel, chores)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_POLL_SECONDS):
                    while not fleet.synced and not chores[-1].done():
                        await asyncio.sleep(0.01)
            if chores[-1].done():
                chores[-1].result()
            await stack.enter_async_context(_serve_admin(admin_app(self.dispatcher, self.front), admin))
            await stack.enter_async_context(self.front.listener.serving(client, self._tls))
            log.info("serving on port %d, with the admin routes on port %d", settings.port, admin_port)
            yield
            self.front.listener.stopping = True
            if unfinished := set(self.front.requests):
                log.info("finishing %d requests", len(unfinished))
                while unfinished := unfinished & self.front.requests:
                    await asyncio.sleep(0.02)
                await asyncio.sleep(_LINGER_SECONDS)  # for a request that follows on the same connection

    async def _discover(self) -> None:
        settings = self._config.settings
        if settings.pool:
            from baton_router.endpoints.discovery import watch_pool

            await watch_pool(settings.pool, self.dispatcher.fleet.replace, settings.pod)

    async def _reload(self) -> None:
        problem, config = None, self._config
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                previous, config = config, self._load()
                self._load_certificate(self._config.settings)
            except BatonError as error:
                if problem != (problem := str(error)):
                    log.error("keeping the settings as they were: %s", problem)
                continue
            problem = None
            # A file that is caught half written may be valid, and lack its engines or its keys.
            if config == previous != self._config:
                old, new = self._config.settings, config.settings
                if fixed := [name for name in _FIXED if getattr(old, name) != getattr(new, name)]:
                    log.warning("a change to %s takes effect when the router restarts", ", ".join(fixed))
                self._apply(config)
                log.info("reloaded the settings")

    def _apply(self, config: Config) -> None:
        self._config = config
        logging.getLogger("baton_router").setLevel(config.settings.log_level.upper())
        self.dispatcher.configure(config.settings)
        self.front.keys = Keys(config.client_keys)
        fleet = self.dispatcher.fleet
        fleet.authorization = b"authorization: Bearer %b\r\n" % config.engine_key if config.engine_key else b""
        if not config.settings.pool:
            fleet.replace(config.servers)

    def _load_certificate(self, settings: RouterSettings) -> None:
        """Loading into the same context again gives new connections a renewed certificate."""
        if not (settings.tls_cert_file and settings.tls_key_file):
            return
        try:
            # A failed load spoils a context, so a spare one tries first.
            spare = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            spare.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
            self._tls = self._tls or spare
            self._tls.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
        except OSError as error:
            raise InputError(f"tlsCertFile and tlsKeyFile: cannot load the certificate: {error}") from None


async def run(load: Callable[[], Config]) -> None:
    """Serve until SIGTERM or Ctrl-C. A second Ctrl-C does not wait for streams."""
    log_to_stderr()
    allow_open_files(2**20)  # each stream takes two
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with Router(load).serving():
        gc.freeze()  # or each full collection walks every imported module, and all streams wait
        await stop.wait()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _listen(settings: RouterSettings, port: int, flag: str) -> socket.socket:
    everywhere = not settings.host and bool(settings.pool)
    host = settings.host or ("" if everywhere else "127.0.0.1")
    try:
        if everywhere and socket.has_dualstack_ipv6():
            return socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BatonError(f"cannot listen on port {port}: {error.strerror}. Choose another with {flag}.") from None


@contextlib.asynccontextmanager
async def _serve_admin(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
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
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        while not (server.started or task.done()):
            await asyncio.sleep(0)
        yield
    finally:
        server.should_exit = True
        await task


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
