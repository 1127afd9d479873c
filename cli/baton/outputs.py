"""Writes the files that commands make."""

import os
from pathlib import Path

from baton_core.errors import InputError


def check_writable(path: Path) -> None:
    """Call it before long work, whose result would otherwise be lost."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
