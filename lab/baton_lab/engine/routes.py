"""vLLM's HTTP routes, for one life of a simulated server."""

import asyncio
import base64
import contextlib
import hmac
import random
import secrets
import struct
import time
from collections.abc import Callable

import msgspec

from baton_core.vllm.launch import VLLM_VERSION
from baton_lab.engine import metrics, tokens
from baton_lab.engine.generation import Generation
from baton_lab.engine.http import Connection, Request
from baton_lab.engine.language import generate
from baton_lab.engine.named_events import MessagesReply, ResponsesReply
from baton_lab.engine.rank import Rank, Watcher
from baton_lab.engine.replies import ChatReply, CompletionReply, Reply
from baton_lab.engine.requests import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ApiError,
    Body,
    Json,
    check_vocabulary,
    read_body,
    read_prompts,
)
from baton_lab.engine.sequence import Sequence
from baton_lab.engine.settings import Faults, Settings
from baton_lab.engine.side_channel import Claim, MisuseError, SideChannel, TransferError

REPLIES: dict[str, type[Reply]] = {
    COMPLETIONS: CompletionReply,
    CHAT: ChatReply,
    RESPONSES: ResponsesReply,
    MESSAGES: MessagesReply,
}


class Routes:
    def __init__(self, settings: Settings, faults: Faults, on_misuse: Callable[[str], None]) -> None:
        self.ranks = [Rank(settings) for _ in range(settings.ranks)]
        self.channels = [SideChannel(rank, index, settings, faults) for index, rank in enumerate(self.ranks)]
        self.generations: set[Generation] = set()
        self.releases: set[asyncio.Task[None]] = set()
        self.shutting_down = False
        self._settings = settings
        self._faults = faults
        self._on_misuse = on_misuse
        self._misuses = 0
        self._started_at = time.time()
        self._page = b""

    async def answer(self, request: Request, connection: Connection) -> None:
        if not self._authorized(request):
            connection.send(401, b'{"error":"Unauthorized"}')
            return
        try:
            await self._route(request, connection)
        except ApiError as error:
            document: Json = {"error": error.detail}
            if request.path == MESSAGES:
                document = {"type": "error", "error": {"type": error.detail["type"], "message": str(error)}}
            connection.send(error.status, msgspec.json.encode(document))

    def _authorized(self, request: Request) -> bool:
        key, given = self._settings.api_key, request.headers.get("authorization", "")
        return (
            not key
            or not request.path.startswith("/v1")
            or hmac.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode())
        )

    async def _route(self, request: Request, connection: Connection) -> None:
        def send(document: Json) -> None:
            connection.send(200, msgspec.json.encode(document))

        match request.method, request.path:
            case "POST", path if path in REPLIES:
                await self._generate(request, connection)
            case "GET", "/metrics":
                connection.send(200, self._metrics(), b"text/plain; version=0.0.4; charset=utf-8")
            case "GET", "/health":
                connection.send(200, b"", b"text/plain")
            case "GET", "/version":
                send({"version": VLLM_VERSION})
            case "GET", "/v1/models":
                send(self._models())
            case "POST", "/v1/embeddings":
                send(await self._embed(request))
            case "POST", "/tokenize":
                ids = read_prompts(request.path, self._read(request), 1 << 32)[0]
                send({"count": len(ids), "max_model_len": self._settings.longest_request, "tokens": ids})
            case "POST", "/detokenize":
                check_vocabulary(ids := self._read(request).tokens)
                send({"prompt": tokens.decode(ids)})
            case _:
                connection.send(404, b'{"detail":"Not Found"}')

    async def _generate(self, request: Request, connection: Connection) -> None:
        settings, path, length = self._settings, request.path, self._settings.longest_request
        body = read_body(path, request.data)
        try:
            model = self._model(body)
            prompts = read_prompts(path, body, length)
            index = self._rank_index(request)
        except ApiError:
            self._release(body.kv_transfer_params or {})
            raise
        if self.shutting_down:
            raise ApiError(500, "EngineCore encountered an issue. See stack trace (above) for the root cause.")
        adapter = model if model in settings.adapters else ""
        outputs = [generate(path, body, prompt, adapter, n, length) for prompt in prompts for n in range(body.n or 1)]
        reply = REPLIES[path](body, request.headers.get("x-request-id"), model, outputs)
        if not (body.kv_transfer_params or {}).get("do_remote_decode") and self._faults.cut_after_bytes is not None:
            connection.bytes_until_cut, self._faults.cut_after_bytes = self._faults.cut_after_bytes, None

        generation = Generation(reply, self.ranks[index], self.channels[index], settings, self._faults, self._misused)
        self.generations.add(generation)
        try:
            await generation.send(connection)
        finally:
            self.generations.discard(generation)

    def _release(self, params: Json) -> None:
        """A request that the handler refuses gives up its lease (docs/vllm.md, section 3)."""

        async def release() -> None:
            with contextlib.suppress(TransferError, MisuseError):
                (await Claim.open(params, None, self._settings.revision, Faults())).close(notify=False)

        if self._settings.role and params.get("do_remote_prefill"):
            self.releases.add(task := asyncio.create_task(release()))
            task.add_done_callback(self.releases.discard)

    def _misused(self, rule: str) -> None:
        self._misuses += 1
        self._on_misuse(rule)

    async def _embed(self, request: Request) -> Json:
        body = self._read(request)
        prompts = read_prompts(request.path, body, self._settings.longest_request)
        rank, count = self.ranks[self._rank_index(request)], sum(map(len, prompts))
        sequences = {Sequence(len(prompt), 1): asyncio.Event() for prompt in prompts}
        try:
            for sequence, finished in sequences.items():
                rank.add(sequence, Watcher(finished, every_token=False, finish_reason="stop"))
            for finished in sequences.values():
                await finished.wait()
        finally:
            for sequence in sequences:
                rank.remove(sequence)
        return {
            "id": f"embd-{request.headers.get('x-request-id') or secrets.token_hex(8)}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model(body),
            "data": [
                {"index": index, "object": "embedding", "embedding": _embedding(prompt, body)}
                for index, prompt in enumerate(prompts)
            ],
            "usage": {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0},
        }

    def _read(self, request: Request) -> Body:
        body = read_body(request.path, request.data)
        self._model(body)
        return body

    def _model(self, body: Body) -> str:
        settings = self._settings
        if body.model in settings.adapters:
            return body.model
        if body.model and body.model not in (settings.model, *settings.aliases):
            raise ApiError(404, f"The model `{body.model}` does not exist. Valid aliases: {settings.model}", "model")
        return settings.model

    def _rank_index(self, request: Request) -> int:
        try:
            index = int(request.headers.get("x-data-parallel-rank", ""))
        except ValueError:
            loads = [rank.model.running + 4 * rank.model.waiting for rank in self.ranks]
            return loads.index(min(loads))
        if not 0 <= index < len(self.ranks):
            raise ApiError(400, f"data_parallel_rank {index} is out of range [0, {len(self.ranks)}).")
        return index

    def _models(self) -> Json:
        settings = self._settings
        card = {"object": "model", "created": int(self._started_at), "owned_by": "vllm", "root": settings.model}
        base = card | {"parent": None, "max_model_len": settings.longest_request}
        adapter = card | {"parent": settings.model, "max_model_len": None}
        models = [{"id": name} | base for name in (settings.model, *settings.aliases)]
        return {"object": "list", "data": models + [{"id": name} | adapter for name in settings.adapters]}

    def _metrics(self) -> bytes:
        if not (self._faults.frozen_metrics and self._page):
            for rank in self.ranks:
                rank.step()
            figures = [rank.metrics for rank in self.ranks]
            self._page = metrics.render(self._settings, figures, self._started_at, self._misuses)
        return self._page


def _embedding(prompt: list[int], body: Body) -> list[float] | str:
    rng = random.Random(tokens.pack(prompt))
    vector = [rng.randint(-128, 127) / 128 for _ in range(min(body.dimensions or 16, 8192))]  # exact in float32
    if body.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector
