"""The stream of Anthropic's Messages API."""

import contextlib
import secrets
from collections.abc import Iterator

from baton_core.vllm.as_chat import messages_options, messages_prompts
from baton_core.vllm.handoff import count_ids
from baton_core.vllm.markup import Kind, Parsers, is_json
from baton_core.vllm.request import Request
from baton_router.http.sink import Sink
from baton_router.streams.events.relay import EventRelay, named_event
from baton_router.streams.events.replay import Event, SentPart
from baton_router.streams.events.writer import Ending, EventWriter
from baton_router.streams.rebuild.rebuilder import ODD_FIELD_ERRORS, rebuilder_for
from baton_router.streams.relay import ReportedError
from baton_router.streams.tokenizer import CannotResumeError, Tokenizer
from baton_router.streams.transcript import Json

_KINDS: dict[str, Kind] = {"thinking": "reasoning", "text": "text", "tool_use": "call"}
_DELTAS: dict[Kind, tuple[str, str]] = {  # the type of a delta, and its field that has the text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_TEXT_FIELDS = dict(_DELTAS.values())


class MessagesRelay(EventRelay):
    __slots__ = ("_prompt_tokens",)

    openings = frozenset({"message_start", "ping"})
    endings = frozenset({"message_stop"})

    def __init__(self, sink: Sink, request: Request, parsers: Parsers | None) -> None:
        super().__init__(sink, request, rebuilder_for(request, parsers, messages_options))
        self._prompt_tokens: int | None = None

    @property
    def last_token_seen(self) -> bool:
        return self._sent[None, "message_delta"] > 0

    def finish(self) -> bool:
        if self.last_token_seen and not self.end_sent:
            self._forward(b"", {"type": "message_stop"})
        return self.end_sent

    def _describe(self, data: Json) -> Event:
        kind = data["type"]
        index = data.get("index")
        if kind == "content_block_start":
            block = data.get("content_block") or {}
            return Event(kind, index, opens=SentPart(_KINDS.get(block.get("type", "")), block.get("name") or ""))
        if kind == "content_block_delta":
            delta = data["delta"]
            field = _TEXT_FIELDS.get(delta.get("type"))
            if field and isinstance(delta.get(field), str):
                return Event(kind, index, holder=delta, field=field)
            return Event(kind, index, closes=True)  # a signature, which ends a thinking block
        if kind == "message_delta" and not data["delta"].get("stop_reason"):
            raise ReportedError("could not finish the reply")
        return Event(kind, index, closes=kind == "content_block_stop")

    def _for_client(self, event: bytes, data: Json) -> bytes:
        if data["type"] == "message_start":
            self._note_usage(data.get("message") or {})
            self._prompt_tokens = self.usage.prompt if self.usage else None
        self._note_usage(data)
        return event or named_event(data)

    async def _find_prompt_ids(self, tokenizer: Tokenizer) -> bytes:
        """Neither way is quite how `/v1/messages` renders a prompt, so the count that it gave has the last word."""
        with contextlib.suppress(CannotResumeError):
            ids = await tokenizer.render()
            if count_ids(ids) == self._prompt_tokens:
                return ids
        with contextlib.suppress(*ODD_FIELD_ERRORS):
            for fields in messages_prompts(self._request):
                ids = await tokenizer.tokenize_chat(fields)
                if count_ids(ids) == self._prompt_tokens:
                    return ids
        raise CannotResumeError("the prompt's tokens are unknown, which --enable-scale-out on the engines would mend")

    def _make_writer(self) -> EventWriter:
        return _MessagesWriter()


class _MessagesWriter(EventWriter):
    _has_whole_call: bool | None = None  # of the last call, if there is one

    def _write_opening(self, kind: Kind, name: str, call_id: str) -> Iterator[Json]:
        blocks: dict[Kind, Json] = {
            "reasoning": {"type": "thinking", "thinking": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": call_id, "name": name, "input": {}},
        }
        yield {"type": "content_block_start", "content_block": blocks[kind], "index": self._index}

    def _write_delta(self, kind: Kind, text: str) -> Iterator[Json]:
        delta_type, field = _DELTAS[kind]
        yield self._delta({"type": delta_type, field: text})

    def _write_closing(self, kind: Kind, text: str) -> Iterator[Json]:
        if kind == "reasoning":  # vLLM's signatures are random too, and it never checks one
            yield self._delta({"type": "signature_delta", "signature": secrets.token_hex(16)})
        if kind == "call":
            self._has_whole_call = is_json(text)
        yield {"type": "content_block_stop", "index": self._index}

    def _write_end(self, ending: Ending) -> Iterator[Json]:
        reason = self._stop_reason(ending)
        yield {
            "type": "message_delta",
            "delta": {
                "stop_reason": reason,
                "stop_sequence": ending.stop_string if reason == "stop_sequence" else None,
            },
            "usage": {
                "input_tokens": ending.prompt_tokens - ending.cached_tokens,
                "output_tokens": ending.output_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": ending.cached_tokens,
            },
        }
        yield {"type": "message_stop"}

    def _stop_reason(self, ending: Ending) -> str:
        if ending.finish_reason == "length":
            return "max_tokens"
        if ending.stop_string is not None and not self._has_whole_call:
            return "stop_sequence"
        return "end_turn" if self._has_whole_call is None else "tool_use"

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "delta": delta, "index": self._index}
