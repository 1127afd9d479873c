"""The ports of a simulated server, which outlast each of its lives."""

import asyncio
import socket


class Port:
    """A port to listen on. With the number 0 the kernel picks one, which then stays reserved until `release`.

    Otherwise the kernel could give a killed engine's port to another process, which would answer in its place. The
    reservation is a socket that is bound but does not listen, so connections are refused. Linux lets a listener bind
    beside it, as both have SO_REUSEADDR, but never picks its port for a `bind` or a `connect`.
    """

    def __init__(self, host: str, number: int) -> None:
        self.host = host
        self.number = number
        self._reservation: socket.socket | None = None

    def reserve(self) -> None:
        if self.number:
            return
        self._reservation = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((self.host, 0))
        self.number = self._reservation.getsockname()[1]

    def release(self) -> None:
        if self._reservation:
            self._reservation.close()


async def stop_listening(listener: asyncio.Server) -> None:
    """Closing at once would leak a connection that asyncio has accepted but not yet handed to its protocol."""
    for listening in listener.sockets:
        asyncio.get_running_loop().remove_reader(listening.fileno())
    for _ in range(3):
        await asyncio.sleep(0)
    listener.close()
