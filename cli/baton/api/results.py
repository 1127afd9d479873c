"""What a pool returns, and how it is read from vLLM's replies."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from baton.api.connection import WEIGHTS_VERSION
from baton.api.errors import RequestError
from baton_core.errors import BatonError


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens read and written. `cached_tokens` is the part of the prompt that was already in a KV cache."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Logprob:
    """A generated token's log probability, and in `top` those of the likeliest tokens at its position."""

    token: str
    logprob: float
    top: dict[str, float]


@dataclass(frozen=True, slots=True)
class Completion:
    """One of a request's `n` samples, or a streamed piece of it."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Output:
    """The result for one input. If it failed, `error` says why, and reading its text or tokens raises that error."""

    id: str
    finished: bool = True
    completions: list[Completion] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    prompt_logprobs: list[dict[int, float]] = field(default_factory=list, repr=False)
    error: BatonError | None = None
    weights_version: str | None = None

    @property
    def text(self) -> str:
        return self._first.text

    @property
    def token_ids(self) -> list[int]:
        return self._first.token_ids

    @property
    def logprobs(self) -> list[Logprob]:
        return self._first.logprobs

    @property
    def finish_reason(self) -> str | None:
        """`stop`, `length`, `tool_calls`, `abort` or `error`; None until the sample ends."""
        return "error" if self.error else self._first.finish_reason

    @property
    def _first(self) -> Completion:
        if self.error:
            raise self.error
        return self.completions[0]


@dataclass(frozen=True, slots=True)
class Embedding:
    """The result for one input. If it failed, `error` says why, and reading `vector` raises that error."""

    _vector: list[float] = field(default_factory=list, repr=False)
    usage: Usage = field(default_factory=Usage)
    error: BatonError | None = None

    @property
    def vector(self) -> list[float]:
        if self.error:
            raise self.error
        return self._vector


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RequestError(f"the reply is not in vLLM's format: {error!r}") from error


@_reading()
def read_output(id: str, reply: dict[str, Any], *, finished: bool = True) -> Output:
    """From a reply or a stream's chunk. Chat has the prompt's details at the top, and completions in each choice."""
    choices = reply["choices"]
    prompt = {**choices[0], **reply}
    return Output(
        id=id,
        finished=finished,
        completions=sorted(map(_completion, choices), key=lambda completion: completion.index),
        usage=read_usage(reply),
        prompt_token_ids=prompt.get("prompt_token_ids") or [],
        prompt_logprobs=[
            {int(token_id): entry["logprob"] for token_id, entry in (position or {}).items()}
            for position in prompt.get("prompt_logprobs") or []
        ],
        weights_version=reply.get(WEIGHTS_VERSION),
    )


@_reading()
def read_embedding(reply: dict[str, Any]) -> Embedding:
    return Embedding(reply["data"][0]["embedding"], read_usage(reply))


def read_usage(reply: dict[str, Any]) -> Usage:
    usage = reply.get("usage") or {}
    details = usage.get("prompt_tokens_details") or {}
    return Usage(
        prompt_tokens=usage.get("prompt_tokens") or 0,
        completion_tokens=usage.get("completion_tokens") or 0,
        cached_tokens=details.get("cached_tokens") or 0,
    )


def _completion(choice: dict[str, Any]) -> Completion:
    message = choice.get("message") or choice.get("delta") or {}
    return Completion(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        token_ids=choice.get("token_ids") or [],
        logprobs=_logprobs(choice.get("logprobs") or {}),
        finish_reason=choice.get("finish_reason"),
        stop_reason=choice.get("stop_reason"),
        reasoning=message.get("reasoning"),
        tool_calls=message.get("tool_calls") or [],
    )


def _logprobs(logprobs: dict[str, Any]) -> list[Logprob]:
    if "tokens" in logprobs:
        columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return [Logprob(token, logprob, top or {}) for token, logprob, top in columns]
    return [
        Logprob(entry["token"], entry["logprob"], {top["token"]: top["logprob"] for top in entry["top_logprobs"]})
        for entry in logprobs.get("content") or []
    ]
