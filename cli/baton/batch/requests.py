"""The input file."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from baton_core.errors import InputError
from baton_lab.text_files import open_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages")
_MAX_LINE_CHARS = 256 * 2**20


class _Line(msgspec.Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: str = "POST"


@dataclass(frozen=True, slots=True)
class Request:
    custom_id: str | int
    url: str
    body: bytes

    @property
    def result_id(self) -> str:
        """Made from the whole request, so that a result shows which request it answers."""
        whole = msgspec.json.encode([self.custom_id, self.url]) + self.body
        return f"batch_req_{hashlib.blake2b(whole, digest_size=12).hexdigest()}"


def parse_request(text: str) -> Request:
    """Raises InputError with what is wrong with the line."""
    try:
        line = msgspec.json.decode(text, type=_Line)
    except UnicodeError:
        raise InputError("not UTF-8 text") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise InputError(_describe(error, text)) from None
    if line.method.upper() != "POST":
        raise InputError(f"method must be POST, not {line.method!r:.40}")
    if line.url not in ROUTES:
        raise InputError(f"url must be one of {', '.join(ROUTES)}, not {line.url!r:.80}")
    if line.body.get("stream"):
        # A result is one JSON body, however the request was first written.
        line.body.pop("stream")
        line.body.pop("stream_options", None)
    return Request(line.custom_id, line.url, msgspec.json.encode(line.body))


def _describe(error: msgspec.DecodeError, text: str) -> str:
    """Quotes the text at the byte offset that msgspec gives."""
    message = str(error).replace("$.", "")
    offset = re.search(r"\(byte (\d+)\)$", message)
    if not offset:
        return message
    start = int(offset[1])
    excerpt = text.encode()[start : start + 20].decode(errors="ignore")
    return f"{message} at {excerpt!r}"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Bad bytes are kept, so that they spoil only their own line."""
    try:
        with open_text(path, "surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_CHARS), ""), 1):
                if len(line) == _MAX_LINE_CHARS:
                    raise InputError(f"{path}:{number}: the line is over {_MAX_LINE_CHARS >> 20} MiB")
                # Files that were joined together have a byte order mark at each join.
                content = line.removeprefix("\ufeff").strip()
                if content:
                    yield number, content
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
