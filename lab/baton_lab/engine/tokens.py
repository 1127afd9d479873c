"""The simulated model's tokenizer. A token's id is its four bytes, so any text comes back as it went in."""

import codecs
import struct
from collections.abc import Sequence

import xxhash

EOS = 0
VOCABULARY_SIZE = 1 << 32


def encode(text: str) -> list[int]:
    return encode_bytes(text.encode(errors="replace"))


def encode_bytes(text: bytes) -> list[int]:
    # Zero bytes pad a short token, so a NUL in the text becomes a byte that UTF-8 never uses.
    data = text.replace(b"\0", b"\xff")
    data += bytes(-len(data) % 4)
    return list(struct.unpack(f"<{len(data) // 4}I", data))


def decode(tokens: Sequence[int]) -> str:
    return text_bytes(tokens).decode(errors="replace")


def pack(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def block_hashes(tokens: Sequence[int], block_tokens: int, seed: int) -> list[int]:
    """Each full block's hash, which covers all the tokens before it too."""
    data = pack(tokens)
    block_bytes = 4 * block_tokens
    hashes = []
    parent = seed
    for start in range(0, len(data) - block_bytes + 1, block_bytes):
        parent = xxhash.xxh3_64_intdigest(data[start : start + block_bytes], parent)
        hashes.append(parent)
    return hashes


class Detokenizer:
    """Turns output into text a token at a time, holding it back while it ends inside a character."""

    def __init__(self, prompt: Sequence[int] = ()) -> None:
        self._held = b""
        tail = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tail.decode(text_bytes(prompt[-4:]))
        if tail.getstate()[0]:
            # Like vLLM, which repeats the whole of a prompt that ends inside a character.
            self._held = text_bytes(prompt)

    def add(self, token: int) -> str:
        self._held += text_bytes([token])
        text = self._held.decode(errors="replace")
        if text.endswith("\ufffd"):
            return ""
        self._held = b""
        return text


def text_bytes(tokens: Sequence[int]) -> bytes:
    return pack(tokens).translate(None, b"\0").replace(b"\xff", b"\0")
