"""Carries on a reply that a parser has read, or whose stream has no token ids.

The output is rebuilt from the parts that the client has. Whatever a parser was still holding back is forgotten, so the
new engine goes on from exactly what was sent. The continuation is a chat request, whichever API the client uses.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import msgspec

from baton_core.vllm.as_chat import Json
from baton_core.vllm.handoff import Continuation
from baton_core.vllm.markup import CALL_END, Markup, Parsers, Part, is_json, is_reasoning
from baton_core.vllm.request import Request
from baton_router.streams.rebuild.constraints import Constraints, HeldOutput
from baton_router.streams.rebuild.parsed_splice import ParsedSplice
from baton_router.streams.stops import StraddleWatch
from baton_router.streams.tokenizer import CannotResumeError, Tokenizer, last_ids

_SHORT_CALL_CHARACTERS = 200  # a call is written again a token at a time, while the client waits
_IGNORED_MESSAGES = [{"role": "user", "content": "."}]  # the token ids take their place
# From reading a request that an engine took, but that is not as Baton expects.
ODD_FIELD_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Rebuilder:
    def __init__(self, request: Request, parsers: Parsers, read_options: Callable[[Request], Json]) -> None:
        """`read_options` gives the request's options as those of a chat request."""
        self.parsers = parsers
        self._request = request
        self._read_options = read_options

    @cached_property
    def _options(self) -> Json:
        return self._read_options(self._request)

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self._options)

    @cached_property
    def _stops(self) -> list[str]:
        stop = self._options.get("stop") or []
        return [stop] if isinstance(stop, str) else stop

    def is_good_point(self, parts: Sequence[Part], *, draining: bool) -> bool:
        """Whether a move would neither keep the client waiting, give up a grammar nor split a stop string."""
        if not parts:
            return False
        last = parts[-1]
        # Not every engine can be made to write a call again, so only a drain is worth that risk.
        if last.kind == "call" and not (draining and len(last.text) <= _SHORT_CALL_CHARACTERS):
            return False
        try:
            return not (self._constraints.have_begun(parts) or StraddleWatch(self._stops, last.text).may_find_stop)
        except ODD_FIELD_ERRORS:
            return False

    async def splice(
        self, parts: Sequence[Part], prompt_ids: bytes, tokenizer: Tokenizer, output_ids: Sequence[int] = ()
    ) -> ParsedSplice:
        """`output_ids` are kept if they spell just these parts. Raises CannotResumeError."""
        markup, to_check = self._plan(parts, await tokenizer.detokenize(last_ids(prompt_ids)))
        is_exact = (
            bool(output_ids) and not markup.last_call and await tokenizer.detokenize(output_ids) == markup.settled
        )
        if self._request.shows_tokens and (to_check or not is_exact):
            raise CannotResumeError("the client has tokens whose text is held back")
        ids = list(output_ids) if is_exact else await tokenizer.tokenize(markup.settled)
        reasoning_tokens = None
        if self.parsers.reasoning:
            reasoning_tokens = len(await tokenizer.tokenize(parts[0].text)) if parts[0].kind == "reasoning" else 0

        finish_reason = self._finish_reason(parts, len(ids), to_check)
        if finish_reason:
            ids = (ids + await tokenizer.tokenize(markup.last_call))[: self._request.max_tokens]
        lengths = {"max_tokens": 1} if finish_reason else self._lengths(len(ids))
        fields = self._chat_request(parts, markup, to_check) | lengths
        return ParsedSplice(
            Continuation(prompt_ids, ids, chat_fields=fields),
            parts,
            reasoning_tokens=reasoning_tokens,
            held=HeldOutput(to_check, parts) if to_check else None,
            straddle=StraddleWatch(self._stops, markup.settled) if self._stops and not markup.last_call else None,
            finish_reason=finish_reason,
            has_named_tool=self._constraints.named_tool is not None,
        )

    def _plan(self, parts: Sequence[Part], prompt_end: str) -> tuple[Markup, Constraints | None]:
        """The output so far, and the constraints that the router must check in place of the engine."""
        if not parts:
            raise CannotResumeError("the client has no text yet")
        try:
            constraints = self._constraints
        except ODD_FIELD_ERRORS:
            raise CannotResumeError("the request has options that chat lacks") from None
        try:
            markup = self.parsers.write(parts, prompt_end)
        except (ValueError, RecursionError) as error:
            raise CannotResumeError(str(error)) from None
        if not constraints.have_begun(parts):
            return markup, None
        if self._request.options.temperature == 0:
            raise CannotResumeError("a greedy reply keeps its grammar if it is replayed")
        if not constraints.can_check(parts):
            raise CannotResumeError("only an engine can check this grammar")
        return markup, constraints

    def _chat_request(self, parts: Sequence[Part], markup: Markup, to_check: Constraints | None) -> Json:
        fields: Json = self._options | {"messages": _IGNORED_MESSAGES, "stream": True}
        for name in ("max_tokens", "max_completion_tokens", "min_tokens", "truncate_prompt_tokens"):
            fields.pop(name, None)
        # The parser starts from this. Other fields, or the engine's defaults, may have decided it the first time.
        thinking = {"enable_thinking": parts[0].kind == "reasoning"}
        fields["chat_template_kwargs"] = fields.get("chat_template_kwargs", {}) | thinking
        if not is_reasoning(parts):
            fields.pop("thinking_token_budget", None)
        if to_check:
            _drop_constraints(fields, may_call=any(part.kind == "call" for part in parts))
        if markup.last_call:
            is_single_call = to_check is not None and to_check.is_single_call
            fields["structured_outputs"] = _grammar_that_repeats(markup.last_call, ends_with_call=is_single_call)
        return fields

    def _finish_reason(self, parts: Sequence[Part], generated: int, to_check: Constraints | None) -> str | None:
        """If the cut came after the reply's last text."""
        last = parts[-1]
        limit = self._request.max_tokens
        if limit is not None and generated >= limit:
            return "length"
        if last.kind == "call":
            return "length" if last.is_closed and not is_json(last.text) else None
        is_guided_text = to_check is not None and not any(part.kind == "call" for part in parts)
        if is_guided_text and last.text.lstrip().startswith(("{", "[")) and is_json(last.text):
            return "stop"
        return None

    def _lengths(self, generated: int) -> Json:
        lengths = {}
        if self._request.max_tokens is not None:
            lengths["max_tokens"] = self._request.max_tokens - generated
        minimum = self._request.options.min_tokens if "min_tokens" in self._options else None
        if minimum and minimum > generated:
            lengths["min_tokens"] = minimum - generated
        return lengths


def rebuilder_for(
    request: Request, parsers: Parsers | None, read_options: Callable[[Request], Json]
) -> Rebuilder | None:
    """None if the reply cannot be rebuilt. `parsers` is None if the engines have some whose names are unknown."""
    if parsers is None or not parsers.are_known(has_tools=request.has("tools")) or not request.is_resumable:
        return None
    hides_reasoning = any(parsers) and request.is_set_to("include_reasoning", False)
    # The router cannot tell where in its markup such a prompt has left the reply.
    has_begun_reply = request.is_set_to("continue_final_message", True) or request.is_set_to(
        "add_generation_prompt", False
    )
    return None if hides_reasoning or has_begun_reply else Rebuilder(request, parsers, read_options)


def _drop_constraints(fields: Json, *, may_call: bool) -> None:
    """With any of these, the engine would make a grammar of its own."""
    for name in ("response_format", "structured_outputs", "parallel_tool_calls"):
        fields.pop(name, None)
    if fields.get("tools"):
        fields["tool_choice"] = "auto" if may_call else "none"
        fields["tools"] = [tool | {"function": tool["function"] | {"strict": None}} for tool in fields["tools"]]


def _grammar_that_repeats(call: str, *, ends_with_call: bool) -> Json:
    anything = {"type": "any_text"}
    shape: Json = {"type": "sequence", "elements": [{"type": "const_string", "value": call}, anything]}
    if ends_with_call:
        shape = {"type": "tag", "begin": call, "content": anything, "end": CALL_END}
    return {"structural_tag": msgspec.json.encode({"type": "structural_tag", "format": shape}).decode()}
