"""Reads a chunk of chat or completions.

A first chunk lists up to a million prompt ids. Decoding them would hold up every other stream, so they stay JSON.
"""

import re

import msgspec

from baton_router.streams.relay import read_event
from baton_router.streams.shapes import Chunk
from baton_router.streams.tokenizer import is_list_of_ids
from baton_router.streams.transcript import Json

_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[\d)')  # inside a string, the quotes would be escaped


def read_chunk(event: bytes) -> Json:
    """Empty for a comment or `[DONE]`."""
    found = _PROMPT_IDS.search(event)
    end = event.find(b"]", found.end()) + 1 if found else 0
    if not (found and is_list_of_ids(event[found.end() : end])):
        return read_event(event, Chunk)
    chunk = read_event(event[: found.end()] + b"[0]" + event[end:], Chunk)  # `[0]` stands in for the ids meanwhile
    for holder in (chunk, *chunk.get("choices", ())):
        if holder.get("prompt_token_ids") == [0]:
            holder["prompt_token_ids"] = msgspec.Raw(memoryview(event)[found.end() : end])
    return chunk


def prompt_ids_in(chunk: Json, choice: Json) -> bytes:
    """As a `Continuation` has them. Only a stream's first chunk has any."""
    listed = chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
    return msgspec.json.encode(listed).replace(b" ", b"") if listed else b""
