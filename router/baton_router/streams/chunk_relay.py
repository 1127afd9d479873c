"""The relay for chat and completions. It remembers enough to carry a reply on from another engine.

`feed` runs once per token, and is most of what a stream costs. A chunk that fits the template of the one before it is
passed on without being parsed. Any other takes the general path, `_take`, which leaves a new template if it can.

By a stream's next token, its objects have left the processor's cache, and fetching them costs more than running the
code. So that path touches few objects, and their classes have slots.
"""

import re
from array import array

import msgspec

from baton_core.vllm.handoff import FAILED_ENDINGS, Continuation, Usage, count_ids
from baton_core.vllm.request import TRANSFER_FIELDS, Request
from baton_router.http.sink import Sink
from baton_router.http.sse import DONE, data_of, event_of
from baton_router.streams.cuts import Cut, Detokenize, find_cut
from baton_router.streams.relay import Relay, ReportedError
from baton_router.streams.shapes import Chunk
from baton_router.streams.splice import Splice
from baton_router.streams.template import ChunkTemplate
from baton_router.streams.transcript import DivergedError, FieldPath, Json, Replay, Transcript, has_content

_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[\d)')  # inside a string, the quotes would be escaped


class StopFound(Exception):
    """The router has ended the reply at a stop string, and the engine should be stopped."""


class ChunkRelay(Relay):
    __slots__ = (
        "_between_characters",
        "_ended",
        "_head",
        "_last_token_seen",
        "_output_ids",
        "_prompt_ids",
        "_replay",
        "_request",
        "_shows_tokens",
        "_splice",
        "_template",
        "_text_offset",
        "_text_path",
        "_transcript",
        "_usage_sent",
    )  # fmt: skip

    can_replay = True

    def __init__(self, sink: Sink, request: Request, text_path: FieldPath, *, resumable: bool) -> None:
        """`text_path` leads to the reply's text in a chunk's choices."""
        super().__init__(sink)
        self.wants_ids = resumable
        self._request = request
        self._text_path = text_path
        self._shows_tokens = bool(request.options.return_token_ids or request.wants_logprobs)
        self._clear()

    def _clear(self) -> None:
        self._transcript = Transcript()
        self._head: Json = {}  # the fields that every chunk repeats
        self._text_offset = 0
        self._last_token_seen = False
        self._usage_sent = False
        self._begin(splice=None, replay=None)

    def _begin(self, *, splice: Splice | None, replay: Replay | None) -> None:
        self._splice = splice
        self._replay = replay
        self._template: ChunkTemplate | None = None
        self._ended: dict[int, bool] = {}  # for each choice that the present engine has begun
        if not splice:
            self.tokens = 0
            self._prompt_ids = b""
            self._output_ids = array("I")
            self._between_characters = True

    @property
    def resumable(self) -> bool:
        return self.wants_ids and bool(self._prompt_ids) and self.tokens == len(self._output_ids) and not self._behind

    @property
    def _behind(self) -> bool:
        """A replay has yet to reach what the client already has."""
        return self._replay is not None and not self._replay.caught_up

    @property
    def last_token_seen(self) -> bool:
        return self._last_token_seen

    def restart(self, splice: Splice | None) -> None:
        super().restart(splice)
        if splice:
            self._begin(splice=splice, replay=None)
            self.tokens = len(splice.continuation.output_ids)
            del self._output_ids[self.tokens :]
            self._between_characters = True
        elif self.started:
            self._begin(splice=None, replay=Replay(self._transcript))
        else:
            self._clear()

    async def find_splice(self, detokenize: Detokenize) -> Splice | None:
        if not (self.started and self.resumable):
            return None
        ids = self._output_ids
        cut: Cut | None = Cut(len(ids), scanner=None)
        if self._request.stops or not self._between_characters:
            sent_text = self._transcript.sent[self._text_path]
            cut = await find_cut(self._request, Continuation(self._prompt_ids, ids), sent_text, detokenize)
        if not cut:
            return None
        overlap: list[int] = []
        if self._shows_tokens:
            overlap += ids[cut.tokens :]
            overlap += self._splice.overlap if self._splice else ()
        resume = Continuation(self._prompt_ids, ids[: cut.tokens])
        return Splice(resume, overlap, cut.scanner, self._request.options.min_tokens or 0)

    def feed(self, piece: bytes) -> None:
        if self._pass(piece):  # nearly always, a piece is one whole event
            return
        for event in self._framer.feed(piece):
            if not self._pass(event):
                self._take(event)
        if self._framer.rest:  # so the next piece is no event, whatever it looks like
            self._template = None

    def _pass(self, event: bytes) -> bool:
        template = self._template
        fitted = template.fit(event) if template else None
        if not (template and fitted):
            return False
        event, text, ids = fitted
        if not (text or ids):  # only parsing tells whether this counts as a token
            return False
        template.sent_text += text.encode()
        if ids:
            self._output_ids.extend(ids)
            self.tokens += len(ids)
            self._between_characters = len(ids) == 1 and text != ""
        else:
            self.tokens += 1
        self._sink.write(event, self.source)
        return True

    def finish(self) -> bool:
        complete = self._usage_sent or (self._last_token_seen and (self.resumable or not self._request.wants_usage))
        if complete and not self.end_sent:
            self._end()
        return self.end_sent

    def _take(self, event: bytes) -> None:
        self._template = None
        if self.end_sent:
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
        is_continued = self._splice or self._replay
        if not is_continued or not choices or any(map(has_content, choices)):
            opening = not (self.started or self.tokens or self._last_token_seen)
            sent = event_of(chunk)
            self._send(sent, opening=opening)
            self._template = self._make_template(event, sent, choices)
        elif self.tokens > (len(self._splice.continuation.output_ids) if self._splice else 0):
            self._send(b"")  # nothing new for the client, but the engine has begun
        if stopped:
            self._end()
            raise StopFound

    def _make_template(self, event: bytes, sent: bytes, choices: list[Json]) -> ChunkTemplate | None:
        """None while what becomes of a chunk depends on its text or its ids."""
        searching = self._splice and self._splice.scanner
        if searching or self._behind or self._shows_tokens or not self._answered or len(choices) != 1:
            return None
        added = self._transcript.only_text(choices[0])
        return ChunkTemplate.of(event, sent, *added) if added else None

    def _read_chunk(self, event: bytes) -> Json:
        """A first chunk lists up to a million prompt ids. They stay JSON, and `[0]` stands in for them meanwhile."""
        found = _PROMPT_IDS.search(event)
        end = event.find(b"]", found.end()) + 1 if found else 0
        if not (found and _is_list_of_ids(event[found.end() : end])):
            return self._read(event, Chunk)
        chunk = self._read(event[: found.end()] + b"[0]" + event[end:], Chunk)
        for holder in (chunk, *chunk.get("choices", ())):
            if holder.get("prompt_token_ids") == [0]:
                holder["prompt_token_ids"] = msgspec.Raw(memoryview(event)[found.end() : end])
        return chunk

    def _take_marker(self, event: bytes) -> None:
        if data_of(event) != b"[DONE]":
            self._send(event, opening=True)
            return
        self._check_ended(self._request.options.n or 1)
        if self._behind:
            raise DivergedError
        self._end()

    def _check_ended(self, choices: int) -> None:
        """What closes a stream may come only after the finish reason of every choice."""
        if len(self._ended) < choices or not all(self._ended.values()):
            raise ReportedError("ended the stream with no finish reason")

    def _take_choice(self, chunk: Json, choice: Json) -> bool:
        """Note one choice and rewrite it for the client. True if the router has found a stop string in it."""
        delta = choice.get("delta") or {}
        ids = choice.get("token_ids")
        text = delta.get("content") or choice.get("text")
        listed = chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
        prompt_ids = msgspec.json.encode(listed).replace(b" ", b"") if listed else b""
        if prompt_ids and self.wants_ids and not self._splice:
            self._prompt_ids = prompt_ids
        parsed = any(value for name, value in delta.items() if name not in ("role", "content"))
        if parsed:  # some models have a parser without being given one
            self.wants_ids = False
        if ids:
            self.tokens += len(ids)
            self._output_ids.extend(ids)
            self._between_characters = len(ids) == 1 and bool(text)
        elif text or parsed:
            self.tokens += 1
        stopped = False
        if self._splice:
            stopped = self._splice.adjust(
                choice, prompt_ids=prompt_ids, tokens=self.tokens, text_offset=self._text_offset
            )
        index = choice.get("index", 0)
        self._ended[index] = self._ended.get(index, False) or bool(choice.get("finish_reason"))
        self._trim_choice(chunk, choice)
        self._record_choice(choice)
        return stopped

    def _trim_choice(self, chunk: Json, choice: Json) -> None:
        """Remove what the client did not ask for, or already has."""
        asked = self._request.options.return_token_ids
        if not asked:
            choice.pop("token_ids", None)
        if not asked or self._splice or self._replay:
            chunk.pop("prompt_token_ids", None)
            choice.pop("prompt_token_ids", None)
        if self._replay:
            self._replay.trim(choice)
            choice["finish_reason"] = choice.get("finish_reason") or None

    def _record_choice(self, choice: Json) -> None:
        self._transcript.record(choice)
        logprobs = choice.get("logprobs") or {}
        if logprobs.get("text_offset"):
            self._text_offset = logprobs["text_offset"][-1] + len(logprobs["tokens"][-1])
        if choice.get("finish_reason") and self._request.whole_reason not in ("several-choices", "prompt-list"):
            self._last_token_seen = True

    def _take_usage(self, chunk: Json) -> None:
        if self._splice:
            chunk["usage"] = self._count_usage(details="prompt_tokens_details" in chunk["usage"])
        self.usage = msgspec.convert(chunk["usage"], Usage)
        if not chunk.get("choices"):
            self._check_ended(1)
            self._usage_sent = True

    def _count_usage(self, *, details: bool) -> Json:
        """The last engine took the earlier output for prompt, so its own count is of no use."""
        prompt = count_ids(self._prompt_ids)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": self.tokens, "total_tokens": prompt + self.tokens}
        if details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens or 0}
        return usage

    def _end(self) -> None:
        if self.resumable and not self._usage_sent:
            usage = self._count_usage(details=self.cached_tokens is not None)
            self.usage = msgspec.convert(usage, Usage)
            if self._request.wants_usage:
                self._send(event_of(self._head | {"choices": [], "usage": usage}))
        self._send(DONE)
        self.end_sent = True
        self._template = None


def _is_list_of_ids(listed: bytes) -> bool:
    """Whether it is a list of whole numbers with no spaces, as vLLM writes one. Parsing it would take far longer."""
    return listed.translate(None, b"0123456789,") == b"[]" and b",," not in listed and not listed.endswith(b",]")
