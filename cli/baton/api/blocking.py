"""The pool and queue for ordinary code.

Each method hands its async form to an event loop on another thread, and waits. So it works where a loop is already
running, as in a notebook; any thread may call it; and a queue's requests carry on between calls.
"""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

from baton.api.options import ChatOptions, Conversation, EmbedOptions, Prompt, SamplingOptions
from baton.api.pool import AsyncPool, Constructors, Target
from baton.api.queue import AsyncQueue
from baton.api.results import Embedding, Output
from baton.api.settings import UrlSettings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id, since a forked child has none of our threads


def _loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="baton", daemon=True).start()
        else:
            loop.close()
    return _loops[os.getpid()]


def _wait_for(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """On Ctrl-C, cancels the coroutine and waits while it aborts its requests or ends its processes."""
    loop = _loop()
    ended = threading.Event()
    task: asyncio.Task[_Result] | None = None

    def start() -> None:
        nonlocal task
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: ended.set())

    def cancel() -> None:
        if not (task and task.cancel()):
            ended.set()

    try:
        loop.call_soon_threadsafe(start)
        while not ended.wait(0.25):  # A signal that lands on another thread would not end an endless wait.
            pass
    except BaseException:
        loop.call_soon_threadsafe(cancel)
        ended.wait()
        raise
    assert task
    return task.result()


def _blocking(
    method: Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Result]],
) -> Callable[Concatenate[Any, _Arguments], _Result]:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> _Result:
        keywords = {name: _materialized(value) for name, value in kwargs.items()}
        return _wait_for(method(self._wrapped, *map(_materialized, args), **keywords))

    return call


def _materialized(value: Any) -> Any:
    """A generator must run on the caller's thread: on the loop's, one that calls the pool would wait for itself."""
    return list(value) if isinstance(value, Iterator) else value


class Queue:
    """Made by `Pool.queue`. Each id ends in exactly one output with `finished` set, even if it fails."""

    def __init__(self, queue: AsyncQueue) -> None:
        self._wrapped = queue

    submit = _blocking(AsyncQueue.submit)
    cancel = _blocking(AsyncQueue.cancel)
    collect = _blocking(AsyncQueue.collect)
    close = _blocking(AsyncQueue.close)

    @property
    def pending(self) -> int:
        """How many ids have a last output that is yet to be collected."""
        return self._wrapped.pending

    def __iter__(self) -> Iterator[Output]:
        """Outputs as they come, until no id is pending."""
        while True:
            output = _wait_for(self._next())
            if output is None:
                return
            yield output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _next(self) -> Output | None:
        return await anext(self._wrapped, None)


class Pool(Constructors):
    """A pool at a URL, or with `from_model` or `from_manifest`, one that runs on this machine."""

    def __init__(self, url: Target, **settings: Unpack[UrlSettings]) -> None:
        self._wrapped = AsyncPool(url, **settings)

    start = _blocking(AsyncPool.start)
    stop = _blocking(AsyncPool.stop)
    encode = _blocking(AsyncPool.encode)
    encode_chat = _blocking(AsyncPool.encode_chat)
    decode = _blocking(AsyncPool.decode)
    apply_chat_template = _blocking(AsyncPool.apply_chat_template)
    update_weights = _blocking(AsyncPool.update_weights)
    load_adapter = _blocking(AsyncPool.load_adapter)
    unload_adapter = _blocking(AsyncPool.unload_adapter)
    models = _blocking(AsyncPool.models)
    engine_version = _blocking(AsyncPool.engine_version)

    @property
    def url(self) -> str:
        """The router's address, for any other client."""
        return self._wrapped.url

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @overload
    def generate(self, prompts: Prompt, **options: Unpack[SamplingOptions]) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Unpack[SamplingOptions]) -> list[Output]: ...
    @functools.wraps(AsyncPool.generate, assigned=["__doc__"])
    def generate(self, prompts: Any, **options: Any) -> Any:
        return _wait_for(self._wrapped.generate(_materialized(prompts), **options))

    @overload
    def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Output: ...
    @overload
    def chat(self, messages: Iterable[Conversation], **options: Unpack[ChatOptions]) -> list[Output]: ...
    @functools.wraps(AsyncPool.chat, assigned=["__doc__"])
    def chat(self, messages: Any, **options: Any) -> Any:
        return _wait_for(self._wrapped.chat(_materialized(messages), **options))

    @overload
    def embed(self, prompts: Prompt, **options: Unpack[EmbedOptions]) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    def embed(self, prompts: Iterable[Prompt], **options: Unpack[EmbedOptions]) -> list[Embedding]: ...
    @functools.wraps(AsyncPool.embed, assigned=["__doc__"])
    def embed(self, prompts: Any, **options: Any) -> Any:
        return _wait_for(self._wrapped.embed(_materialized(prompts), **options))

    def queue(self, *, stream: bool = False) -> Queue:
        """A queue that takes requests at any time. With `stream`, its outputs are the pieces of each reply."""
        return Queue(self._wrapped.queue(stream=stream))
