"""Writes a reply as the events of Messages or Responses, from the deltas of chat."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton_core.vllm.markup import Kind, Part, is_json
from baton_router.streams.transcript import DivergedError, Json


@dataclass(frozen=True, slots=True)
class Ending:
    finish_reason: str  # as chat gives it
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class EventWriter(ABC):
    """It leaves out the events that open the stream, since the client has them."""

    def __init__(self) -> None:
        self._index = -1  # of the latest part
        self._open: Kind | None = None
        self._pieces: list[str] = []  # of the latest part's text
        self._waiting_text = ""  # for the open call to end

    def repeat(self, parts: Sequence[Part]) -> Iterator[Json]:
        for part in parts:
            yield from self._begin(part.kind, part.name, call_id="")
            yield from self._add(part.text)
            if part.is_closed:
                yield from self._close()

    def add(self, delta: Json) -> Iterator[Json]:
        yield from self._add_text("reasoning", delta.get("reasoning") or "")
        self._waiting_text += delta.get("content") or ""
        # qwen3_coder may give the text that came before a call in the middle of that call's arguments.
        if self._waiting_text and (self._open != "call" or is_json("".join(self._pieces))):
            yield from self._add_waiting_text()
        for call in delta.get("tool_calls") or ():
            function = call["function"]
            if function.get("name"):
                yield from self._begin("call", function["name"], call.get("id") or "")
            if self._open != "call":
                raise DivergedError
            yield from self._add(function.get("arguments") or "")

    def end(self, ending: Ending) -> Iterator[Json]:
        yield from self._add_waiting_text()
        yield from self._close()
        yield from self._write_end(ending)

    def _add_waiting_text(self) -> Iterator[Json]:
        yield from self._add_text("text", self._waiting_text)
        self._waiting_text = ""

    def _add_text(self, kind: Kind, text: str) -> Iterator[Json]:
        if text and self._open != kind:
            yield from self._begin(kind, "", call_id="")
        yield from self._add(text)

    def _begin(self, kind: Kind, name: str, call_id: str) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = kind
        self._pieces = []
        yield from self._write_opening(kind, name, call_id)

    def _add(self, text: str) -> Iterator[Json]:
        if text:
            assert self._open
            self._pieces.append(text)
            yield from self._write_delta(self._open, text)

    def _close(self) -> Iterator[Json]:
        if self._open:
            yield from self._write_closing(self._open, "".join(self._pieces))
            self._open = None

    @abstractmethod
    def _write_opening(self, kind: Kind, name: str, call_id: str) -> Iterator[Json]: ...

    @abstractmethod
    def _write_delta(self, kind: Kind, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _write_closing(self, kind: Kind, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _write_end(self, ending: Ending) -> Iterator[Json]: ...
