"""What a client has been sent, and the check that a second run of its request says the same.

Two runs may cut the same reply into different chunks. So each field that grows (the text, the reasoning, a tool
call's arguments, a list of logprobs) is followed by itself, wherever the chunks happen to end.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from baton_core.errors import BatonError
from baton_core.vllm.markup import Part, is_json

Json = dict[str, Any]
FieldPath = tuple[int | str, ...]  # a choice's index, then the path to a field

_CONTENT = (0, "delta", "content")
_TEXTS = frozenset({"text", "content", "reasoning", "arguments"})
_SENT_ONCE = frozenset({"role", "id", "type"})  # a tool call's id is random, so these are not compared


class DivergedError(BatonError):
    """What a second engine wrote cannot follow what the client already has."""

    def __init__(self, what_it_did: str = "did not write the same beginning") -> None:
        super().__init__(what_it_did)


class Transcript:
    def __init__(self) -> None:
        self.sent: defaultdict[FieldPath, bytearray] = defaultdict(bytearray)  # in UTF-8
        self._text_before_call: dict[int, int] = {}  # in bytes, by the index of each call

    def record(self, choice: Json) -> None:
        for path, holder, name in _fields(choice):
            self.sent[path] += _as_text(name, holder[name]).encode(errors="surrogatepass")
        for call in (choice.get("delta") or {}).get("tool_calls") or ():
            self._text_before_call.setdefault(call.get("index", 0), len(self.sent.get(_CONTENT, b"")))

    def parts(self) -> list[Part]:
        """The first choice of a chat, in the order in which it was written."""
        text = self.sent.get(_CONTENT, b"")
        parts = [Part("reasoning", self._read(0, "delta", "reasoning"))]
        start = 0
        for index, end in self._text_before_call.items():
            function = (0, "tool_calls", index, "function")
            parts.append(Part("text", text[start:end].decode()))
            parts.append(Part("call", self._read(*function, "arguments"), self._read(*function, "name")))
            start = end
        # qwen3_coder may give the text that came before a call in the middle of that call's arguments.
        is_in_call = parts[-1].kind == "call" and not is_json(parts[-1].text)
        parts.insert(-1 if is_in_call else len(parts), Part("text", text[start:].decode()))
        return [part for part in parts if part.text or part.kind == "call"]

    def _read(self, *path: int | str) -> str:
        return self.sent.get(path, b"").decode()

    def only_text(self, choice: Json) -> tuple[str, str, bytearray] | None:
        """If a choice only adds to one text: the field's name, its value and all that was sent of it."""
        match list(_fields(choice)):
            case [(path, holder, name)] if name in _TEXTS:
                return name, holder[name], self.sent[path]
        return None


class Replay:
    """Removes from a second run whatever the transcript already holds."""

    def __init__(self, transcript: Transcript) -> None:
        sent = {path: text.decode(errors="surrogatepass") for path, text in transcript.sent.items()}
        self._once = {path for path in sent if path[-1] in _SENT_ONCE}
        self._ahead = {path: text for path, text in sent.items() if text and path not in self._once}
        self._matched: defaultdict[FieldPath, int] = defaultdict(int)

    @property
    def caught_up(self) -> bool:
        return not self._ahead

    def trim(self, choice: Json) -> None:
        """Leave only what is new in one choice of a chunk. Raises DivergedError if the rest is not as it was."""
        for path, holder, name in _fields(choice):
            if path in self._once:
                del holder[name]
            elif path in self._ahead:
                holder[name] = holder[name][self._match(path, _as_text(name, holder[name])) :]
        # Nothing new may go out until every field of this choice is known to be the same.
        if has_content(choice) and any(path[0] == choice.get("index", 0) for path in self._ahead):
            raise DivergedError

    def _match(self, path: FieldPath, text: str) -> int:
        sent = self._ahead[path]
        start = self._matched[path]
        expected = sent[start : start + len(text)]
        if not text.startswith(expected):
            raise DivergedError
        self._matched[path] += len(expected)
        if self._matched[path] == len(sent):
            del self._ahead[path]
        return len(expected)


def has_content(choice: Json) -> bool:
    return any(True for _ in _fields(choice))


def _fields(choice: Json) -> Iterator[tuple[FieldPath, Json, str]]:
    """Each field of a choice that has something in it: its path, the object that holds it, and its name."""
    index = choice.get("index", 0)
    delta = choice.get("delta") or {}
    holders: list[tuple[FieldPath, Json]] = [
        ((index, "delta"), delta),
        ((index, "logprobs"), choice.get("logprobs") or {}),
    ]
    for call in delta.get("tool_calls") or ():
        parent: FieldPath = (index, "tool_calls", call.get("index", 0))
        holders += [(parent, call), ((*parent, "function"), call.get("function") or {})]
    for name in ("text", "token_ids", "finish_reason"):
        if choice.get(name):
            yield (index, name), choice, name
    for parent, holder in holders:
        for name, value in list(holder.items()):
            if value and isinstance(value, str | list) and name != "tool_calls":
                yield (*parent, name), holder, name


def _as_text(name: str, value: str | list[Any]) -> str:
    """A list becomes one character per item. Logprobs differ slightly from run to run, so only their tokens count."""
    if isinstance(value, str):
        return value
    if name not in ("token_ids", "tokens", "content"):
        return "." * len(value)
    return "".join(chr(hash(item.get("token") if isinstance(item, dict) else item) % sys.maxunicode) for item in value)
