"""Turns a caller's inputs and options into the requests that vLLM takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import msgspec

from baton.api.options import ChatOptions, EmbedOptions, SamplingOptions, StructuredOutputs, check_names
from baton_core.errors import InputError


@dataclass(frozen=True)
class RequestTemplate:
    """A request that lacks only its input."""

    path: str
    input_field: str
    fields: dict[str, Any]
    headers: dict[str, str]

    @classmethod
    def generate(cls, options: Mapping[str, Any]) -> Self:
        check_names(options, SamplingOptions.__optional_keys__)
        return cls._of("/v1/completions", "prompt", {**options, "return_token_ids": True})

    @classmethod
    def chat(cls, options: Mapping[str, Any]) -> Self:
        check_names(options, ChatOptions.__optional_keys__)
        fields = {**template_fields(options), "return_token_ids": True}
        top_count = fields.pop("logprobs", None)
        if top_count is not None:
            fields |= {"logprobs": True, "top_logprobs": int(top_count)}
        return cls._of("/v1/chat/completions", "messages", fields)

    @classmethod
    def embed(cls, options: Mapping[str, Any]) -> Self:
        check_names(options, EmbedOptions.__optional_keys__)
        return cls._of("/v1/embeddings", "input", dict(options))

    @classmethod
    def _of(cls, path: str, input_field: str, fields: dict[str, Any]) -> Self:
        adapter = fields.pop("adapter", None)
        if adapter:
            fields["model"] = adapter
        constraint = fields.get("structured_outputs")
        if constraint:
            fields["structured_outputs"] = _constraint(constraint)
        priority = fields.pop("priority", 0)
        if not isinstance(priority, Integral):
            raise InputError(f"priority must be an integer, not {priority!r}")
        fields |= fields.pop("extra_body", None) or {}
        to_json(fields)  # A bad option fails the call at once, not each input in turn.
        headers = {"x-baton-priority": str(int(priority))} if priority else {}
        return cls(path, input_field, fields, headers)

    def body(self, item: Any, **more: Any) -> bytes:
        item = _plain(item)
        if self.input_field == "messages":
            if not is_conversation(item):
                raise InputError(f"a conversation is a list of messages with a role and content, not {item!r:.80}")
        elif not is_prompt(item):
            raise InputError(f"a prompt is text or a list of token ids, not {item!r:.80}")
        return to_json({**self.fields, self.input_field: item, **more})


def template_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM refuses to both continue the last message and open a new one, and the latter is its default."""
    if options.get("continue_final_message"):
        return {"add_generation_prompt": False, **options}
    return dict(options)


def is_prompt(value: object) -> bool:
    return isinstance(value, str) or _starts_with(value, Integral)


def is_conversation(value: object) -> bool:
    if _starts_with(value, Mapping):
        return True
    # A conversation that is being continued can hold the message objects of OpenAI's client.
    return isinstance(value, list) and bool(value) and hasattr(value[0], "role")


def text_or_list(inputs: Any) -> str | list[Any]:
    """One input or many, as text or a list, from any iterable or array."""
    if isinstance(inputs, str):
        return inputs
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise InputError(f"expected one input or a list of them, not {inputs!r:.80}")
    return list(_plain(inputs))


def to_json(body: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body, enc_hook=_jsonable)
    except (TypeError, ValueError) as error:
        raise InputError(f"the request cannot be sent as JSON: {error}") from None


def _constraint(constraint: Any) -> dict[str, Any]:
    if not isinstance(constraint, Mapping):
        raise InputError('structured_outputs is a dict, such as {"json": Model} or {"regex": "[0-9]+"}')
    check_names(constraint, StructuredOutputs.__optional_keys__, "key of structured_outputs")
    schema: Any = constraint.get("json")
    if hasattr(schema, "model_json_schema"):
        return {**constraint, "json": schema.model_json_schema()}
    return dict(constraint)


def _starts_with(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple | range) and bool(value) and isinstance(value[0], kind)


def _plain(value: Any) -> Any:
    """Arrays and scalars of numpy, torch and pandas, without importing them."""
    return value.tolist() if hasattr(value, "tolist") else value


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
