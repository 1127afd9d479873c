"""Opens the large text files that users bring, however they were saved."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from baton_core.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    with path.open("rb") as file, decoded(file, errors) as text:
        yield text


def decoded(file: io.BufferedReader, errors: str = "strict") -> TextIO:
    """UTF-8 or UTF-16, plain or gzipped. The content tells which, and never the name."""
    content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    return io.TextIOWrapper(content, json.detect_encoding(content.peek(4)), errors)


@contextmanager
def errors_naming(path: Path | str) -> Iterator[None]:
    """Turns whatever goes wrong while a file is read into an InputError that starts with its name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8, plain or gzipped") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
