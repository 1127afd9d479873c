"""Bounds the memory that reading a JSON body takes, before any of it is decoded.

An object, list or string can be two bytes of JSON and a hundred of Python. Numbers are not counted, since Baton decodes
no list of them.
"""

from baton_core.errors import InputError

MAX_VALUES = 1_000_000  # a conversation of 200,000 messages
_SLICE_BYTES = 256 * 1024


def check_value_count(body: bytes | bytearray) -> None:
    """Raises InputError if there are too many objects, lists and strings. A key is a string."""
    if len(body) <= 2 * MAX_VALUES:
        return
    quotes = 0
    containers = 0
    open_escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = (open_escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(between_quotes[quotes % 2 :: 2])
        quotes += len(between_quotes) - 1
        containers += outside_strings.count(b"{") + outside_strings.count(b"[")
        if containers + quotes // 2 > MAX_VALUES:
            raise InputError(f"The request body has more than {MAX_VALUES:,} objects, lists and strings.")
