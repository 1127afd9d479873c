"""Opens the large text files that users bring, however they were saved."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a byte order mark, plain or gzipped. The content tells which, and never the name."""
    with path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        is_utf16 = content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with io.TextIOWrapper(content, "utf-16" if is_utf16 else "utf-8-sig", errors) as text:
            yield text
