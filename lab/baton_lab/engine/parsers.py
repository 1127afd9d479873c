"""The markup of reasoning and tool calls, and its parser, which holds text back where vLLM's qwen3 and hermes do."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

THINK_START = "<think>"
THINK_END = "</think>"
CALL_START = "<tool_call>"
CALL_END = "</tool_call>"

_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')
_ARGUMENTS = re.compile(r'"arguments"\s*:\s*')

Kind = Literal["reasoning", "text", "call"]


def markup(reasoning: str, text: str, calls: Iterable[tuple[str, str]]) -> str:
    """The raw output that has these parts. A call is its name and its arguments."""
    thought = THINK_START + reasoning + THINK_END if reasoning else ""
    written = [f'{CALL_START}\n{{"name": "{name}", "arguments": {args}}}\n{CALL_END}' for name, args in calls]
    return thought + text + "\n".join(written)


@dataclass(frozen=True)
class Parsing:
    """How one output is read. The default takes it all as text."""

    in_reasoning: bool = False  # all that the parser learns from the prompt
    reads_calls: bool = False
    single_call: bool = False  # later calls are dropped


@dataclass
class Part:
    """A block of the Messages API, or an item of the Responses API. A call's text is its arguments."""

    kind: Kind
    index: int  # among all parts
    name: str = ""
    call_index: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def call_id(self) -> str:
        return f"chatcmpl-tool-{self.id}"


class Delta(NamedTuple):
    part: Part
    text: str | None  # None opens the part


class OutputParser:
    """Splits one output, as it comes, into reasoning, text and calls, which come in that order."""

    def __init__(self, parsing: Parsing) -> None:
        self.parts: list[Part] = []
        self._parsing = parsing
        self._state: Kind | Literal["after call"] = "reasoning" if parsing.in_reasoning else "text"
        self._held = ""
        self._calls = 0  # that have ended

    @property
    def in_unfinished_call(self) -> bool:
        return self._state == "call" and not is_json(self._held)

    def feed(self, text: str) -> list[Delta]:
        self._held += text
        deltas: list[Delta] = []
        state = None
        while state != self._state:
            state = self._state
            deltas += self._read()
        return deltas

    def _read(self) -> Iterator[Delta]:
        if self._state == "reasoning":
            self._held = self._held.removeprefix(THINK_START)
            if not THINK_START.startswith(self._held):
                yield from self._extend("reasoning", self._take_until(THINK_END, "text"))
        elif self._state == "call":
            yield from self._read_call()
        elif self._state == "after call":
            self._take_until(CALL_START, "call")
        elif self._parsing.reads_calls:
            yield from self._extend("text", self._take_until(CALL_START, "call"))
        else:
            yield from self._extend("text", self._held)
            self._held = ""

    def _take_until(self, marker: str, next_state: Kind) -> str:
        taken, found, rest = self._held.partition(marker)
        if found:
            self._state = next_state
        else:
            taken = _without_start_of(marker, taken)
            rest = self._held[len(taken) :]
        self._held = rest
        return taken

    def _extend(self, kind: Kind, text: str) -> Iterator[Delta]:
        if not text:
            return
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind, len(self.parts)))
            yield Delta(self.parts[-1], None)
        self.parts[-1].pieces.append(text)
        yield Delta(self.parts[-1], text)

    def _read_call(self) -> Iterator[Delta]:
        call, ended, rest = self._held.partition(CALL_END)
        call = _without_start_of(CALL_END, call).strip()
        name = _NAME.search(call)
        if name and not (self._parsing.single_call and self._calls):
            last = self.parts[-1] if self.parts else None
            if last is None or last.kind != "call" or last.call_index != self._calls:
                self.parts.append(Part("call", len(self.parts), name[1], self._calls))
                yield Delta(self.parts[-1], None)
            arguments = _arguments(call, complete=bool(ended) or is_json(call))
            yield from self._extend("call", arguments[len(self.parts[-1].text) :])
        if ended:
            self._held = rest
            self._state = "after call"
            self._calls += 1


def parse_whole(parsing: Parsing, text: str) -> list[Part]:
    """Unlike a stream, a whole reply whose last call is unfinished has no calls, and their markup in its text."""
    parser = OutputParser(parsing)
    parser.feed(text)
    if parser.in_unfinished_call:
        return parse_whole(Parsing(parsing.in_reasoning), text)
    return parser.parts


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _arguments(call: str, complete: bool) -> str:
    start = _ARGUMENTS.search(call)
    if not start:
        return ""
    arguments = call[start.end() :]
    return arguments.removesuffix("}").rstrip() if complete else arguments


def _without_start_of(marker: str, text: str) -> str:
    start = text.rfind(marker[0])
    return text[:start] if start >= 0 and marker.startswith(text[start:]) else text
