"""Bodies of the type `multipart/form-data` (RFC 7578).

A form is taken apart and written anew, so that whoever gets it cannot find a part in it that was not found here.
"""

import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

MAX_PARTS = 100
_LONGEST_HEAD_BYTES = 1024  # of a part
# The `email` package takes milliseconds over a header with many parameters, and runs any codec that one names.
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r]*)", re.IGNORECASE)
_PARAMETER = re.compile(rb';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;\s]*))')


class FormError(ValueError):
    """The message says what is wrong with the form."""


class Part(NamedTuple):
    name: str
    filename: str | None
    content: bytes | memoryview


class Form(list[bytes | memoryview]):
    """The pieces of a body, which copy no part's content."""

    def __init__(self, parts: Iterable[Part]) -> None:
        boundary = secrets.token_hex(16).encode()
        self.content_type = b"multipart/form-data; boundary=" + boundary
        for part in parts:
            disposition = f'form-data; name="{quote(part.name, safe="[]")}"'
            if part.filename is not None:
                disposition += f'; filename="{quote(part.filename)}"'
            self.append(b"--%b\r\ncontent-disposition: %b\r\n\r\n" % (boundary, disposition.encode()))
            self.extend((part.content, b"\r\n"))
        self.append(b"--%b--\r\n" % boundary)


def read_form(content_type: bytes, body: bytearray) -> list[Part]:
    delimiter = b"\r\n--" + _boundary(content_type)
    start = -2 if body.startswith(delimiter[2:]) else body.find(delimiter)
    if start == -1:
        raise FormError("it lacks the boundary that Content-Type names")
    parts: list[Part] = []
    while not body.startswith(b"--", start + len(delimiter)):
        if len(parts) == MAX_PARTS:
            raise FormError(f"it has more than {MAX_PARTS} parts")
        end = body.find(delimiter, start + len(delimiter))
        if end < 0:
            raise FormError("it ends before its last boundary")
        parts.append(_read_part(body, start + len(delimiter), end))
        start = end
    return parts


def _boundary(content_type: bytes) -> bytes:
    boundary = _parameters(content_type[:_LONGEST_HEAD_BYTES]).get(b"boundary")
    if content_type.partition(b";")[0].strip().lower() != b"multipart/form-data" or not boundary:
        raise FormError("Content-Type must be multipart/form-data, with a boundary")
    return boundary


def _read_part(body: bytearray, start: int, end: int) -> Part:
    head_end = body.find(b"\r\n\r\n", start, min(end, start + _LONGEST_HEAD_BYTES))
    if head_end < 0:
        raise FormError(f"the headers of a part do not end within {_LONGEST_HEAD_BYTES:,} bytes")
    disposition = _DISPOSITION.search(bytes(body[start:head_end]))
    parameters = _parameters(disposition[1]) if disposition else {}
    if not parameters.get(b"name"):
        raise FormError("a part has no name")
    filename = parameters.get(b"filename", parameters.get(b"filename*"))
    return Part(
        parameters[b"name"].decode(errors="replace"),
        None if filename is None else filename.decode(errors="replace"),
        memoryview(body)[head_end + 4 : end],
    )


def _parameters(header: bytes) -> dict[bytes, bytes]:
    return {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(header)}
