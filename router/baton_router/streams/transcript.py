"""What a client has been sent, and the check that a second run of its request says the same.

Two runs may cut the same reply into different chunks. So each field that grows (the text, the reasoning, a tool
call's arguments, a list of logprobs) is followed as a strand of its own, wherever the chunks happen to end.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from baton_core.errors import BatonError

Json = dict[str, Any]
Strand = tuple[int | str, ...]  # a choice's index, then the path to a field

_TEXTS = frozenset({"text", "content", "reasoning", "arguments"})
_SENT_ONCE = frozenset({"role", "id", "type"})  # a tool call's id is random, so these are not compared


class DivergedError(BatonError):
    """The second engine wrote something other than what the client already has."""


class Transcript:
    def __init__(self) -> None:
        self.strands: defaultdict[Strand, bytearray] = defaultdict(bytearray)  # in UTF-8

    def record(self, choice: Json) -> None:
        for strand, holder, name in _fields(choice):
            self.strands[strand] += _as_text(name, holder[name]).encode(errors="surrogatepass")

    def only_text(self, choice: Json) -> tuple[str, str, bytearray] | None:
        """If a choice adds to one text and says nothing else: the field's name, its value and its strand."""
        match list(_fields(choice)):
            case [(strand, holder, name)] if name in _TEXTS:
                return name, holder[name], self.strands[strand]
        return None


class Replay:
    """Removes from a second run whatever the transcript already holds."""

    def __init__(self, transcript: Transcript) -> None:
        sent = {strand: text.decode(errors="surrogatepass") for strand, text in transcript.strands.items()}
        self._once = {strand for strand in sent if strand[-1] in _SENT_ONCE}
        self._ahead = {strand: text for strand, text in sent.items() if text and strand not in self._once}
        self._matched: defaultdict[Strand, int] = defaultdict(int)

    @property
    def caught_up(self) -> bool:
        return not self._ahead

    def trim(self, choice: Json) -> None:
        """Leave only what is new in one choice of a chunk. Raises DivergedError if the rest is not as it was."""
        for strand, holder, name in _fields(choice):
            if strand in self._once:
                del holder[name]
            elif strand in self._ahead:
                holder[name] = holder[name][self._match(strand, _as_text(name, holder[name])) :]
        # Nothing new may go out until every strand of this choice is known to be the same.
        if has_news(choice) and any(strand[0] == choice.get("index", 0) for strand in self._ahead):
            raise DivergedError

    def _match(self, strand: Strand, text: str) -> int:
        sent, start = self._ahead[strand], self._matched[strand]
        expected = sent[start : start + len(text)]
        if not text.startswith(expected):
            raise DivergedError
        self._matched[strand] += len(expected)
        if self._matched[strand] == len(sent):
            del self._ahead[strand]
        return len(expected)


def has_news(choice: Json) -> bool:
    return any(True for _ in _fields(choice))


def _fields(choice: Json) -> Iterator[tuple[Strand, Json, str]]:
    """Each field of a choice that has something in it: its strand, the object that holds it, and its name."""
    index = choice.get("index", 0)
    delta = choice.get("delta") or {}
    holders: list[tuple[Strand, Json]] = [
        ((index, "delta"), delta),
        ((index, "logprobs"), choice.get("logprobs") or {}),
    ]
    for call in delta.get("tool_calls") or ():
        path: Strand = (index, "tool_calls", call.get("index", 0))
        holders += [(path, call), ((*path, "function"), call.get("function") or {})]
    for name in ("text", "token_ids", "finish_reason"):
        if choice.get(name):
            yield (index, name), choice, name
    for path, holder in holders:
        for name, value in list(holder.items()):
            if value and isinstance(value, str | list) and name != "tool_calls":
                yield (*path, name), holder, name


def _as_text(name: str, value: str | list[Any]) -> str:
    """A list becomes one character per item. Logprobs differ slightly from run to run, so only their tokens count."""
    if isinstance(value, str):
        return value
    if name not in ("token_ids", "tokens", "content"):
        return "." * len(value)
    return "".join(chr(hash(item.get("token") if isinstance(item, dict) else item) % sys.maxunicode) for item in value)
