"""A request as a row of any format records it, and how such rows become conversations."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.errors import InputError
from baton_lab.workloads.request import MAX_TOKENS, Message, Part, Request, text_id

# aiperf's names for the two ways to read a session's later rows
LATER_ROWS_ADD = "deltas_without_responses"
ROWS_ARE_WHOLE = "message_array_with_responses"


@dataclass(frozen=True, slots=True)
class Entry:
    place: str
    parts: tuple[Part, ...]
    output_tokens: int
    seconds: float | None = None
    """When it was sent, on the trace's own clock."""
    pause_seconds: float = 0
    """The least time from the answer to its parent."""
    name: str = ""
    parent: str = ""
    """It follows the latest earlier entry of this name."""
    adds_to_parent: bool = False
    """Its parts are only what comes after its parent's prompt and answer."""
    text: tuple[Message, ...] = ()


def to_requests(entries: Sequence[Entry]) -> list[Request]:
    if all(entry.seconds is not None for entry in entries):
        entries = sorted(entries, key=lambda entry: entry.seconds or 0)
    origin = min((entry.seconds for entry in entries if entry.seconds is not None), default=0)
    has_times = entries[0].seconds is not None
    requests: list[Request] = []
    began_at: list[float] = []  # for each request, when its conversation did
    awaiting_turn: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if entry.seconds is not None and not has_times:
            raise InputError(f"{entry.place}: has a timestamp, but the first row has none")
        # A second turn from one parent is a branch, which plays as a conversation of its own.
        after = awaiting_turn.pop(entry.parent, None)
        if entry.name:
            awaiting_turn[entry.name] = index
        if after is None:
            _check_start(entry, has_times)
            began_at.append(round((entry.seconds or 0) - origin, 6))
            requests.append(_request(entry, entry.parts, began_at[index]))
            continue
        began_at.append(began_at[after])
        parts = _grown(requests[after], after, entry) if entry.adds_to_parent else entry.parts
        not_before = 0 if entry.seconds is None else max(0, round(entry.seconds - origin - began_at[index], 6))
        requests.append(_request(entry, parts, entry.pause_seconds, after, not_before))
    return requests


def _check_start(entry: Entry, has_times: bool) -> None:
    if has_times and entry.seconds is None:
        raise InputError(f"{entry.place}: timestamp is missing")
    if entry.pause_seconds:
        raise InputError(f"{entry.place}: delay is the time since the last turn of its session_id, and there is none")


def _grown(parent: Request, parent_index: int, entry: Entry) -> tuple[Part, ...]:
    if entry.parts[0].id == parent.parts[0].id and sum(part.tokens for part in entry.parts) > parent.input_tokens:
        raise InputError(
            f"{entry.place}: with a session_id, input_length is only what a turn adds, but these hash_ids repeat the "
            f"session's start. If each row is a whole prompt, give them the context_mode {ROWS_ARE_WHOLE}"
        )
    answer = Part(text_id(f"the answer to request {parent_index}"), parent.output_tokens)
    return (*parent.parts, answer, *entry.parts)


def _request(
    entry: Entry, parts: tuple[Part, ...], at: float, after: int | None = None, not_before: float = 0
) -> Request:
    input_tokens = sum(part.tokens for part in parts)
    if input_tokens > MAX_TOKENS:
        raise InputError(f"{entry.place}: the prompt, with its earlier turns, has over {MAX_TOKENS:,} tokens")
    return Request(at, input_tokens, entry.output_tokens, parts, after, entry.text, not_before=not_before)
