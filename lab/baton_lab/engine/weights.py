"""The weights and adapters of a simulated server, and vLLM's routes for changing them (docs/vllm.md, section 14).

It has the real ones' traps: a reload leaves the cache as it is, and one that fails leaves the engine looking healthy.
"""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton_core.pool.weights import BASE_VERSION
from baton_core.vllm import weights as paths
from baton_lab.engine.rank import Rank
from baton_lab.engine.requests import ApiError
from baton_lab.engine.settings import Faults, Settings

_POLL_SECONDS = 0.01
_NO_SUCH_PATH = "Repo id must be in the form 'repo_name' or 'namespace/repo_name': '<path>'."


class Weights:
    def __init__(self, settings: Settings, faults: Faults, ranks: Sequence[Rank], abort: Callable[[], None]) -> None:
        self.checkpoint = ""  # its path, unless the weights are the model's own
        self.adapters = dict.fromkeys(settings.adapters, "")  # the path of each that was loaded at run time
        self.are_broken = False  # so that the next request kills the engine
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self._version = BASE_VERSION
        self._settings = settings
        self._faults = faults
        self._ranks = ranks
        self._abort = abort

    def adapter_for(self, model: str) -> str:
        """Its name and path, or nothing for the model itself."""
        return model + self.adapters[model] if model in self.adapters else ""

    def routes(self) -> list[Route]:
        found = []
        if self._settings.dev_mode:
            found += [
                Route("/pause", self._pause, methods=["POST"]),
                Route(paths.RESUME, self._resume, methods=["POST"]),
                Route(paths.IS_PAUSED, self._is_paused),
                Route(paths.COLLECTIVE_RPC, self._reload, methods=["POST"]),
                Route(paths.SET_VERSION, self._set_version, methods=["POST"]),
                Route(paths.WEIGHT_INFO, self._info),
            ]
        if self._settings.runtime_adapters:
            found += [
                Route(paths.ADAPTERS, self._load_adapter, methods=["POST"]),
                Route(f"{paths.ADAPTERS}/{{name}}", self._unload_adapter, methods=["DELETE"]),
            ]
        return found

    async def _pause(self, request: Request) -> Response:
        mode = request.query_params.get("mode", "abort")
        self.unpaused.clear()
        if mode == "abort":
            self._abort()
        while self._has_work(including_requests=mode == "wait"):
            await asyncio.sleep(_POLL_SECONDS)
        for rank in self._ranks:
            rank.stop_clock("pause")
            if request.query_params.get("clear_cache") != "false":
                rank.clear_caches()
        return JSONResponse({"status": "paused"})

    def _has_work(self, *, including_requests: bool) -> bool:
        for rank in self._ranks:
            rank.step()
        models = [rank.model for rank in self._ranks if not rank.stopped]
        return any(model.leases or (including_requests and (model.running or model.waiting)) for model in models)

    async def _resume(self, request: Request) -> Response:
        for rank in self._ranks:
            rank.start_clock("pause")
        self.unpaused.set()
        return JSONResponse({"status": "resumed"})

    async def _is_paused(self, request: Request) -> Response:
        while self._faults.busy_core:
            await asyncio.sleep(_POLL_SECONDS)
        return JSONResponse({"is_paused": not self.unpaused.is_set()})

    async def _reload(self, request: Request) -> Response:
        path = _field(request, "kwargs", "weights_path")
        if _field(request, "method") != "reload_weights":
            raise ApiError(500, "The simulated engine's only method is reload_weights.")
        self.are_broken = path != self._settings.source and _is_missing(path)
        if self.are_broken:
            raise ApiError(500, f"Call to collective_rpc method failed: {_NO_SUCH_PATH}")
        self.checkpoint = "" if path == self._settings.source else path
        return JSONResponse({"results": [None]})

    async def _set_version(self, request: Request) -> Response:
        self._version = _field(request, "new_version")
        return JSONResponse({"success": True, "new_version": self._version})

    async def _info(self, request: Request) -> Response:
        return JSONResponse({"weight_version": self._version})

    async def _load_adapter(self, request: Request) -> Response:
        name = _field(request, "name")
        path = _field(request, "src")
        if name in self.adapters:
            raise ApiError(400, f"The lora adapter '{name}' has already been loaded.")
        if _is_missing(path):
            raise ApiError(404, f"Loading lora {name} failed: No adapter found for <path>")
        self.adapters[name] = path
        return Response(f"Adapter {name} registered")

    async def _unload_adapter(self, request: Request) -> Response:
        name = request.path_params["name"]
        if self.adapters.pop(name, None) is None:
            raise ApiError(404, f"The lora adapter '{name}' cannot be found.")
        return Response(f"Adapter {name} unregistered")


def _is_missing(path: str) -> bool:
    """A path that is not absolute is taken for a repository's name. No file is read."""
    return path.startswith("/") and not Path(path).is_dir()


def _field(request: Request, *keys: str) -> str:
    try:
        value: Any = msgspec.json.decode(request.state.data)
        for key in keys:
            value = value[key]
        return msgspec.convert(value, str)
    except (ValueError, KeyError, TypeError):
        raise ApiError(400, f"The body needs the text {'.'.join(keys)}.") from None
