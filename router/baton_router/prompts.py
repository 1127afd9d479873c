"""A prompt as the scheduler sees it. The router has no tokenizer, so it goes by the bytes of the JSON."""

from array import array
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from baton_core.request import COMPLETIONS, Request

_BLOCK_TOKENS = 256
_BYTES_PER_TOKEN = 4  # the scheduler learns how far off this is
_TOKENS_PER_MEDIUM = 1000


class Prompt(NamedTuple):
    tokens: int
    blocks: list[int]  # chained hashes of its full blocks
    fingerprint: int  # of all of it


def describe(request: Request) -> Prompt:
    text = b"".join(request.prompt)
    if request.path == COMPLETIONS and text.startswith(b"[") and not request.whole:
        text = _pack(text)
    tokens = (len(text) - request.media.size_bytes) // _BYTES_PER_TOKEN + request.media.count * _TOKENS_PER_MEDIUM
    # An engine shares no cache between models, adapters or salts.
    digest = xxh3_64_intdigest(repr((request.options.model, request.options.cache_salt)).encode())
    view, size = memoryview(text), _BLOCK_TOKENS * _BYTES_PER_TOKEN
    full = len(text) - len(text) % size
    blocks = [digest := xxh3_64_intdigest(view[start : start + size], digest) for start in range(0, full, size)]
    if request.media.count:  # keep each block at about the same number of tokens
        blocks = blocks[:: max(len(text) // (max(tokens, 1) * _BYTES_PER_TOKEN), 1)]
    return Prompt(max(tokens, 1), blocks, xxh3_64_intdigest(view[full:], digest))


def _pack(token_ids: bytes) -> bytes:
    """Four bytes for each id, so that ids count and slice as text does."""
    try:
        return array("I", msgspec.json.decode(token_ids)).tobytes()
    except (TypeError, OverflowError, ValueError):  # the engine will say what is wrong
        return token_ids
