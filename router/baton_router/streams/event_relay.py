"""The relay for APIs whose events each have a `type`. Such a stream cannot be carried on once it has begun."""

from abc import abstractmethod
from typing import ClassVar

import msgspec

from baton_core.vllm.handoff import Usage
from baton_router.http.sse import data_of
from baton_router.streams.relay import Relay, ReportedError
from baton_router.streams.shapes import TypedEvent
from baton_router.streams.transcript import Json


class EventRelay(Relay):
    __slots__ = ()

    openings: ClassVar[frozenset[str]]  # the types that come before the engine has produced anything
    endings: ClassVar[frozenset[str]]

    @abstractmethod
    def _inspect(self, event: bytes, data: Json) -> bytes:
        """The event as the client should get it. Raises ReportedError if it tells of a failure."""

    def _note_usage(self, holder: Json) -> None:
        if holder.get("usage"):
            self.usage = msgspec.convert(holder["usage"], Usage)

    def _take(self, event: bytes) -> None:
        data = self._read(event, TypedEvent)
        if not (data or self.end_sent) and data_of(event):
            raise ReportedError("ended the stream before its last event")
        kind = data.get("type", "")
        if kind == "error":
            raise ReportedError(data)
        event = self._inspect(event, data)
        if kind in self.endings:
            self.end_sent = True
        is_opening = kind in self.openings or not data
        if not is_opening:
            self.tokens += 1
        self._send(event, opening=is_opening)
