"""A pool with no room, so that requests wait in the router."""

import asyncio
import contextlib

import pytest

from baton_core.vllm.request import COMPLETIONS
from baton_router.proxy.decode import DecodeStep
from tests.router.harness import paced

MODEL_LENGTH = 4000
SMALL_ENGINE = paced(0.001, kv_tokens=MODEL_LENGTH)


@contextlib.asynccontextmanager
async def kept_full(pool):
    """A request takes nearly all of the decode engine's KV cache, and the router does not see it end."""

    async def relay_later(step, attempt):
        placed.set()
        await released.wait()
        return await relay(step, attempt)

    placed = asyncio.Event()
    released = asyncio.Event()
    relay = DecodeStep.relay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DecodeStep, "relay", relay_later)
        stream = asyncio.create_task(pool.stream(COMPLETIONS, {"prompt": [7] * (MODEL_LENGTH - 150), "max_tokens": 2}))
        await placed.wait()
    try:
        yield
    finally:
        released.set()
    assert (await stream).done
