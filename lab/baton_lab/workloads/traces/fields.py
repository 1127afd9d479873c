"""Refuses a field that a format does not have, if its name says that it could change a time or a length.

Tools extend each other's formats freely. Playing such a file without the field would give wrong figures in silence.
"""

import functools
import re

from baton_lab.rows import Row, normalize

_TELLING_WORDS = """
time timestamp ts ms sec second arrival arrived delay wait pause sleep gap interval offset think start
token len length isl osl max repeat n hash block prefix parent session conversation chat
prompt input output text message system instruction tool function context history document reasoning thinking
response completion answer payload extra body image audio video file
"""
_TELLING = frozenset(word + ending for word in _TELLING_WORDS.split() for ending in ("", "s", "es"))
_VAGUE_TIME_WORDS = frozenset({"t", "at", "date", "datetime", "created", "sent", "epoch", "when"})
_NOTHING = re.compile(r"0*([.,]0*)?")


def refuse_unknown(row: Row, format_name: str, known: tuple[str, ...]) -> None:
    for name in _telling_names(row.names, known):
        if row.get(name) and not _NOTHING.fullmatch(row.text(name)):
            row.refuse(
                f"the field {name[:60]!r} may change times or lengths, and Baton does not read it in {format_name}; "
                "remove it to play the rest"
            )


def refuse_other_time(row: Row) -> None:
    """For a row with no timestamp, which would be given a random time in place of one under another name."""
    for name in row.names:
        if _VAGUE_TIME_WORDS.intersection(_words(name)) and row.text(name):
            row.refuse(f"the field {name[:60]!r} may be its time: name it timestamp, in milliseconds, or remove it")


@functools.lru_cache(256)
def id_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Those such as `prompt_id`."""
    return tuple(name for name in names if _words(name)[-1:] in (["id"], ["uuid"]))


@functools.lru_cache(256)
def _telling_names(names: tuple[str, ...], known: tuple[str, ...]) -> list[str]:
    normalized = set(map(normalize, known))
    return [name for name in names if normalize(name) not in normalized and _TELLING.intersection(_words(name))]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
