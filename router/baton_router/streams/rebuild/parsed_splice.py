"""Makes the chunks of a rebuilt reply's continuation follow on from the parts that the client has."""

from collections.abc import Sequence

from baton_core.vllm.handoff import Continuation
from baton_core.vllm.markup import Part, is_reasoning
from baton_router.streams.rebuild.constraints import HeldOutput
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
        held: HeldOutput | None,
        straddle: StraddleWatch | None,
        finish_reason: str | None,
        has_named_tool: bool,
    ) -> None:
        """A reply that already has a `finish_reason` lacks only its end, so what the engine writes is dropped."""
        super().__init__(continuation, overlap=[], scanner=None, min_tokens=0, reasoning_tokens=reasoning_tokens)
        self.parts = parts
        self._held = held
        self._straddle = straddle
        self._finish_reason = finish_reason
        self._has_named_tool = has_named_tool  # whose call ends with `stop`, as OpenAI has it
        self._is_reasoning = is_reasoning(parts)
        self._unread_tokens = 0  # that the parser has not yet shown to be reasoning
        self._calls = sum(part.kind == "call" for part in parts)
        self._repeats_call = parts[-1].kind == "call"
        self._first_call = self._calls - self._repeats_call  # the client's index for the engine's call 0
        self._unrepeated = parts[-1].text if self._repeats_call else None  # of that call's arguments

    @property
    def reads_text(self) -> bool:
        return True

    def adjust(self, choice: Json, *, prompt_ids: bytes, tokens: int, text_offset: int) -> bool:
        super().adjust(choice, prompt_ids=prompt_ids, tokens=tokens, text_offset=text_offset)
        if self._finish_reason:
            reason = self._finish_reason if choice.get("finish_reason") else None
            choice.update(delta={}, logprobs=None, token_ids=None, finish_reason=reason, stop_reason=None)
            return False
        delta = choice["delta"] = choice.get("delta") or {}
        self._take_reasoning(delta.get("reasoning"), len(choice.get("token_ids") or ()))
        self._take_text(delta.get("content"))
        calls = [call for call in delta.pop("tool_calls", None) or () if self._take_call(call)]
        if calls:
            delta["tool_calls"] = calls
        if choice.get("finish_reason") in ("stop", "tool_calls"):
            self._check_repeated()
            choice["finish_reason"] = "tool_calls" if self._calls and not self._has_named_tool else "stop"
        if self._held:
            self._held.take(choice)
        return False

    def _take_reasoning(self, text: str | None, tokens: int) -> None:
        self._unread_tokens += tokens
        if not text:
            return
        if not self._is_reasoning or self.reasoning_tokens is None:
            raise NotResumedError
        self.reasoning_tokens += self._unread_tokens
        self._unread_tokens = 0
        self._watch_for_stop(text)

    def _take_text(self, text: str | None) -> None:
        if text:
            self._check_repeated()
            self._is_reasoning = False
            self._watch_for_stop(text)

    def _take_call(self, call: Json) -> bool:
        """False if the client has all of it."""
        self._is_reasoning = False
        self._straddle = None
        function = call["function"] = call.get("function") or {}
        call["index"] = call.get("index", 0) + self._first_call
        if self._repeats_call and call["index"] == self._first_call:
            self._drop_repeated(call, function)
        else:
            self._check_repeated()
        self._calls = max(self._calls, call["index"] + 1)
        return bool(function.get("name") or function.get("arguments"))

    def _drop_repeated(self, call: Json, function: Json) -> None:
        call.pop("id", None)
        call.pop("type", None)
        if function.pop("name", None) not in (None, self.parts[-1].name):
            raise NotResumedError
        if self._unrepeated is None:
            return
        arguments = function.get("arguments") or ""
        expected = self._unrepeated[: len(arguments)]
        if not arguments.startswith(expected):
            raise NotResumedError
        function["arguments"] = arguments.removeprefix(expected)
        self._unrepeated = self._unrepeated.removeprefix(expected) or None

    def _check_repeated(self) -> None:
        """Nothing new may go out before that."""
        if self._unrepeated is not None:
            raise NotResumedError

    def _watch_for_stop(self, text: str) -> None:
        if self._straddle and self._straddle.completes_stop(text):
            raise DivergedError("wrote a stop string across the cut")
