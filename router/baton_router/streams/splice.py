"""Makes the chunks of a resumed request read as the rest of the original reply."""

from dataclasses import dataclass

from baton_core.errors import BatonError
from baton_core.vllm.handoff import Continuation
from baton_router.streams.stops import StopScanner
from baton_router.streams.transcript import DivergedError, Json


class NotResumedError(BatonError):
    """The engine took some other prompt than the tokens so far, so what it writes does not follow on."""


@dataclass(slots=True)
class Splice:
    continuation: Continuation
    # Tokens of an unfinished character. The new engine writes them again, but the client has had their ids or logprobs.
    overlap: list[int]
    scanner: StopScanner | None
    min_tokens: int
    reasoning_tokens: int | None = None  # in the whole reply, if the engines count them
    _checked: bool = False

    @property
    def reads_text(self) -> bool:
        """Whether `adjust` must see every chunk."""
        return self.scanner is not None

    def adjust(self, choice: Json, *, prompt_ids: bytes, tokens: int, text_offset: int) -> bool:
        """Rewrite one choice. `tokens` counts the whole reply's, these included. True if a stop string ends it here."""
        if not self._checked and prompt_ids != self.continuation.ids:
            raise NotResumedError
        self._checked = True
        delta = choice.get("delta")
        if delta:
            delta.pop("role", None)
        self._drop_overlap(choice)
        offsets = (choice.get("logprobs") or {}).get("text_offset")
        if offsets:
            choice["logprobs"]["text_offset"] = [offset - offsets[0] + text_offset for offset in offsets]
        if not self.scanner:
            return False
        holder, name = (choice, "text") if delta is None else (delta, "content")
        holder[name], stop = self.scanner.feed(
            holder.get(name) or "", searching=tokens > self.min_tokens, last=bool(choice.get("finish_reason"))
        )
        if stop:
            choice.update(finish_reason="stop", stop_reason=stop)
        return stop is not None

    def _drop_overlap(self, choice: Json) -> None:
        ids = choice.get("token_ids") or []
        count = min(len(ids), len(self.overlap))
        if not count:
            return
        if ids[:count] != self.overlap[:count]:
            raise DivergedError
        del self.overlap[:count]
        choice["token_ids"] = ids[count:]
        for values in (choice.get("logprobs") or {}).values():
            if isinstance(values, list):
                del values[:count]
