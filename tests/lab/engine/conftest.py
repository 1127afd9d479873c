import contextlib

import pytest

from baton_lab.engine.server import SimulatedServer
from tests.lab.engine.contract import Client


@pytest.fixture
async def start():
    """Starts a simulated server, and returns a client whose `server` it is."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(role, **settings):
            server = await stack.enter_async_context(SimulatedServer(role, **settings))
            client = Client(server.url, "sim")
            client.server = server
            await stack.enter_async_context(client.http)
            return client

        yield start
