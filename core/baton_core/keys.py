"""The format of an API key file: one key to a line. Blank lines, and lines that begin with `#`, are skipped."""

import json
from pathlib import Path

from baton_core.errors import InputError


def parse_keys(content: bytes, source: str) -> list[str]:
    """`source` names the content in an error, which never quotes a key."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text") from None
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        key = line.strip()
        if not key or key.startswith("#"):
            continue
        if not (key.isascii() and key.isprintable()) or " " in key:
            raise InputError(f"{source}, line {number}: give one key to a line, in ASCII and without spaces")
        keys.append(key)
    return keys


def read_keys(path: Path, field: str) -> list[bytes]:
    """`field` is the setting that names the file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{field}: cannot read {path}: {error.strerror}") from None
    return [key.encode() for key in parse_keys(content, f"{field}: {path}")]
