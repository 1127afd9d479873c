import pytest

from baton_lab.timing import steady_profile
from tests.lab.engine.contract import Contract, Engines


class TestSimulatedEngine(Contract):
    @pytest.fixture
    async def engines(self, start):
        clients = [await start(role, profile=steady_profile(0.004)) for role in ("prefill", "decode", "decode")]
        yield Engines(*clients)
        assert [client.server.misuses for client in clients] == [[], [], []]
