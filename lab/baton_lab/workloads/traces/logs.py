"""The formats with one row for each request: Mooncake and aiperf's additions, Bailian, Azure, BurstGPT and Vidur."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

import msgspec

from baton_lab.rows import Row, normalize
from baton_lab.workloads.request import MAX_TOKENS, Message, Part
from baton_lab.workloads.traces import chats
from baton_lab.workloads.traces.entries import LATER_ROWS_ADD, ROWS_ARE_WHOLE, Entry
from baton_lab.workloads.traces.fields import refuse_other_time, refuse_unknown
from baton_lab.workloads.traces.hashes import runs

CSV_COLUMNS = {
    "Azure": ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    "BurstGPT": ("Timestamp", "Request tokens", "Response tokens"),
    "Vidur": ("arrived_at", "num_prefill_tokens", "num_decode_tokens"),
}
_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_LATEST_SECONDS = 1e11  # as a Unix time, the year 5138 in seconds but 1973 in milliseconds
_MOONCAKE_PROMPTS = ("input_length", "text_input", "messages")
_NO_ID = ("-1", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n")  # as tools write an empty cell

_HashIds = list[Annotated[int, msgspec.Meta(ge=0)]]


class _Format(NamedTuple):
    name: str
    marks: tuple[str, ...]  # fields that no later format has
    fields: tuple[str, ...]  # those that are read, or that only restate the others or report how serving went
    read: Callable[[Row, int], Entry]


def entries(first: Row, rows: Iterable[Row]) -> Iterator[Entry]:
    marked = (each for each in _FORMATS if any(normalize(mark) in first.fields for mark in each.marks))
    found = next(marked, None)
    if found is None:
        first.refuse(
            f"has the fields {', '.join(first.names)[:200] or 'of no format'}. A row of a JSON trace needs "
            "input_length and output_length (Mooncake, Bailian), or conversations or messages (ShareGPT)"
        )
    for index, row in enumerate(rows):
        refuse_unknown(row, found.name, found.fields)
        yield found.read(row, index)


def _mooncake(row: Row, index: int) -> Entry:
    given = [name for name in _MOONCAKE_PROMPTS if row.get(name) is not None]
    if len(given) > 1:
        row.refuse(f"has both {given[0]} and {given[1]}, and only one can be the prompt")
    if row.get("hash_ids") and given not in ([], ["input_length"]):
        row.refuse(f"hash_ids go with input_length, not with {given[0]}")
    if row.get("tools") and given != ["messages"]:
        row.refuse("tools go with messages")
    if not row.text("timestamp"):
        refuse_other_time(row)
    text: tuple[Message, ...] = ()
    if given == ["messages"]:
        text = tuple(chats.messages_of(row))
        if not text:
            row.refuse("messages holds no text")
        parts = tuple(map(chats.part_for, text))
    elif given == ["text_input"]:
        parts = (chats.part_for(Message("user", row.text("text_input"))),)
    else:
        parts = _hashed_parts(row, index, _MOONCAKE_BLOCK_TOKENS)
    mode = row.text("context_mode") or (ROWS_ARE_WHOLE if text else LATER_ROWS_ADD)
    if mode != ROWS_ARE_WHOLE and (text or mode != LATER_ROWS_ADD):
        row.refuse(f"context_mode must be {ROWS_ARE_WHOLE} or, without messages, {LATER_ROWS_ADD}, not {mode[:40]!r}")
    return Entry(
        row.place,
        parts,
        _tokens(row, "output_length"),
        seconds=row.number("timestamp") / 1000 if row.text("timestamp") else None,
        pause_seconds=row.number("delay") / 1000 if row.text("delay") else 0,
        name=_id(row, "session_id"),
        parent=_id(row, "session_id"),
        adds_to_parent=mode == LATER_ROWS_ADD,
        text=text,
    )


def _bailian(row: Row, index: int) -> Entry:
    return Entry(
        row.place,
        _hashed_parts(row, index, _BAILIAN_BLOCK_TOKENS),
        _tokens(row, "output_length"),
        _seconds(row, "timestamp"),
        name=_id(row, "chat_id"),
        parent=_id(row, "parent_chat_id"),
    )


def _table(name: str, *other_fields: str) -> _Format:
    time, prompt, answer = CSV_COLUMNS[name]

    def read(row: Row, index: int) -> Entry:
        parts = (Part.unshared(index, _tokens(row, prompt)),)
        session = _id(row, "Session ID")
        return Entry(row.place, parts, _tokens(row, answer), _seconds(row, time), name=session, parent=session)

    return _Format(f"the {name} format", (prompt,), (time, prompt, answer, *other_fields), read)


_HASHED_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids", "block_size")
_FORMATS = (
    _table("Azure"),
    _table("BurstGPT", "Session ID", "Elapsed time", "Total tokens"),
    _table("Vidur", "num_total_tokens"),
    _Format(
        "the Bailian format", ("chat_id", "parent_chat_id"), (*_HASHED_FIELDS, "chat_id", "parent_chat_id"), _bailian
    ),
    _Format(
        "the Mooncake format",
        (*_MOONCAKE_PROMPTS, "output_length"),
        (*_HASHED_FIELDS, *_MOONCAKE_PROMPTS, "tools", "session_id", "delay", "context_mode"),
        _mooncake,
    ),
)


def _hashed_parts(row: Row, index: int, block_tokens: int) -> tuple[Part, ...]:
    input_tokens = _tokens(row, "input_length")
    if row.text("block_size"):
        block_tokens = row.whole_number("block_size", 1, MAX_TOKENS)
    try:
        hash_ids = msgspec.convert(row.get("hash_ids") or [], _HashIds, strict=False)
    except msgspec.ValidationError:
        row.refuse("hash_ids must be a list of whole numbers, none negative")
    if len(hash_ids) > math.ceil(input_tokens / block_tokens):
        row.refuse(
            f"{len(hash_ids)} hash_ids are too many for {input_tokens} tokens: "
            f"each stands for {block_tokens}, unless the row gives a block_size"
        )
    # Where each part is one of Mooncake's blocks, the simulator can use blocks of that size too, which is faster.
    stretches = [(each, 1) for each in hash_ids] if block_tokens == _MOONCAKE_BLOCK_TOKENS else runs(hash_ids)
    parts = []
    room = input_tokens
    for first_id, blocks in stretches:
        parts.append(Part(first_id, min(room, blocks * block_tokens)))
        room -= blocks * block_tokens
    if room > 0:
        parts.append(Part.unshared(index, room))
    return tuple(parts)


def _id(row: Row, name: str) -> str:
    # A data frame saves whole numbers as 7.0 once their column has a gap.
    text = row.text(name).removesuffix(".0")
    return "" if text.lower() in _NO_ID else text


def _tokens(row: Row, name: str) -> int:
    # An engine reads and writes at least one token, whatever a log says.
    return max(1, row.whole_number(name, 0, MAX_TOKENS))


def _seconds(row: Row, name: str) -> float:
    text = row.text(name)
    if re.fullmatch(r"[0-9]*[.,]?[0-9]*([eE][-+]?[0-9]+)?", text):
        seconds = row.number(name)
        if seconds > _LATEST_SECONDS:
            row.refuse(f"{name} must be in seconds, and {text[:40]} looks like milliseconds or finer")
        return seconds
    try:
        moment = datetime.fromisoformat(text.upper().replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        row.refuse(f"{name} must be seconds or like 2023-11-16 18:17:03.98, not {text[:40]!r}")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
