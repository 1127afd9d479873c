import pytest

from tests.lab.engine.contract import Client, Contract, Engines


class TestRealEngine(Contract):
    @pytest.fixture
    async def engines(self, pool):
        clients = [Client(pool.engines[name].url, pool.model) for name in ("prefill-0", "decode-0", "decode-1")]
        yield Engines(*clients)
        for client in clients:
            await client.http.aclose()
