"""Reads Mooncake, Azure and ShareGPT traces. The content tells which one a file is; its name does not matter."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TextIO

import msgspec
import xxhash

from baton_core.errors import InputError
from baton_lab.rows import NoHeaderError, Row, csv_rows, normalize
from baton_lab.text_files import errors_naming, open_text
from baton_lab.workloads.request import BYTES_PER_TOKEN, MAX_REQUESTS, MAX_TOKENS, Message, Part, Request

_MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_LATEST_SECONDS = 1e11  # as a Unix time, the year 5138 in seconds but 1973 in milliseconds
_ASSISTANT_NAMES = ("gpt", "assistant", "chatgpt", "bing", "bard", "model", "ai", "bot", "function_call")
_ROLES = {"system": "system", "developer": "system"} | {normalize(name): "assistant" for name in _ASSISTANT_NAMES}

_HashIds = list[Annotated[int, msgspec.Meta(ge=0)]]


def load_trace(path: str | Path, limit: int | None = None) -> list[Request]:
    """The file's requests, or its first `limit`, in order of arrival from time zero. A ShareGPT file has no times."""
    with errors_naming(path), open_text(Path(path)) as file:
        requests = list(itertools.islice(_requests(_rows(file)), limit or MAX_REQUESTS + 1))
        if not requests:
            raise InputError("holds no requests")
        if len(requests) > MAX_REQUESTS:
            raise InputError(f"holds over {MAX_REQUESTS:,} requests; set `requests` to play its start")
    if requests[0].text:
        return requests
    requests.sort(key=lambda request: request.at)
    return [replace(request, at=round(request.at - requests[0].at, 6)) for request in requests]


def _rows(file: TextIO) -> Iterator[Row]:
    blank = 0
    first = file.readline()
    while first.isspace():
        blank += 1
        first = file.readline()
    lines = itertools.chain(["\n"] * blank, [first], file)
    if first.lstrip().startswith("["):
        for number, item in enumerate(_json("the JSON list", first + file.read()), 1):
            yield Row.from_json(f"item {number}", item)
    elif first.lstrip().startswith("{"):
        for number, line in enumerate(lines, 1):
            # Files that were joined together have a byte order mark at each join.
            text = line.removeprefix("\ufeff").strip()
            if text:
                yield Row.from_json(f"line {number}", _json(f"line {number}", text))
    elif first:
        try:
            yield from csv_rows(lines, _AZURE_COLUMNS)
        except NoHeaderError:
            raise InputError(
                f"starts with {first.strip()[:60]!r}, which is not JSON, and has no header. "
                f"A trace is Azure CSV ({', '.join(_AZURE_COLUMNS)}), Mooncake JSONL, or ShareGPT JSON or JSONL"
            ) from None


def _json(place: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{place}: {error}; a trace has one JSON object on each line, or one list of them") from None


def _requests(rows: Iterable[Row]) -> Iterator[Request]:
    """The first row decides the format."""
    count = 0
    read = None
    for row in rows:
        if read is None:
            read = _reader_for(row)
        for request in read(row, count):
            count += 1
            yield request
    if read is _sharegpt and not count:
        raise InputError(
            f"holds no answer, which is a turn from one of {', '.join(_ASSISTANT_NAMES)} that follows a question"
        )


def _reader_for(row: Row) -> Callable[[Row, int], Iterator[Request]]:
    if "conversations" in row.fields or "messages" in row.fields:
        return _sharegpt
    if "contexttokens" in row.fields:
        return _azure
    return _mooncake


def _mooncake(row: Row, index: int) -> Iterator[Request]:
    input_tokens = _tokens(row, "input_length")
    try:
        hashes = msgspec.convert(row.get("hash_ids") or [], _HashIds, strict=False)
    except msgspec.ValidationError:
        row.refuse("hash_ids must be a list of whole numbers, none negative")
    if len(hashes) > math.ceil(input_tokens / _MOONCAKE_BLOCK_TOKENS):
        row.refuse(
            f"{len(hashes)} hash_ids are too many for {input_tokens} tokens: each stands for {_MOONCAKE_BLOCK_TOKENS}"
        )
    parts = []
    room = input_tokens
    for block_hash in hashes:
        parts.append(Part(block_hash, min(room, _MOONCAKE_BLOCK_TOKENS)))
        room -= _MOONCAKE_BLOCK_TOKENS
    if room > 0:
        parts.append(_unshared(index, room))
    yield Request(row.number("timestamp") / 1000, input_tokens, _tokens(row, "output_length"), tuple(parts))


def _azure(row: Row, index: int) -> Iterator[Request]:
    input_tokens = _tokens(row, "ContextTokens")
    yield Request(_seconds(row), input_tokens, _tokens(row, "GeneratedTokens"), (_unshared(index, input_tokens),))


def _sharegpt(row: Row, index: int) -> Iterator[Request]:
    """One request for each answer, whose prompt is all that was said before it."""
    turns = row.get("conversations", "messages")
    if not isinstance(turns, list):
        row.refuse("conversations must be a list of turns")
    history: list[Message] = []
    parts: list[Part] = []
    after = None
    for number, turn in enumerate(turns, 1):
        message = _message(Row.from_json(f"{row.place}: turn {number}", turn))
        if not message.content.strip() or (message.role == "assistant" and not history):
            continue
        tokens = math.ceil(len(message.content.encode()) / BYTES_PER_TOKEN)
        if message.role == "assistant" and history[-1].role == "user":
            yield Request(0.0, sum(part.tokens for part in parts), tokens, tuple(parts), after, tuple(history))
            after = index
            index += 1
        history.append(message)
        parts.append(Part(xxhash.xxh3_64_intdigest("\n".join(message).encode()), tokens))


def _message(turn: Row) -> Message:
    """A tool call counts as the text of an answer, and a tool's result as the user's."""
    speaker = turn.get("from", "role")
    content = turn.get("value", "content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            turn.refuse("has a part that is not text, whose length in tokens cannot be told")
        content = "\n".join(map(str, texts))
    calls = turn.get("tool_calls")
    if calls and isinstance(content, str | None):
        content = (content or "") + msgspec.json.encode(calls).decode()
    if not isinstance(speaker, str) or not isinstance(content, str):
        turn.refuse("needs `from` and `value` (or `role` and `content`), both text")
    return Message(_ROLES.get(normalize(speaker), "user"), content)


def _unshared(index: int, tokens: int) -> Part:
    # Python hashes -1 and -2 alike.
    return Part(-2 - index, tokens)


def _tokens(row: Row, name: str) -> int:
    # An engine reads and writes at least one token, whatever a log says.
    return max(1, row.whole_number(name, 0, MAX_TOKENS))


def _seconds(row: Row) -> float:
    text = row.text("TIMESTAMP")
    if re.fullmatch(r"[0-9]*[.,]?[0-9]*", text):
        seconds = row.number("TIMESTAMP")
        if seconds > _LATEST_SECONDS:
            row.refuse(f"TIMESTAMP must be in seconds, and {text[:40]} looks like milliseconds or finer")
        return seconds
    try:
        moment = datetime.fromisoformat(text.upper().replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        row.refuse(f"TIMESTAMP must be seconds or like 2023-11-16 18:17:03.98, not {text[:40]!r}")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
