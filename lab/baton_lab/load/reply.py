"""Reads one reply into its record. This runs for every token, so it decodes only the fields that it needs."""

from typing import Any

import msgspec

from baton_lab.results import Gaps, Record
from baton_router.http.sse import Framer, data_of


class ReplyError(Exception):
    """The reply is an error, or not a whole answer."""


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def is_token(self) -> bool:
        """A token may have no text, so only the chunks that open and close a reply are ruled out for being empty."""
        delta = self.delta
        if self.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content)):
            return True
        return not self.finish_reason and not (delta and delta.role)


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Reply:
    def __init__(self, record: Record, gaps: Gaps) -> None:
        self._record = record
        self._gaps = gaps
        self._framer = Framer()
        self._token_chunks = 0
        self._last_token_at: float | None = None
        self._ended_at: float | None = None
        self._usage = _Usage()

    @property
    def has_usage(self) -> bool:
        return self._usage.completion_tokens is not None

    def feed(self, data: bytes, now: float) -> None:
        """Takes the next bytes of an event stream."""
        for event in self._framer.feed(data):
            payload = data_of(event)
            if payload == b"[DONE]":
                self._ended_at = self._ended_at or now
            elif payload:
                self._time_chunk(self._parse_chunk(payload), now)

    def end_stream(self, now: float) -> None:
        self.feed(b"\n\n", now)  # the last event may lack its blank line
        if self._ended_at is None:
            raise ReplyError("the stream ended before the answer did")
        if not self._token_chunks and not self._usage.completion_tokens:
            raise ReplyError("the stream held no tokens")
        if self._record.first_token_at is None:
            self._record.first_token_at = self._ended_at
        self._finish(self._ended_at, self._token_chunks)

    def read_whole(self, content: bytes, now: float, asked_tokens: int) -> None:
        if not self._parse_chunk(content).choices:
            raise ReplyError("the reply has no choices")
        self._finish(now, asked_tokens)

    def _parse_chunk(self, payload: bytes) -> _Chunk:
        try:
            chunk = _decode(payload)
        except (ValueError, RecursionError) as error:
            raise ReplyError(f"the reply is not in OpenAI's format: {error}") from None
        if chunk.error:
            raise ReplyError(error_message(payload))
        if chunk.choices and chunk.choices[0].finish_reason in ("error", "abort"):
            raise ReplyError(f"the answer ended with finish_reason {chunk.choices[0].finish_reason}")
        self._usage = chunk.usage or self._usage
        return chunk

    def _time_chunk(self, chunk: _Chunk, now: float) -> None:
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.is_token:
            if self._last_token_at is None:
                self._record.first_token_at = now
            else:
                self._gaps.add(now - self._last_token_at)
            self._last_token_at = now
            self._token_chunks += 1
        if choice.finish_reason:
            self._ended_at = now

    def _finish(self, now: float, estimated_tokens: int) -> None:
        record = self._record
        usage = self._usage
        record.finished_at = now
        record.input_tokens = usage.prompt_tokens or record.input_tokens
        record.output_tokens = estimated_tokens if usage.completion_tokens is None else usage.completion_tokens
        record.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None


def error_message(content: bytes) -> str:
    """The message in an OpenAI error, or else the content as it is."""
    try:
        error = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")
    for name in ("error", "message"):
        if isinstance(error, dict):
            error = error.get(name, error)
    return str(error)
