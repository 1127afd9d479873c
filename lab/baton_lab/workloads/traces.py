"""Reads Mooncake, Azure and ShareGPT traces. The content tells which one a file is; its name does not matter."""

import csv
import itertools
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TextIO

import msgspec
import xxhash

from baton_core.errors import InputError
from baton_lab.text_files import open_text
from baton_lab.workloads.request import BYTES_PER_TOKEN, MAX_REQUESTS, MAX_TOKENS, Message, Part, Request

_MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_ANSWERERS = {"gpt", "assistant", "chatgpt", "bing", "bard", "model"}

# A record's place in the file, such as "line 3", and its fields by their names in lower case.
_Row = tuple[str, dict[str, Any]]
_HashIds = list[Annotated[int, msgspec.Meta(ge=0)]]


def load_trace(path: str | Path, limit: int | None = None) -> list[Request]:
    """The file's requests, or its first `limit`, in order of arrival from time zero. A ShareGPT file has no times."""
    try:
        with open_text(Path(path)) as file:
            requests = list(itertools.islice(_requests(_rows(file)), limit or MAX_REQUESTS + 1))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8, plain or gzipped") from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not requests:
        raise InputError(f"{path}: holds no requests")
    if len(requests) > MAX_REQUESTS:
        raise InputError(f"{path}: holds over {MAX_REQUESTS:,} requests; set `requests` to play its start")
    if requests[0].text:
        return requests
    requests.sort(key=lambda request: request.at)
    return [replace(request, at=round(request.at - requests[0].at, 6)) for request in requests]


def _rows(file: TextIO) -> Iterator[_Row]:
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    number, first = next(lines, (0, ""))
    if first.lstrip().startswith("["):
        for position, item in enumerate(_json("the JSON list", first + file.read()), 1):
            yield _row(f"item {position}", item)
    elif first.lstrip().startswith("{"):
        for position, line in itertools.chain([(number, first)], lines):
            yield _row(f"line {position}", _json(f"line {position}", line))
    elif first:
        yield from _csv_rows(itertools.chain([(number, first)], lines))


def _json(place: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{place}: {error}; a trace has one JSON object on each line, or one list of them") from None


def _row(place: str, item: object) -> _Row:
    if not isinstance(item, dict):
        raise InputError(f"{place}: expected an object with named fields")
    return place, {_key(name): value for name, value in item.items()}


def _key(name: str) -> str:
    return name.strip().lower().replace(" ", "").replace("_", "")


def _csv_rows(lines: Iterator[tuple[int, str]]) -> Iterator[_Row]:
    # Spreadsheets leave rows of bare separators, and Excel may name the separator on a line of its own.
    lines = (each for each in lines if not re.fullmatch(r'[\s,;|"]*|sep=.\s*', each[1]))
    _, header = next(lines, (0, ""))
    delimiter = max(",;\t|", key=header.count)

    def cells(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    names = [_key(name) for name in cells(header)]
    for column in _AZURE_COLUMNS:
        if names.count(_key(column)) != 1:
            raise InputError(
                f"starts with {header.strip()[:60]!r}, which is neither JSON nor a header with one {column} column. "
                f"A trace is Azure CSV ({', '.join(_AZURE_COLUMNS)}), Mooncake JSONL, or ShareGPT JSON or JSONL"
            )
    for number, line in lines:
        values = cells(line)
        if any(value.strip() for value in values[len(names) :]):
            raise InputError(f"line {number}: has {len(values)} cells, but the header has {len(names)}")
        yield f"line {number}", dict(zip(names, values, strict=False))


def _requests(rows: Iterable[_Row]) -> Iterator[Request]:
    count = 0
    reader = None
    for place, fields in rows:
        try:
            if reader is None:
                is_chat = "conversations" in fields or "messages" in fields
                reader = _sharegpt if is_chat else _azure if "contexttokens" in fields else _mooncake
            for request in reader(fields, count):
                count += 1
                yield request
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def _mooncake(fields: dict[str, Any], index: int) -> Iterator[Request]:
    input_tokens = room = _tokens(fields, "input_length")
    try:
        hashes = msgspec.convert(fields.get("hashids") or [], _HashIds, strict=False)
    except msgspec.ValidationError:
        raise InputError("hash_ids must be a list of whole numbers, none negative") from None
    if len(hashes) > math.ceil(input_tokens / _MOONCAKE_BLOCK_TOKENS):
        raise InputError(
            f"{len(hashes)} hash_ids are too many for {input_tokens} tokens: each stands for {_MOONCAKE_BLOCK_TOKENS}"
        )
    parts = []
    for each in hashes:
        parts.append(Part(each, min(room, _MOONCAKE_BLOCK_TOKENS)))
        room -= _MOONCAKE_BLOCK_TOKENS
    if room > 0:
        parts.append(_unshared(index, room))
    yield Request(_number(fields, "timestamp") / 1000, input_tokens, _tokens(fields, "output_length"), tuple(parts))


def _azure(fields: dict[str, Any], index: int) -> Iterator[Request]:
    input_tokens = _tokens(fields, "ContextTokens")
    yield Request(_time(fields), input_tokens, _tokens(fields, "GeneratedTokens"), (_unshared(index, input_tokens),))


def _sharegpt(fields: dict[str, Any], index: int) -> Iterator[Request]:
    """One request for each answer, whose prompt is all that was said before it."""
    turns = fields.get("conversations", fields.get("messages"))
    if not isinstance(turns, list):
        raise InputError("conversations must be a list of turns")
    said: list[Message] = []
    parts: list[Part] = []
    after = None
    for number, turn in enumerate(turns, 1):
        message = _message(*_row(f"turn {number}", turn))
        if not message.content.strip() or (message.role == "assistant" and not said):
            continue
        tokens = math.ceil(len(message.content.encode()) / BYTES_PER_TOKEN)
        if message.role == "assistant" and said[-1].role == "user":
            yield Request(0.0, sum(part.tokens for part in parts), tokens, tuple(parts), after, tuple(said))
            after, index = index, index + 1
        said.append(message)
        parts.append(Part(xxhash.xxh3_64_intdigest("\n".join(message).encode()), tokens))


def _message(place: str, fields: dict[str, Any]) -> Message:
    speaker, content = fields.get("from", fields.get("role")), fields.get("value", fields.get("content"))
    if not isinstance(speaker, str) or not isinstance(content, str):
        raise InputError(f"{place}: needs `from` and `value` (or `role` and `content`), both text")
    speaker = _key(speaker)
    return Message("assistant" if speaker in _ANSWERERS else "system" if speaker == "system" else "user", content)


def _unshared(index: int, tokens: int) -> Part:
    # Python hashes -1 and -2 alike.
    return Part(-2 - index, tokens)


def _number(fields: dict[str, Any], name: str) -> float:
    value = fields.get(_key(name))
    if value is None or not str(value).strip():
        raise InputError(f"{name} is missing")
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{name} must be a plain number, zero or more, not {str(value)[:40]!r}")
    return number


def _tokens(fields: dict[str, Any], name: str) -> int:
    number = _number(fields, name)
    written = str(fields[_key(name)]).strip()
    if not number.is_integer() or number > MAX_TOKENS or re.fullmatch(r"\d{1,3}\.000", written):
        raise InputError(f"{name} must be a whole number up to {MAX_TOKENS}, with no separators, not {written[:40]!r}")
    # An engine reads and writes at least one token, whatever a log says.
    return max(1, int(number))


def _time(fields: dict[str, Any]) -> float:
    text = str(fields.get("timestamp", "")).strip()
    if re.fullmatch(r"[0-9]*\.?[0-9]*", text):
        return _number(fields, "TIMESTAMP")
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise InputError(f"TIMESTAMP must be seconds or like 2023-11-16 18:17:03.98, not {text[:40]!r}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
