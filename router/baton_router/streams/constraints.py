"""What a request demands of its reply: a schema for the text, a choice of tool, or strict arguments.

An engine enforces these with a grammar, which cannot start in the middle. A reply that is cut after its grammar has
begun goes on without one, and the router checks the result instead.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from baton_core.vllm.as_chat import Json
from baton_core.vllm.markup import Part

_MOST_STEPS = 5000  # of a check, which holds up every other stream: about 50 ms
_UNBOUNDED_KEYWORDS = ("pattern", "uniqueItems", "unevaluatedItems", "unevaluatedProperties")

Keyword = Callable[..., Iterator[Exception] | None]


class _TooCostlyError(Exception):
    pass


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

    def allow_text(self, text: str) -> bool:
        return _is_valid(text, self._text_schema)

    def allow_call(self, name: str, arguments: str) -> bool:
        function = self._functions.get(name)
        if function is None or self.named_tool not in (None, name):
            return False
        return _is_valid(arguments, function.get("parameters") or {} if function.get("strict") else {})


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


def _is_valid(text: str, schema: Any) -> bool:
    """False too if the check would take long, or would have to fetch a schema."""
    import jsonschema  # few routers ever need it, and it is large
    import referencing

    steps = iter(range(_MOST_STEPS))

    def counted(name: str, keyword: Keyword) -> Keyword:
        def check(*arguments: Any) -> Iterator[Exception] | None:
            if name in _UNBOUNDED_KEYWORDS or next(steps, None) is None:
                raise _TooCostlyError
            return keyword(*arguments)

        return check

    draft = jsonschema.Draft202012Validator
    keywords = {name: counted(name, keyword) for name, keyword in draft.VALIDATORS.items()}
    bounded = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    try:
        schema = json.loads(json.dumps(schema), object_hook=_plain_schema)
        validator = bounded(schema, registry=referencing.Registry(), format_checker=draft.FORMAT_CHECKER)
        return bool(validator.is_valid(json.loads(text)))
    except Exception:  # a client's schema may be wrong in any way
        return False


def _plain_schema(schema: Json) -> Json:
    if "patternProperties" in schema:  # which other keywords match against too
        raise _TooCostlyError
    schema.pop("$schema", None)  # or that draft's own validator takes over, with no bound
    return schema
