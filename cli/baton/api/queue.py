"""Requests that are submitted at any time and collected as they come."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self, Unpack

from baton.api.calls import RequestTemplate, is_conversation, text_or_list
from baton.api.connection import Connection
from baton.api.errors import RequestError
from baton.api.options import ChatOptions, Conversation, Prompt
from baton.api.results import Completion, Output, read_output, read_usage
from baton_core.errors import BatonError, InputError


class AsyncQueue:
    """Made by `AsyncPool.queue`. Each id ends in exactly one output with `finished` set, even if it fails."""

    def __init__(self, connection: Connection, *, stream: bool) -> None:
        self._connection = connection
        self._stream = stream
        self._tasks: dict[str, asyncio.Task[Output]] = {}
        self._outputs: deque[Output] = deque()
        self._arrived = asyncio.Event()

    @property
    def pending(self) -> int:
        """How many ids have a last output that is yet to be collected."""
        return len(self._tasks)

    async def submit(self, id: str, prompt: Prompt | Conversation, **options: Unpack[ChatOptions]) -> None:
        """Starts a prompt or a conversation, and returns at once. The id must not be pending."""
        if id in self._tasks:
            raise InputError(f"the id {id!r} is already in the queue")
        item = text_or_list(prompt)
        template = RequestTemplate.chat(options) if is_conversation(item) else RequestTemplate.generate(options)
        if self._stream:
            body = template.body(item, stream=True, stream_options={"include_usage": True})
            task = asyncio.create_task(self._streamed(id, template, body))
        else:
            task = asyncio.create_task(self._whole(id, template, template.body(item)))
        self._tasks[id] = task
        task.add_done_callback(partial(self._finish, id))

    async def cancel(self, id: str) -> bool:
        """Aborts a request, whose last output then has the finish reason `abort`. False if it had already ended."""
        task = self._tasks.get(id)
        if task is None or not task.cancel():
            return False
        await asyncio.wait([task])
        return True

    async def collect(self, timeout: float | None = None) -> list[Output]:
        """The outputs that have come. If there is none but one is due, waits for it, up to `timeout` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._wait()
        return [self._take() for _ in range(len(self._outputs))]

    async def close(self) -> None:
        """Cancels every request."""
        cancelled = [task for task in self._tasks.values() if task.cancel()]
        await asyncio.gather(*cancelled, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __aiter__(self) -> AsyncIterator[Output]:
        """Outputs as they come, until no id is pending."""
        return self

    async def __anext__(self) -> Output:
        await self._wait()
        if not self._outputs:
            raise StopAsyncIteration
        return self._take()

    async def _whole(self, id: str, template: RequestTemplate, body: bytes) -> Output:
        return read_output(id, await self._connection.fetch(template.path, body, template.headers))

    async def _streamed(self, id: str, template: RequestTemplate, body: bytes) -> Output:
        """Passes on each piece but the last, which waits for the usage that follows it."""
        unfinished_samples = template.fields.get("n") or 1
        last = None
        async with self._connection.stream(template.path, body, template.headers) as chunks:
            async for chunk in chunks:
                if chunk.get("choices"):
                    piece = read_output(id, chunk, finished=False)
                    ended = [sample for sample in piece.completions if sample.finish_reason is not None]
                    unfinished_samples -= len(ended)
                    if unfinished_samples:
                        self._put(piece)
                    else:
                        last = piece
                elif last:
                    last = replace(last, usage=read_usage(chunk))
        if last is None:
            raise RequestError("the stream ended with no finish reason")
        return replace(last, finished=True)

    def _finish(self, id: str, task: asyncio.Task[Output]) -> None:
        if task.cancelled():
            self._put(Output(id, completions=[Completion(finish_reason="abort")]))
            return
        error = task.exception()
        if error is None:
            self._put(task.result())
        elif isinstance(error, BatonError):
            self._put(Output(id, error=error))
        else:
            self._put(Output(id, error=RequestError(repr(error))))

    def _put(self, output: Output) -> None:
        self._outputs.append(output)
        self._arrived.set()

    def _take(self) -> Output:
        output = self._outputs.popleft()
        if output.finished:
            del self._tasks[output.id]
        return output

    async def _wait(self) -> None:
        while self._tasks and not self._outputs:
            self._arrived.clear()
            await self._arrived.wait()
