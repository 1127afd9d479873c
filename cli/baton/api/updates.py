"""Changes a pool's weights and adapters by changing its spec, and waits. Imported on demand, as it needs pydantic."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from baton_core.documents import parse
from baton_core.errors import BatonError, InputError
from baton_core.pool.spec import InferencePool, PoolSpec
from baton_core.pool.weights import Weights
from baton_operator.report.weights import FAILED

if TYPE_CHECKING:
    from baton.runner import Runner

_POLL_SECONDS = 0.1
_REVERT_SECONDS = 60.0
_ANY_NAME = "baton-checks-this-spec"

ModelFields = dict[str, Any]  # of `spec.model`, as a manifest has them


class State(NamedTuple):
    spec: PoolSpec
    is_loaded: bool = False  # every engine that serves has the weights of that spec
    reason: str = ""  # of the condition WeightsLoaded, if it is about that spec
    message: str = ""
    last_good: Weights | None = None


class Control(Protocol):
    """The spec and status of one pool. Its router has no part in this, so no client's key can reach it."""

    async def read(self) -> State: ...

    async def write(self, spec: PoolSpec) -> bool:
        """False if someone else has changed the pool since it was last read."""

    def locate(self, path: str) -> str:
        """A directory, as the engines are to name it."""


Edit = Callable[[State, Control], ModelFields]


class RunnerControl:
    def __init__(self, runner: "Runner") -> None:
        self._runner = runner

    async def read(self) -> State:
        self._runner.refuse_if_stopped("its weights were changed")
        updater = self._runner.updater
        if updater is None:
            raise InputError("the pool is not updatable: give from_model updatable=True, or set spec.model.updatable")
        verdict = updater.verdict
        return State(updater.spec, *verdict, updater.last_good) if verdict else State(updater.spec)

    async def write(self, spec: PoolSpec) -> bool:
        assert self._runner.updater
        self._runner.updater.change(spec)
        return True

    def locate(self, path: str) -> str:
        return str(Path(path).resolve())


@contextlib.asynccontextmanager
async def control_of(runner: "Runner") -> AsyncIterator[Control]:
    yield RunnerControl(runner)


def with_checkpoint(path: str | Path, version: str | int) -> Edit:
    return lambda _, control: {"checkpoint": {"path": control.locate(str(path)), "version": str(version)}}


def with_adapter(name: str, path: str | Path) -> Edit:
    def edit(state: State, control: Control) -> ModelFields:
        is_repository = isinstance(path, str) and not Path(path).exists()
        located = path if is_repository else control.locate(str(path))
        if state.is_loaded and state.spec.model.wanted_weights.adapter_path(name) == located:
            raise InputError(f"the adapter {name} is already loaded from {located}: save each version in its own place")
        return {"adapters": [*_other_adapters(state, name), {"name": name, "path": located}]}

    return edit


def without_adapter(name: str) -> Edit:
    def edit(state: State, _: Control) -> ModelFields:
        others = _other_adapters(state, name)
        if state.is_loaded and len(others) == len(state.spec.model.adapters):
            names = ", ".join(adapter["name"] for adapter in others) or "none"
            raise InputError(f"the pool has no adapter {name!r}. It has {names}")
        return {"adapters": others}

    return edit


def _other_adapters(state: State, name: str) -> list[dict[str, str]]:
    return [adapter.model_dump() for adapter in state.spec.model.adapters if adapter.name != name]


async def apply(control: Control, edit: Edit, timeout_seconds: float | None) -> None:
    """After a failure the spec goes back to the last good weights, or later changes would try the bad ones again."""
    before, wanted = await _write(control, edit)
    state = State(wanted)
    try:
        async with asyncio.timeout(timeout_seconds):
            while not (state.is_loaded or state.reason == FAILED):
                await asyncio.sleep(_POLL_SECONDS)
                state = await control.read()
                if not _has_same_weights(state.spec, wanted):
                    raise BatonError("someone else changed the pool's weights or adapters before this change was done")
    except TimeoutError:
        progress = state.message or "the operator has not taken it up"
        raise BatonError(f"the change was not done within {timeout_seconds:g} s, and goes on: {progress}") from None
    if state.reason == FAILED:
        earlier = (state.last_good or before.model.wanted_weights).model_dump(mode="json")
        try:
            async with asyncio.timeout(_REVERT_SECONDS):
                await _write(control, lambda now, _: earlier if _has_same_weights(now.spec, wanted) else {})
        except TimeoutError:
            raise BatonError(f"{state.message}. The spec could not be changed back") from None
        raise BatonError(state.message)


async def _write(control: Control, edit: Edit) -> tuple[PoolSpec, PoolSpec]:
    """Returns the spec as it was, and as it now is."""
    while True:
        state = await control.read()
        written = state.spec.model_dump(mode="json", exclude_defaults=True)
        written["model"] |= edit(state, control)
        spec = parse(InferencePool, {"metadata": {"name": _ANY_NAME}, "spec": written}, "the change").spec
        if await control.write(spec):
            return state.spec, spec


def _has_same_weights(one: PoolSpec, other: PoolSpec) -> bool:
    return one.model.wanted_weights == other.model.wanted_weights
