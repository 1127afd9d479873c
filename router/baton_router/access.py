"""API keys: those that clients present, and the one that the router presents to engines."""

import hashlib
import hmac
import json
from pathlib import Path

from baton_core.errors import InputError
from baton_router.refusal import Refusal


def read_keys(path: Path, field: str) -> list[bytes]:
    """One key to a line. Blank lines, and lines that begin with `#`, are skipped."""
    try:
        content = path.read_bytes()
        lines = [line.strip() for line in content.decode(json.detect_encoding(content)).splitlines()]
    except OSError as error:
        raise InputError(f"{field}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{field}: {path} is not UTF-8 text") from None
    keys = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    for number, key in keys.items():
        if not (key.isascii() and key.isprintable()) or " " in key:
            raise InputError(f"{field}: {path}, line {number}: give one key to a line, in ASCII and without spaces")
    return [key.encode() for key in keys.values()]


class Keys:
    """The keys that are let in. With None anyone is, and with an empty list nobody."""

    def __init__(self, keys: list[bytes] | None) -> None:
        self._digests = None if keys is None else [hashlib.sha256(key).digest() for key in keys]

    @property
    def required(self) -> bool:
        return self._digests is not None

    def check(self, headers: dict[bytes, bytes]) -> None:
        if self._digests is None:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        # Anthropic's clients send x-api-key. Comparing digests hides a key's length as well as its content.
        given = hashlib.sha256(
            token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        ).digest()
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            raise Refusal(401, "invalid_api_key", "The API key is missing or wrong.")
