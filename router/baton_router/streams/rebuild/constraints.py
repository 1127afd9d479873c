"""What a request demands of its reply: a schema for the text, a choice of tool, or strict arguments.

An engine enforces these with a grammar, which cannot start in the middle. A reply that is cut after its grammar has
begun goes on without one, and the router holds the rest back until it has checked the whole.
"""

import json
from collections.abc import Sequence
from typing import Any

from baton_core.vllm.markup import Part
from baton_router.streams.rebuild.schemas import is_valid
from baton_router.streams.transcript import DivergedError, Json


class Constraints:
    def __init__(self, options: Json) -> None:
        """`options` are those of a chat request."""
        choice = options.get("tool_choice", "auto")
        tools = options.get("tools") or []
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self.named_tool: str | None = choice["function"]["name"] if isinstance(choice, dict) else None
        self.is_single_call = self.named_tool is not None or options.get("parallel_tool_calls") is False
        is_strict = any(function.get("strict") for function in self._functions.values())
        self._binds_calls = self.is_single_call or is_strict or choice == "required"
        self._is_guided, self._text_schema = _text_guide(options)

    def have_begun(self, parts: Sequence[Part]) -> bool:
        """Whether a grammar would start again in the wrong place after these parts."""
        if any(part.kind == "call" for part in parts):
            return self._binds_calls or self._is_guided
        return self._is_guided and any(part.kind == "text" and part.text for part in parts)

    def can_check(self, parts: Sequence[Part]) -> bool:
        """A regular expression, a list of choices or a grammar for the text cannot be."""
        if any(part.kind == "call" for part in parts):
            return parts[-1].kind == "call" or not self.is_single_call
        return self._text_schema is not None

    def allow(self, text: str, calls: Sequence[Part]) -> bool:
        return all(map(self._allow_call, calls)) if calls else is_valid(text, self._text_schema)

    def _allow_call(self, call: Part) -> bool:
        function = self._functions.get(call.name)
        if function is None or self.named_tool not in (None, call.name):
            return False
        schema = function.get("parameters") if function.get("strict") else None
        return is_valid(call.text, schema or {})


class HeldOutput:
    """What an engine writes with no grammar. It goes out in the last chunk, if it keeps to the constraints."""

    def __init__(self, constraints: Constraints, parts: Sequence[Part]) -> None:
        self._constraints = constraints
        self._sent_text = "".join(part.text for part in parts if part.kind == "text")
        self._sent_calls = [part for part in parts if part.kind == "call"]
        self._texts: list[str] = []
        self._calls: dict[int, Json] = {}  # the first delta of each, by its index
        self._arguments: dict[int, list[str]] = {}

    def take(self, choice: Json) -> None:
        """The choice must have only what is new to the client."""
        delta = choice["delta"]
        self._texts.append(delta.pop("content", None) or "")
        for call in delta.pop("tool_calls", ()):
            self._calls.setdefault(call["index"], call)
            self._arguments.setdefault(call["index"], []).append(call["function"].get("arguments") or "")
        if choice.get("finish_reason"):
            self._release(choice)

    def _release(self, choice: Json) -> None:
        text = "".join(self._texts)
        calls = dict(enumerate(self._sent_calls))
        for index, call in self._calls.items():
            call["function"]["arguments"] = "".join(self._arguments[index])
            begun = calls.get(index, Part("call", "", call["function"].get("name") or ""))
            calls[index] = begun._replace(text=begun.text + call["function"]["arguments"])
        is_too_many = self._constraints.is_single_call and len(calls) > 1
        has_stray_text = bool(calls and text.strip())
        if is_too_many or has_stray_text or not self._constraints.allow(self._sent_text + text, list(calls.values())):
            raise DivergedError("wrote an end that could not be shown to keep to the request's schema or tools")
        if self._calls:
            choice["delta"]["tool_calls"] = list(self._calls.values())
        elif text and not calls:
            choice["delta"]["content"] = text


def _text_guide(options: Json) -> tuple[bool, Any]:
    """Whether the text is guided, and its JSON schema if it is guided by one."""
    response_format = options.get("response_format") or {}
    guide = options.get("structured_outputs") or {}
    if response_format.get("type") == "json_schema":
        return True, response_format["json_schema"].get("schema") or {}
    if response_format.get("type") == "json_object" or guide.get("json_object"):
        return True, {"type": "object"}
    schema = guide.get("json")
    if schema is not None:
        return True, json.loads(schema) if isinstance(schema, str) else schema
    return bool(guide) or response_format.get("type", "text") != "text", None
