"""Finds the line of an engine's log that says why it stopped."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(r"^(\([\w ]+ pid=\d+\) ?)?([A-Z]+ [-\d]+ [:\d]+ \[[^\]]+\] ?)?")
_FAILURE = re.compile(r"[\w.]*(Error|Exception): |[\w ]+: error: ")
# Each process above the one that failed adds an exception of its own.
_ECHO = re.compile(r"root cause|initialization failed|failed to start|EngineDeadError|died unexpectedly", re.IGNORECASE)


def lines(log: str) -> list[str]:
    """The lines that say something, without vLLM's prefixes or any control character."""
    bare = (_PREFIX.sub("", line) for line in _COLOUR.sub("", log).splitlines())
    return ["".join(filter(str.isprintable, line)).strip() for line in bare if line.strip()]


def cause(log: str) -> str | None:
    """The last failure that is not an echo of another, or None if the log shows none."""
    messages = lines(log)
    failures = [index for index, line in enumerate(messages) if _FAILURE.match(line)]
    if not failures:
        return None
    index = max(failures, key=lambda index: (not _ECHO.search(messages[index]), index))
    count = 2 if "validation error" in messages[index] else 1  # pydantic gives the reason on the next line
    return " ".join(messages[index : index + count]).partition(" [type=")[0][:600]
