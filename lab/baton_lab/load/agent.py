"""The load generator as a small server, which a sweep runs in a pod beside the pool.

Load sent from a workstation would pass through its network and the API server, and their delays would be measured too.
The agent loads only the endpoint that it was started with, and obeys only the holder of one token.
"""

import asyncio
import hashlib
import hmac
import os
import sys

import msgspec
import uvloop
from aiohttp import web

from baton_lab.load.generator import run_load
from baton_lab.load.target import Target
from baton_lab.results import Record, Run
from baton_lab.workloads import Request

PORT = 8080
KEYS_VARIABLE = "BATON_LOAD_API_KEYS"
_MAX_BODY_BYTES = 1024**3


class Order(msgspec.Struct):
    """The first order with a new number starts a run. Any order is answered with that run's state."""

    token: str
    number: int
    requests: list[Request] = []


class State(msgspec.Struct):
    finished: int = 0
    failed: int = 0
    run: Run | None = None


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def first_key(text: str) -> str | None:
    """Of the keys that the router reads from the same Secret, one to a line."""
    lines = (line.strip() for line in text.removeprefix("\ufeff").splitlines())
    return next((line for line in lines if line and not line.startswith("#")), None)


class Agent:
    def __init__(self, target: Target, expected_hash: str) -> None:
        self._target, self._expected_hash = target, expected_hash
        self._number = 0
        self._state = State()
        self._task: asyncio.Task[Run] | None = None

    def application(self) -> web.Application:
        application = web.Application(client_max_size=_MAX_BODY_BYTES)
        application.router.add_post("/", self._obey)
        return application

    async def _obey(self, request: web.Request) -> web.Response:
        try:
            order = msgspec.json.decode(await request.read(), type=Order)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=f"the pool's image may be another version of Baton: {error}") from None
        if not hmac.compare_digest(token_hash(order.token), self._expected_hash):
            raise web.HTTPForbidden
        if order.number != self._number or not self._task:
            self._number, self._state = order.number, State()
            self._task = asyncio.create_task(run_load(self._target, order.requests, on_record=self._count))
        if self._task.done():
            self._state.run = self._task.result()
        return web.Response(body=msgspec.json.encode(self._state), content_type="application/json")

    def _count(self, record: Record) -> None:
        self._state.finished += 1
        self._state.failed += not record.ok


if __name__ == "__main__":
    url, model, expected_hash = sys.argv[1:]
    key = first_key(os.environ.get(KEYS_VARIABLE, ""))
    # A pool's certificate is for its public name, not for the Service that a sweep makes up.
    agent = Agent(Target(url, model, api_key=key, verify_tls=False), expected_hash)
    web.run_app(agent.application(), port=PORT, access_log=None, loop=uvloop.new_event_loop())
