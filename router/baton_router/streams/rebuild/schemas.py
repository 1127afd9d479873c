"""Checks JSON against a client's schema, at a bounded cost."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

_MOST_STEPS = 5000  # of a check, which holds up every other stream: about 50 ms
_UNBOUNDED_KEYWORDS = ("pattern", "uniqueItems", "unevaluatedItems", "unevaluatedProperties")

Keyword = Callable[..., Iterator[Exception] | None]


class _TooCostlyError(Exception):
    pass


def is_valid(text: str, schema: Any) -> bool:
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
        return bool(validator.is_valid(msgspec.json.decode(text)))
    except Exception:  # a client's schema may be wrong in any way
        return False


def _plain_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if "patternProperties" in schema:  # which other keywords match against too
        raise _TooCostlyError
    schema.pop("$schema", None)  # or that draft's own validator takes over, with no bound
    return schema
