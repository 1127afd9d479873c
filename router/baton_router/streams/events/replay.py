"""What a client has of a Messages or Responses stream, and the check that a second telling of it says the same."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from baton_core.vllm.as_chat import CUSTOM_INPUT
from baton_core.vllm.markup import Kind, Part
from baton_router.streams.transcript import DivergedError, Json


@dataclass(slots=True)
class SentPart:
    """A content block of Messages, or an output item of Responses."""

    kind: Kind | None  # None if chat has no such part
    name: str = ""  # of a call, as the model knows the tool
    is_custom: bool = False  # a call whose text is free, and not JSON
    text: bytearray = field(default_factory=bytearray)  # in UTF-8
    is_closed: bool = False

    def as_chat(self) -> Part:
        assert self.kind
        text = self.text.decode()
        if self.is_custom and (text or self.is_closed):
            text = json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)
            text = text if self.is_closed else text.removesuffix('"}')
        return Part(self.kind, text, self.name, self.is_closed)


@dataclass(slots=True)
class Event:
    """What one event does to the reply."""

    kind: str
    index: int | None = None  # of the part that it is about
    opens: SentPart | None = None
    closes: bool = False  # no text may follow it in this part
    holder: Json | None = None  # of a delta, the object that has its text
    field: str = ""  # and the name that the text has there

    @property
    def text(self) -> str:
        return "" if self.holder is None else str(self.holder[self.field])


class EventReplay:
    def __init__(self, parts: Mapping[int, SentPart], sent: Counter[tuple[int | None, str]]) -> None:
        """`sent` counts the events that are no delta, by their part and kind."""
        self._parts = dict(parts)
        self._sent = sent.copy()
        self._ahead = {index: part.text.decode() for index, part in parts.items()}
        self._matched = 0  # of the first part that is ahead

    def trim(self, event: Event) -> bool:
        """Leave only what is new in an event, and say if anything is. Raises DivergedError if the rest differs."""
        if event.holder is not None:
            event.holder[event.field] = event.text[self._match(event) :]
            if not event.text:
                return False
        elif self._sent[event.index, event.kind] > 0:
            self._sent[event.index, event.kind] -= 1
            self._check_same_part(event)
            return False
        is_closed = event.index in self._parts and self._parts[event.index].is_closed
        if self._ahead or (event.text and is_closed):
            raise DivergedError
        return True

    def _check_same_part(self, event: Event) -> None:
        if not event.opens or event.index is None:
            return
        sent = self._parts[event.index]
        if (event.opens.kind, event.opens.name) != (sent.kind, sent.name):
            raise DivergedError
        if self._ahead.get(event.index) == "":
            del self._ahead[event.index]

    def _match(self, event: Event) -> int:
        if event.index not in self._ahead:
            return 0
        sent = self._ahead[event.index]
        expected = sent[self._matched : self._matched + len(event.text)]
        if event.index != min(self._ahead) or not event.text.startswith(expected):
            raise DivergedError
        self._matched += len(expected)
        if self._matched == len(sent):
            del self._ahead[event.index]
            self._matched = 0
        return len(expected)
