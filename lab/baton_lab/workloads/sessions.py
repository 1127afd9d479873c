"""Reads the coding-agent sessions of kv-cache-tester. One JSON file is one session, and becomes one conversation."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from baton_core.errors import InputError
from baton_lab.text_files import errors_naming, open_text
from baton_lab.workloads.request import MAX_REQUESTS, MAX_TOKENS, Part, Request

LONGEST_PAUSE_SECONDS = 60.0  # people leave a session for hours, which would leave a closed loop's users idle
SYSTEM_PROMPT = Part(0, 8192)  # hash ids cannot show what files share, and every session ran the same agent

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class _Row(msgspec.Struct):
    """A request, or a subagent with requests of its own."""

    type: str = ""
    t: _Seconds | None = None
    input_tokens: _Tokens | None = msgspec.field(default=None, name="in")
    output_tokens: _Tokens | None = msgspec.field(default=None, name="out")
    think_time: _Seconds | None = None
    api_time: _Seconds | None = None
    duration_ms: _Seconds | None = None
    hash_ids: list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]] = []
    requests: list["_Row"] | None = None


class _Session(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    requests: list[_Row]
    hash_id_scope: Literal["local"] = "local"


def session_files(folder: Path) -> list[Path]:
    """In order of name. Hidden files are an editor's or an archiver's."""
    with errors_naming(folder):
        files = sorted(path for path in folder.iterdir() if path.name.lower().endswith((".json", ".json.gz")))
        files = [path for path in files if not path.name.startswith(".")]
        if not files:
            raise InputError("holds no .json file; a folder must have one for each coding-agent session")
    return files


def load_sessions(files: Iterable[str | Path], max_length: int | None = None) -> list[Request]:
    """One conversation for each file, with no start time. Each ends before its first prompt above `max_length`."""
    requests: list[Request] = []
    for number, path in enumerate(files):
        with errors_naming(path):
            requests.extend(_conversation(_read(Path(path)), number, len(requests), max_length or MAX_TOKENS))
        if len(requests) > MAX_REQUESTS:
            raise InputError(f"the sessions hold over {MAX_REQUESTS:,} requests")
    if not requests:
        raise InputError(f"no session starts with a prompt within the length limit of {max_length or MAX_TOKENS:,}")
    return [request.shortened(max_length) for request in requests] if max_length else requests


def _read(path: Path) -> _Session:
    with open_text(path) as file:
        text = file.read()
    try:
        session = msgspec.json.decode(text, type=_Session, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not a coding-agent session: {error}") from None
    if not session.requests:
        raise InputError("holds no requests")
    return session


def _conversation(session: _Session, number: int, index: int, max_length: int) -> Iterator[Request]:
    after = None
    for place, row, pause_seconds in _turns(session.requests, "requests"):
        if row.input_tokens is None or row.output_tokens is None:
            raise InputError(f"{place}: needs both `in` and `out`, its lengths in tokens")
        if row.input_tokens > max_length:
            return
        if (len(row.hash_ids) - 1) * session.block_size >= row.input_tokens > 0:
            raise InputError(
                f"{place}: {len(row.hash_ids)} hash_ids are too many for {row.input_tokens} tokens: "
                f"block_size is {session.block_size}"
            )
        input_tokens = max(1, row.input_tokens)
        parts = _parts(row.hash_ids, session.block_size, input_tokens, number, index)
        at = 0.0 if after is None else min(pause_seconds, LONGEST_PAUSE_SECONDS)
        yield Request(at, input_tokens, max(1, row.output_tokens), parts, after, system_parts=1)
        after = index
        index += 1


def _turns(rows: list[_Row], name: str) -> Iterator[tuple[str, _Row, float]]:
    """Each request with its place in the file and the pause before it. An agent waits for its subagents' requests."""
    last = None
    delegated_seconds = 0.0
    for position, row in enumerate(rows):
        place = f"{name}[{position}]"
        if row.type == "subagent" or row.requests is not None:
            yield from _turns(row.requests or [], f"{place}.requests")
            delegated_seconds += (row.duration_ms or 0) / 1000
            continue
        # The recorded pause includes the subagents' work, which is played here and takes time of its own.
        yield place, row, max(0.0, _pause_seconds(last, row) - delegated_seconds)
        last = row
        delegated_seconds = 0.0


def _pause_seconds(last: _Row | None, row: _Row) -> float:
    if row.think_time is not None:
        return row.think_time
    if last is None or last.t is None or row.t is None:
        return 0.0
    return row.t - last.t - (last.api_time or 0)


def _parts(hash_ids: list[int], block_tokens: int, input_tokens: int, session: int, index: int) -> tuple[Part, ...]:
    """New blocks are numbered in turn, so one part for each run of ids describes a long prompt in a few."""
    if input_tokens <= SYSTEM_PROMPT.tokens:
        return (Part(SYSTEM_PROMPT.id, input_tokens),)
    parts = [SYSTEM_PROMPT]
    start = SYSTEM_PROMPT.tokens
    first = start // block_tokens
    ids = np.array(hash_ids[first:], dtype=np.int64)
    run_ends = [*(np.flatnonzero(np.diff(ids) != 1) + first + 1).tolist(), len(hash_ids)] if ids.size else []
    for run_end in run_ends:
        end = min(run_end * block_tokens, input_tokens)
        parts.append(Part(hash((session, hash_ids[first])), end - start))
        start = end
        first = run_end
    if start < input_tokens:
        parts.append(Part.unshared(index, input_tokens - start))
    return tuple(parts)
