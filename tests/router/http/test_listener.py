import asyncio
import contextlib
import errno
import socket
import ssl

import pytest
import uvloop

from baton_router.http import listener
from baton_router.http.listener import Listener
from tests.router.harness import until
from tests.router.http.test_server import site

on_both_loops = pytest.mark.parametrize("run", [asyncio.run, uvloop.run])


class FullPort(socket.socket):
    attempts = 0

    def accept(self):
        self.attempts += 1
        raise OSError(errno.ENFILE, "Too many open files in system")


async def test_a_port_that_cannot_accept_is_left_alone_for_a_while(monkeypatch):
    monkeypatch.setattr(listener, "_PAUSE_SECONDS", 600)
    port = FullPort()
    port.bind(("127.0.0.1", 0))
    listening = Listener(port, None, asyncio.Protocol, lambda: True)
    with socket.create_connection(port.getsockname()):
        await until(lambda: port.attempts)
        for _ in range(100):
            await asyncio.sleep(0)
    await listening.close()
    assert port.attempts == 1


@on_both_loops
def test_a_handshake_that_fails_or_never_comes_gives_its_descriptor_back(run):
    async def connect(greeting):
        reader, writer = await asyncio.open_connection(*port.getsockname())
        writer.write(greeting)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.read()

    async def scenario():
        listening = Listener(port, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), asyncio.Protocol, lambda: True)
        await connect(b"GET / HTTP/1.1\r\n\r\n")
        await until(lambda: not listening.opening)
        silent = asyncio.create_task(connect(b""))
        await until(lambda: listening.opening)
        await asyncio.sleep(0.01)
        listening.drop_opening(0)
        await silent
        await listening.close()
        return listening.opening

    port = socket.create_server(("127.0.0.1", 0))
    assert not run(scenario())


@on_both_loops
def test_a_token_never_waits_for_nagles_algorithm(run):
    async def scenario():
        async with site() as s:
            (connection,) = await until(lambda: s.server.connections)
            return connection._transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    assert run(scenario())
