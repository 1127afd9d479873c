"""Accepts connections while there is room for them. The event loop's own server would accept until nothing is left."""

import asyncio
import socket
import ssl
from collections.abc import Callable

_BACKLOG = 4096
_ACCEPTS_PER_TURN = 64
_PAUSE_SECONDS = 0.02


class Listener:
    """`make_room` is asked before each connection. While it says False, new ones wait in the system's backlog."""

    def __init__(
        self,
        port: socket.socket,
        tls: ssl.SSLContext | None,
        protocol: Callable[[], asyncio.Protocol],
        make_room: Callable[[], bool],
    ) -> None:
        self.opening: dict[asyncio.Task[object], float] = {}  # since when; with TLS, until the handshake ends
        self._port = port
        self._tls = tls
        self._protocol = protocol
        self._make_room = make_room
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        port.setblocking(False)
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        port.listen(_BACKLOG)
        self._resume()

    def drop_opening(self, seconds: float) -> None:
        """Give up on the handshakes that have taken this long."""
        limit = self._loop.time() - seconds
        for task, since in self.opening.items():
            if since < limit:
                task.cancel()

    async def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._port)
        self._port.close()
        await asyncio.sleep(0)  # a task that is cancelled before it starts would leave its socket open
        for task in self.opening:
            task.cancel()
        await asyncio.gather(*self.opening, return_exceptions=True)

    def _resume(self) -> None:
        self._loop.add_reader(self._port, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if not self._make_room():
                self._wait()
                return
            try:
                client, _ = self._port.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the system is short of something, and the port stays readable
                self._wait()
                return
            task = self._loop.create_task(self._open(client))
            self.opening[task] = self._loop.time()
            task.add_done_callback(self.opening.pop)

    def _wait(self) -> None:
        self._loop.remove_reader(self._port)
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._resume)

    async def _open(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, client, ssl=self._tls)
        except OSError:  # the client has left, or does not speak TLS
            client.close()
