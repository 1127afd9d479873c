"""Makes the chunks of a rebuilt reply's continuation follow on from the parts that the client has."""

from collections.abc import Sequence

from baton_core.vllm.handoff import Continuation
from baton_core.vllm.markup import Part, is_reasoning
from baton_router.streams.constraints import Constraints
from baton_router.streams.splice import NotResumedError, Splice
from baton_router.streams.stops import StraddleWatch
from baton_router.streams.transcript import DivergedError, Json


class ParsedSplice(Splice):
    """If the last part is a call, the engine begins by writing it again, as its call 0 and under a new id."""

    def __init__(
        self,
        continuation: Continuation,
        parts: Sequence[Part],
        *,
        reasoning_tokens: int | None,
        to_check: Constraints | None,
        straddle: StraddleWatch | None,
        is_full: bool,
    ) -> None:
        """A reply that `is_full` has reached its length limit, and lacks only its end."""
        super().__init__(continuation, overlap=[], scanner=None, min_tokens=0, reasoning_tokens=reasoning_tokens)
        self.parts = parts
        self._is_full = is_full
        self._to_check = to_check
        self._straddle = straddle
        self._is_reasoning = is_reasoning(parts)
        self._held_tokens = 0  # that the parser has not yet shown to be reasoning
        last = parts[-1]
        self._calls = sum(part.kind == "call" for part in parts)
        self._first_call = self._calls - (last.kind == "call")  # the client's index for the engine's call 0
        self._repeating = last if last.kind == "call" else None  # with what is still to be repeated of it
        self._call_name = last.name
        self._unchecked = [last.text]  # the last call's arguments, or else the text

    @property
    def reads_text(self) -> bool:
        return True

    def adjust(self, choice: Json, *, prompt_ids: bytes, tokens: int, text_offset: int) -> bool:
        super().adjust(choice, prompt_ids=prompt_ids, tokens=tokens, text_offset=text_offset)
        if self._is_full:
            choice.update(
                delta={}, logprobs=None, token_ids=None, finish_reason=choice.get("finish_reason") and "length"
            )
            return False
        delta = choice.setdefault("delta", {})
        self._take_reasoning(delta.get("reasoning"), len(choice.get("token_ids") or ()))
        self._take_text(delta.get("content"))
        calls = [call for call in delta.pop("tool_calls", None) or () if self._take_call(call)]
        if calls:
            delta["tool_calls"] = calls
        if choice.get("finish_reason") in ("stop", "tool_calls"):
            self._finish(choice)
        return False

    def _take_reasoning(self, text: str | None, tokens: int) -> None:
        self._held_tokens += tokens
        if not text:
            return
        if not self._is_reasoning or self.reasoning_tokens is None:
            raise NotResumedError
        self.reasoning_tokens += self._held_tokens
        self._held_tokens = 0
        self._watch_for_stop(text)

    def _take_text(self, text: str | None) -> None:
        if not text:
            return
        self._check_repeated()
        self._is_reasoning = False
        self._watch_for_stop(text)
        if self._calls:
            self._check_last_part()
        else:
            self._unchecked.append(text)

    def _take_call(self, call: Json) -> bool:
        """False if the client has all of it."""
        self._is_reasoning = False
        self._straddle = None
        function = call.setdefault("function", {})
        is_first = call.get("index", 0) == 0
        call["index"] = call.get("index", 0) + self._first_call
        if call["index"] == self._calls:
            self._check_repeated()
            self._check_last_part()
            self._calls += 1
            self._call_name = function.get("name") or ""
            self._unchecked = []
        elif call["index"] != self._calls - 1 or not self._call_name:
            raise DivergedError
        elif is_first and self.parts[-1].kind == "call":
            self._drop_repeated(call, function)
        self._unchecked.append(function.get("arguments") or "")
        return bool(function.get("name") or function.get("arguments"))

    def _drop_repeated(self, call: Json, function: Json) -> None:
        call.pop("id", None)
        call.pop("type", None)
        if (function.pop("name", None) or self._call_name) != self._call_name:
            raise NotResumedError
        if self._repeating is None:
            return
        arguments = function.get("arguments") or ""
        expected = self._repeating.text[: len(arguments)]
        if not arguments.startswith(expected):
            raise NotResumedError
        function["arguments"] = arguments[len(expected) :]
        rest = self._repeating.text[len(expected) :]
        self._repeating = self._repeating._replace(text=rest) if rest else None

    def _finish(self, choice: Json) -> None:
        self._check_repeated()
        if not isinstance(choice.get("stop_reason"), str):  # a stop string may end any reply early
            self._check_last_part()
        if self._calls:
            is_named = self._to_check is not None and self._to_check.named_tool is not None
            choice["finish_reason"] = "stop" if is_named else "tool_calls"

    def _check_repeated(self) -> None:
        if self._repeating is not None:
            raise NotResumedError

    def _check_last_part(self) -> None:
        """This comes before whatever tells the client that the part has ended, since it may then act on it."""
        text = "".join(self._unchecked)
        if self._calls and self._call_name:
            is_allowed = not self._to_check or self._to_check.allow_call(self._call_name, text)
            self._call_name = ""
        else:
            is_allowed = not self._to_check or self._calls > 0 or self._to_check.allow_text(text)
        if not is_allowed:
            raise DivergedError("could not show that the rest keeps to the request's schema or choice of tool")

    def _watch_for_stop(self, text: str) -> None:
        if self._straddle and self._straddle.completes_stop(text):
            raise DivergedError("wrote a stop string across the cut")
