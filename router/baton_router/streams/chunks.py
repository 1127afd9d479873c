"""The relay for chat and completions. It remembers enough to carry a reply on from another engine.

`feed` runs once per token, and is most of what a stream costs. A chunk that fits the mould of the one before it is
passed on without being parsed. Any other takes the general path, `_take`, which leaves a new mould if it can.

By a stream's next token, its objects have left the processor's cache, and fetching them costs more than running the
code. So that path touches few objects, and their classes have slots.
"""

import re
from array import array
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from baton_core.vllm.handoff import FAILED_ENDINGS, Continuation, Usage, count_ids
from baton_core.vllm.request import CHAT, TRANSFER_FIELDS, Request
from baton_router.http.sink import Sink
from baton_router.http.sse import DONE, data_of, event_of
from baton_router.streams.relay import Relay, ReportedError
from baton_router.streams.splice import Splice
from baton_router.streams.stops import StopScanner
from baton_router.streams.template import ChunkTemplate
from baton_router.streams.transcript import DivergedError, Json, Replay, Transcript, has_news

_CONTEXT_TOKENS = 8  # how a token reads can depend on those just before it
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[\d)')  # inside a string, the quotes would be escaped

Detokenize = Callable[[Sequence[int]], Awaitable[str | None]]


class StopFound(Exception):
    """The router has ended the reply at a stop string, and the engine should be stopped."""


class ChunkRelay(Relay):
    __slots__ = (
        "_between_characters", "_finished", "_head", "_mould", "_output_ids", "_prompt_ids", "_replay", "_request",
        "_shows_tokens", "_splice", "_text", "_text_offset", "_transcript", "_usage_sent", "cached_tokens",
        "wants_ids",
    )  # fmt: skip

    def __init__(self, sink: Sink, request: Request, *, resumable: bool) -> None:
        super().__init__(sink)
        self.wants_ids = resumable  # whether engines are asked for token ids
        self.cached_tokens: int | None = None  # of the original prompt, if a prefill engine has said
        self._request = request
        self._shows_tokens = bool(request.options.return_token_ids or request.wants_logprobs)
        self._clear()

    def _clear(self) -> None:
        self._transcript = Transcript()
        self._text = self._transcript.strands[(0, "delta", "content") if self._request.path == CHAT else (0, "text")]
        self._head: Json = {}  # the fields that every chunk repeats
        self._text_offset = 0
        self._finished = False
        self._usage_sent = False
        self._begin(splice=None, replay=None)

    def _begin(self, *, splice: Splice | None, replay: Replay | None) -> None:
        self._splice, self._replay = splice, replay
        self._mould: ChunkTemplate | None = None
        if not splice:
            self.tokens = 0
            self._prompt_ids, self._output_ids = b"", array("I")
            self._between_characters = True

    @property
    def resumable(self) -> bool:
        return self.wants_ids and bool(self._prompt_ids) and self.tokens == len(self._output_ids) and not self._behind

    @property
    def _behind(self) -> bool:
        """A replay has yet to reach what the client already has."""
        return self._replay is not None and not self._replay.caught_up

    @property
    def finished(self) -> bool:
        """Only the usage and `[DONE]` are still to come."""
        return self._finished

    def restart(self) -> None:
        super().restart()
        if self.started:
            self._begin(splice=None, replay=Replay(self._transcript))
        else:
            self._clear()

    async def find_cut(self, detokenize: Detokenize) -> Splice | None:
        """Where another engine could take over, or None if it cannot. The stream must be paused or dead.

        Given a prompt that ends inside a character, vLLM repeats the whole prompt in its reply, so the cut goes back
        to the last whole character. With stop strings the engine also holds back the end of the text.
        """
        request, ids = self._request, self._output_ids
        kept, scanner = len(ids), None
        if request.stops or not self._between_characters:
            context = array("I", map(int, self._prompt_ids[1:-1].rsplit(b",", _CONTEXT_TOKENS)[-_CONTEXT_TOKENS:]))
            text = await detokenize(context + ids)
            while text and text.endswith(_UNFINISHED) and kept > max(len(ids) - _LONGEST_CHARACTER * 2, 0):
                kept -= 1
                text = await detokenize(context + ids[:kept])
            if text is None or text.endswith(_UNFINISHED):
                return None
            if request.stops:
                before, sent = await detokenize(context), self._text.decode()
                if before is None or not text.startswith(before + sent):
                    return None
                keep_stop, held = bool(request.options.include_stop_str_in_output), text[len(before + sent) :]
                # More than the engine holds back means a special token, which /detokenize shows and a reply does not.
                if len(held) >= (1 if keep_stop else max(map(len, request.stops))):
                    return None
                scanner = StopScanner(request.stops, keep_stop=keep_stop, sent=sent, held=held)
        overlap = [*ids[kept:], *(self._splice.overlap if self._splice else ())] if self._shows_tokens else []
        return Splice(Continuation(self._prompt_ids, ids[:kept]), overlap, scanner, request.options.min_tokens or 0)

    def resume(self, splice: Splice) -> None:
        """Expect the rest of the reply, from another engine."""
        super().restart()
        self._begin(splice=splice, replay=None)
        self.tokens = len(splice.resume.output_ids)
        del self._output_ids[self.tokens :]
        self._between_characters = True

    def feed(self, piece: bytes) -> None:
        if self._pass(piece):  # nearly always, a piece is one whole event
            return
        for event in self._framer.feed(piece):
            if not self._pass(event):
                self._take(event)
        if self._framer.rest:  # so the next piece is no event, whatever it looks like
            self._mould = None

    def _pass(self, event: bytes) -> bool:
        mould = self._mould
        if mould is None or not (fitted := mould.fit(event)):
            return False
        event, text, ids = fitted
        mould.strand += text.encode()
        if ids:
            self._output_ids.extend(ids)
            self.tokens += len(ids)
            self._between_characters = len(ids) == 1 and text != ""
        elif text:
            self.tokens += 1
        self._sink.write(event, self.source)
        return True

    def finish(self, *, cleanly: bool) -> bool:
        complete = self._usage_sent or (self._finished and (self.resumable or not self._request.wants_usage))
        if complete and not self.over:
            self._end()
        return self.over

    def _take(self, event: bytes) -> None:
        self._mould = None
        if self.over:
            return
        chunk = self._read_chunk(event)
        if not chunk:
            self._take_marker(event)
            return
        for name in TRANSFER_FIELDS:
            chunk.pop(name, None)
        self._head = self._head or {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}
        chunk.update(self._head)
        choices = chunk.get("choices") or []
        if any(choice.get("finish_reason") in FAILED_ENDINGS for choice in choices):
            raise ReportedError("could not finish the reply")
        stopped = False
        for choice in choices:
            stopped |= self._take_choice(chunk, choice)
        if chunk.get("usage"):
            self._take_usage(chunk)
        if not (self._splice or self._replay) or not choices or any(map(has_news, choices)):
            opening = not (self.started or self.tokens or self._finished)
            self._send(sent := event_of(chunk), opening=opening)
            self._mould = self._take_mould(event, sent, choices)
        elif self.tokens > (len(self._splice.resume.output_ids) if self._splice else 0):
            self._send(b"")  # nothing new for the client, but the engine has begun
        if stopped:
            self._end()
            raise StopFound

    def _take_mould(self, event: bytes, sent: bytes, choices: list[Json]) -> ChunkTemplate | None:
        """None while what becomes of a chunk depends on its text or its ids."""
        searching = self._splice and self._splice.scanner
        if searching or self._behind or self._shows_tokens or not self._answered or len(choices) != 1:
            return None
        news = self._transcript.only_text(choices[0])
        return ChunkTemplate.of(event, sent, *news) if news else None

    def _read_chunk(self, event: bytes) -> Json:
        """A first chunk lists up to a million prompt ids. They stay JSON, and `true` stands in for them meanwhile."""
        if not ((found := _PROMPT_IDS.search(event)) and (end := event.find(b"]", found.end()) + 1)):
            return self._read(event)
        chunk = self._read(event[: found.end()] + b"true" + event[end:])
        for holder in (chunk, *(chunk.get("choices") or ())):
            if holder.get("prompt_token_ids") is True:
                holder["prompt_token_ids"] = msgspec.Raw(memoryview(event)[found.end() : end])
        return chunk

    def _take_marker(self, event: bytes) -> None:
        if data_of(event) != b"[DONE]":
            self._send(event, opening=True)
        elif self._behind:
            raise DivergedError
        else:
            self._end()

    def _take_choice(self, chunk: Json, choice: Json) -> bool:
        """Note one choice and rewrite it for the client. True if the router has found a stop string in it."""
        delta, ids = choice.get("delta") or {}, choice.get("token_ids")
        text = delta.get("content") or choice.get("text")
        listed = chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
        prompt_ids = msgspec.json.encode(listed).replace(b" ", b"") if listed else b""
        if prompt_ids and self.wants_ids and not self._splice:
            self._prompt_ids = prompt_ids
        parsed = any(value for name, value in delta.items() if name not in ("role", "content"))
        self.wants_ids &= not parsed  # some models have a parser without being given one
        self.tokens += len(ids) if ids else bool(text or parsed)
        if ids:
            self._output_ids.extend(ids)
            self._between_characters = len(ids) == 1 and bool(text)
        stopped = False
        if self._splice:
            stopped = self._splice.adjust(
                choice, prompt_ids=prompt_ids, tokens=self.tokens, text_offset=self._text_offset
            )
        asked = self._request.options.return_token_ids
        if not asked:
            choice.pop("token_ids", None)
        if not asked or self._splice or self._replay:
            chunk.pop("prompt_token_ids", None)
            choice.pop("prompt_token_ids", None)
        if self._replay:
            self._replay.trim(choice)
            choice["finish_reason"] = choice.get("finish_reason") or None
        self._transcript.record(choice)
        logprobs = choice.get("logprobs") or {}
        if logprobs.get("text_offset"):
            self._text_offset = logprobs["text_offset"][-1] + len(logprobs["tokens"][-1])
        self._finished |= bool(choice.get("finish_reason")) and self._is_single()
        return stopped

    def _is_single(self) -> bool:
        return self._request.whole not in ("several-choices", "prompt-list")

    def _take_usage(self, chunk: Json) -> None:
        if self._splice:
            chunk["usage"] = self._count_usage(details="prompt_tokens_details" in chunk["usage"])
        self.usage = msgspec.convert(chunk["usage"], Usage)
        self._usage_sent |= not chunk.get("choices")

    def _count_usage(self, *, details: bool) -> Json:
        """The last engine took the earlier output for prompt, so its own count is of no use."""
        prompt = count_ids(self._prompt_ids)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": self.tokens, "total_tokens": prompt + self.tokens}
        return usage | ({"prompt_tokens_details": {"cached_tokens": self.cached_tokens or 0}} if details else {})

    def _end(self) -> None:
        if self.resumable:
            usage = self._count_usage(details=self.cached_tokens is not None)
            self.usage = self.usage if self._usage_sent else msgspec.convert(usage, Usage)
            if self._request.wants_usage and not self._usage_sent:
                self._send(event_of(self._head | {"choices": [], "usage": usage}))
        self._send(DONE)
        self.over, self._mould = True, None
