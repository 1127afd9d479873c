"""Loads weights and adapters into engines (docs/vllm.md, section 14).

A load can take minutes, so each is a task of its own. It may be cut off anywhere, and made again from its start.
"""

import asyncio
import contextlib
from collections.abc import Collection
from urllib.parse import quote

import httpx

from baton_core.pool.weights import Assignment
from baton_core.vllm import weights as vllm
from baton_core.vllm.request import error_message, lacks_route
from baton_operator.decide.assignments import Engine
from baton_operator.observe.loads import Load, Loads

PAUSE_SECONDS = 180.0  # an idle engine waits for no more than its leases, or a load that was cut off
_CONNECT_SECONDS = 5.0
_HEALTH_SECONDS = 10.0
_NO_SUCH_DIRECTORY = "Repo id must"  # vLLM takes a path that it cannot find for a repository


class _RefusedError(Exception):
    """An engine answered a step with an error."""


class _StuckError(Exception):
    """An engine did not pause."""


class Loader:
    def __init__(self, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self._transport = transport
        self._loads: dict[tuple[str, int], Load] = {}
        self._tasks: dict[tuple[str, int], asyncio.Task[None]] = {}

    @property
    def loads(self) -> Loads:
        return dict(self._loads)

    def start(self, engine: Engine, own_path: str | None, timeout_seconds: float) -> None:
        """`own_path` has the model's own weights."""
        key = (engine.process, engine.assignment.serial)
        self._loads[key] = Load(is_running=True, obstacle=self._loads.get(key, Load()).obstacle)

        async def run() -> None:
            self._loads[key] = await self._load(engine, own_path, timeout_seconds)

        self._tasks[key] = asyncio.create_task(run())

    def keep_only(self, engines: Collection[Engine]) -> None:
        """Forgets the loads of other processes, and of earlier assignments."""
        kept = {(engine.process, engine.assignment.serial) for engine in engines}
        for key in self._tasks.keys() - kept:
            self._tasks.pop(key).cancel()
            del self._loads[key]

    async def _load(self, engine: Engine, own_path: str | None, timeout_seconds: float) -> Load:
        timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
        # Plain HTTP only: `verify` is off because loading certificates would cost more than the request.
        client = httpx.AsyncClient(
            base_url=engine.url, timeout=timeout, verify=False, trust_env=False, transport=self._transport
        )
        async with client:
            try:
                await _pause(client)
                async with asyncio.timeout(timeout_seconds):
                    await _make_change(client, engine.assignment, own_path)
            except _RefusedError as error:
                return Load(failure=str(error)) if await _is_healthy(client) else Load(obstacle="died while it loaded")
            except _StuckError:
                return Load(is_stuck=True)
            except TimeoutError:
                return Load(failure="did not finish loading within spec.engine.startupTimeout")
            except httpx.HTTPError as error:
                return Load(obstacle=f"does not answer ({type(error).__name__})")
        return Load()


async def _pause(client: httpx.AsyncClient) -> None:
    try:
        async with asyncio.timeout(PAUSE_SECONDS):
            _check(await client.post(vllm.PAUSE), "could not pause and clear its caches")
    except TimeoutError:
        raise _StuckError from None


async def _make_change(client: httpx.AsyncClient, assignment: Assignment, own_path: str | None) -> None:
    """After a failure the engine stays paused, since a request would kill one whose weights are half loaded."""
    weights = assignment.weights
    change = assignment.change
    assert change
    if change.reloads:
        path = weights.checkpoint.path if weights.checkpoint else own_path
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        _check(await client.post(vllm.COLLECTIVE_RPC, json=call), f"could not load version {weights.version} at {path}")
        _check(await client.post(vllm.SET_VERSION, json={"new_version": weights.version}), "could not set its version")
    for name in change.adapters:
        unloaded = await client.delete(f"{vllm.ADAPTERS}/{quote(name, safe='')}")
        if unloaded.status_code != httpx.codes.NOT_FOUND:
            _check(unloaded, f"could not unload the adapter {name}")
        path = weights.adapter_path(name)
        if path:
            loaded = await client.post(vllm.ADAPTERS, json={"name": name, "src": path})
            _check(loaded, f"could not load the adapter {name} at {path}")
    _check(await client.post(vllm.RESUME), "could not resume")


def _check(response: httpx.Response, step: str) -> None:
    if response.is_success:
        return
    cause = " ".join(error_message(response.content).split()).rstrip(".")
    if lacks_route(response.status_code, response.content):
        cause = f"its vLLM does not serve {response.url.path}"
    elif _NO_SUCH_DIRECTORY in cause:
        cause = "it has no such directory"
    raise _RefusedError(f"{step}: {cause}")


async def _is_healthy(client: httpx.AsyncClient) -> bool:
    """vLLM's API server outlives its engine for a moment, and answers every call with an error."""
    with contextlib.suppress(httpx.HTTPError):
        return (await client.get("/health", timeout=_HEALTH_SECONDS)).is_success
    return False
