"""A part of a prompt that the engine is sure to read. If that part is too long for the model, so is the prompt."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from baton_core.vllm.media import items_in
from baton_core.vllm.values import MAX_VALUES

# Chat templates leave out earlier reasoning, which may also be inside an assistant's text.
_RENDERED_TYPES = frozenset({b'"message"', b'"text"', b'"input_text"', b'"tool_result"', b'"function_call_output"'})
_DEEPEST_TEXT = 3  # in a part of a tool's result, which is a part of a message
_decode_text = msgspec.json.Decoder(str).decode


class Excerpt(NamedTuple):
    text: bytes = b""  # in UTF-8, whose last character may be cut
    token_ids: int = 0  # how many, if the prompt has no text


def find(field: bytearray, *, is_conversation: bool, max_bytes: int) -> Excerpt:
    """From the JSON of a field such as `messages`, `system` or `prompt`. Of several prompts, it takes the longest."""
    try:
        return _of_conversation(field, max_bytes) if is_conversation else _of_completion(field, max_bytes)
    except (ValueError, RecursionError):  # the engine will name the mistake
        return Excerpt()


def _of_conversation(field: bytearray, max_bytes: int) -> Excerpt:
    text = bytearray()
    for piece in _texts(msgspec.Raw(field), _DEEPEST_TEXT):
        text += piece.strip()[:max_bytes].encode() + b"\n"  # templates trim a message
        if len(text) >= max_bytes:
            break
    return Excerpt(bytes(text[:max_bytes]))


def _of_completion(field: bytes | bytearray, max_bytes: int) -> Excerpt:
    if field.startswith(b'"'):
        return Excerpt(_decode_text(field)[:max_bytes].encode()[:max_bytes])
    if not field.startswith(b"["):
        return Excerpt()
    commas = field.count(b",")
    if b'"' not in field and field.find(b"[", 1) < 0:
        return Excerpt(token_ids=commas + 1)
    if commas > MAX_VALUES:  # each item that is decoded takes memory
        return Excerpt()
    longest = max(msgspec.json.decode(field, type=list[msgspec.Raw]), key=len)
    if memoryview(longest)[0] == ord("["):
        return Excerpt(token_ids=bytes(longest).count(b",") + 1)
    return _of_completion(bytes(longest), max_bytes)


def _texts(value: msgspec.Raw, depth: int) -> Iterator[str]:
    if memoryview(value)[0] == ord('"'):
        yield _decode_text(value)
    if not depth:
        return
    for item in items_in(value):
        is_rendered = "type" not in item or bytes(item["type"]) in _RENDERED_TYPES
        is_assistants = b"assistant" in bytes(item.get("role", b""))
        keys = [key for key in ("text", "output", "content") if key in item]
        if is_rendered and not is_assistants and len(keys) == 1:
            yield from _texts(item[keys[0]], depth - 1)
