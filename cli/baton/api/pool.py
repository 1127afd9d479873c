"""The pool for async code. All the logic is here, and `baton.api.blocking` calls it."""

import asyncio
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from baton.api.calls import RequestTemplate, is_conversation, is_prompt, template_fields, text_or_list, to_json
from baton.api.connection import Connection, ConnectionSettings
from baton.api.options import (
    ChatOptions,
    Conversation,
    EmbedOptions,
    Prompt,
    SamplingOptions,
    TemplateOptions,
    check_names,
)
from baton.api.queue import AsyncQueue
from baton.api.results import Embedding, Output, read_embedding, read_output
from baton.api.settings import LocalSettings, ModelSettings, PoolSettings, UrlSettings
from baton.api.workers import run_concurrently
from baton_core.errors import BatonError, InputError

if TYPE_CHECKING:
    from baton.api.updates import Edit
    from baton.runner import Runner

_Result = TypeVar("_Result", Output, Embedding)
Target = str | Callable[[], "Runner"]


class Constructors(ABC):
    """The ways to get a pool, which the blocking and async forms share."""

    @abstractmethod
    def __init__(self, url: Target, **settings: Unpack[UrlSettings]) -> None: ...

    @classmethod
    def from_model(cls, model: str | Path, **settings: Unpack[ModelSettings]) -> Self:
        """A pool of this model on this machine. With `prefill=0` it is aggregated. Nothing runs until it is started."""
        from baton.api.local import manifest_for, runners_for

        check_names(settings, ModelSettings.__optional_keys__, "setting")
        return cls(runners_for(manifest_for(model, settings), settings), **_pool_settings(settings))

    @classmethod
    def from_manifest(cls, path: str | Path, **settings: Unpack[LocalSettings]) -> Self:
        """The pool in an InferencePool manifest, on this machine or in its Slurm job. Nothing runs until started."""
        from baton.api.local import runners_for
        from baton_core.pool.spec import load_pool

        check_names(settings, LocalSettings.__optional_keys__, "setting")
        return cls(runners_for(load_pool(path), settings), **_pool_settings(settings))


class AsyncPool(Constructors):
    """A pool at a URL, or with `from_model` or `from_manifest`, one that runs on this machine."""

    def __init__(self, url: Target, **settings: Unpack[UrlSettings]) -> None:
        check_names(settings, UrlSettings.__optional_keys__, "setting")
        if not (isinstance(url, str) or callable(url)):
            raise InputError(f"the pool's URL must be text, not {type(url).__name__}")
        given: dict[str, Any] = dict(settings)
        self._progress: bool = given.pop("progress", True)
        self._resource = {key: given.pop(key) for key in ("name", "namespace", "context") if key in given}
        self._settings = ConnectionSettings(**given)
        self._target = url
        self._runner: Runner | None = None
        self._open_connection = Connection(url, self._settings) if isinstance(url, str) else None
        self._queues: weakref.WeakSet[AsyncQueue] = weakref.WeakSet()
        self._starting = asyncio.Lock()
        self._updating = asyncio.Lock()

    @property
    def url(self) -> str:
        """The router's address, for any other client."""
        return self._connection.url

    async def start(self) -> None:
        """Starts a local pool and waits until it serves. For a pool at a URL, checks that something is there."""
        try:
            async with self._starting:
                if isinstance(self._target, str):
                    self._open_connection = self._open_connection or Connection(self._target, self._settings)
                    await self._open_connection.send("/health", None)
                elif self._runner is None:
                    runner = self._target()
                    self._runner = runner
                    await asyncio.to_thread(runner.start)
                    self._open_connection = Connection(runner.url, self._settings)
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Cancels what is in the queues, closes the connections, and ends a local pool's processes."""
        connection = self._open_connection
        runner = self._runner
        self._open_connection = None
        self._runner = None
        try:
            for queue in list(self._queues):
                await queue.close()
            if connection:
                await connection.aclose()
        finally:
            if runner:
                await asyncio.to_thread(runner.stop)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    @overload
    async def generate(self, prompts: Prompt, **options: Unpack[SamplingOptions]) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    async def generate(self, prompts: Iterable[Prompt], **options: Unpack[SamplingOptions]) -> list[Output]: ...
    async def generate(self, prompts: Any, **options: Any) -> Any:
        """Continues one prompt, of text or token ids, or each of many. Among many, a failure is an output's `error`."""
        return await self._run(RequestTemplate.generate(options), prompts, is_prompt, read_output, _failed_output)

    @overload
    async def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Output: ...
    @overload
    async def chat(self, messages: Iterable[Conversation], **options: Unpack[ChatOptions]) -> list[Output]: ...
    async def chat(self, messages: Any, **options: Any) -> Any:
        """Answers one conversation, or each of many. Among many, a failure is an output's `error`."""
        return await self._run(RequestTemplate.chat(options), messages, is_conversation, read_output, _failed_output)

    @overload
    async def embed(self, prompts: Prompt, **options: Unpack[EmbedOptions]) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    async def embed(self, prompts: Iterable[Prompt], **options: Unpack[EmbedOptions]) -> list[Embedding]: ...
    async def embed(self, prompts: Any, **options: Any) -> Any:
        """Embeds one prompt, of text or token ids, or each of many. Among many, a failure is a result's `error`."""
        return await self._run(
            RequestTemplate.embed(options),
            prompts,
            is_prompt,
            lambda _, reply: read_embedding(reply),
            lambda _, error: Embedding(error=error),
        )

    def queue(self, *, stream: bool = False) -> AsyncQueue:
        """A queue that takes requests at any time. With `stream`, its outputs are the pieces of each reply."""
        queue = AsyncQueue(self._connection, stream=stream)
        self._queues.add(queue)
        return queue

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text, as `generate` would see it."""
        return await self._tokenize({"prompt": text, "add_special_tokens": add_special_tokens})

    async def encode_chat(self, messages: Conversation, **options: Unpack[TemplateOptions]) -> list[int]:
        """The token ids of a conversation, as `chat` would see it."""
        check_names(options, TemplateOptions.__optional_keys__)
        return await self._tokenize({"messages": messages, **template_fields(options)})

    async def decode(self, token_ids: Iterable[int]) -> str:
        """The text of token ids, special tokens included."""
        reply = await self._connection.fetch("/detokenize", to_json({"tokens": text_or_list(token_ids)}))
        return str(reply["prompt"])

    async def apply_chat_template(self, messages: Conversation, **options: Unpack[TemplateOptions]) -> str:
        """The text of a conversation, as `chat` would see it."""
        return await self.decode(await self.encode_chat(messages, **options))

    async def models(self) -> list[str]:
        """The names of the model and its adapters."""
        reply = await self._connection.fetch("/v1/models")
        return [model["id"] for model in reply["data"]]

    async def engine_version(self) -> str:
        """The version of vLLM that the engines run."""
        reply = await self._connection.fetch("/version")
        return str(reply["version"])

    async def update_weights(self, path: str | Path, *, version: str | int) -> None:
        """Loads the checkpoint in this directory, and returns once every later reply will come from it."""
        from baton.api.updates import with_checkpoint

        await self._update(with_checkpoint(path, version))

    async def load_adapter(self, name: str, path: str | Path) -> None:
        """Loads a LoRA adapter on every engine, in place of any other of this name."""
        from baton.api.updates import with_adapter

        await self._update(with_adapter(name, path))

    async def unload_adapter(self, name: str) -> None:
        """Unloads a LoRA adapter from every engine."""
        from baton.api.updates import without_adapter

        await self._update(without_adapter(name))

    async def _update(self, edit: "Edit") -> None:
        from baton.api import updates

        if self._runner:
            opened = updates.control_of(self._runner)
        elif not isinstance(self._target, str):
            raise _not_started()
        elif self._resource.get("name"):
            from baton.api import kubernetes

            opened = kubernetes.control_of(**self._resource)
        else:
            raise InputError("a pool's URL and key cannot change it: for one on Kubernetes, use Pool(url, name=NAME)")
        async with self._updating, opened as control:
            await updates.apply(control, edit, self._settings.timeout)

    @property
    def _connection(self) -> Connection:
        if self._open_connection is None:
            raise _not_started()
        return self._open_connection

    async def _tokenize(self, fields: dict[str, Any]) -> list[int]:
        reply = await self._connection.fetch("/tokenize", to_json(fields))
        return list(reply["tokens"])

    async def _run(
        self,
        template: RequestTemplate,
        inputs: Any,
        is_one: Callable[[object], bool],
        read: Callable[[str, Any], _Result],
        failed: Callable[[str, BatonError], _Result],
    ) -> _Result | list[_Result]:
        connection = self._connection
        items = text_or_list(inputs)
        if isinstance(items, str) or is_one(items):
            return read("0", await connection.fetch(template.path, template.body(items), template.headers))
        results: dict[int, _Result] = {}

        async def run(index: int) -> bool:
            try:
                reply = await connection.fetch(template.path, template.body(items[index]), template.headers)
                results[index] = read(str(index), reply)
            except BatonError as error:
                results[index] = failed(str(index), error)
            return results[index].error is None

        indices = range(len(items))
        await run_concurrently(
            indices, run, total=len(items), concurrency=connection.concurrency, progress=self._progress
        )
        return [results[index] for index in indices]


def _not_started() -> BatonError:
    return BatonError("the pool is not started: use it in a `with` block, or call start()")


def _failed_output(id: str, error: BatonError) -> Output:
    return Output(id, error=error)


def _pool_settings(settings: LocalSettings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in PoolSettings.__optional_keys__}
