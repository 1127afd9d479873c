"""A client's request, read just far enough to know what may be done with it.

Fields stay as raw JSON, so a long prompt is never decoded and a field that Baton has never heard of reaches the
engine byte for byte. This module has what vLLM's APIs share. Each has a subclass in `baton_router.routes`.
"""

import codecs
from collections.abc import Callable
from typing import Any, ClassVar, Self

import msgspec

from baton_core.errors import InputError
from baton_core.vllm.media import Media, find_media

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EMBEDDINGS = "/v1/embeddings"

# These name a host that the engine would dial and blocks that it would read (docs/vllm.md, rule 1).
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")

# With one of these the engine keeps state about its output so far, which is lost when that output becomes prompt.
_STATEFUL_FIELDS = frozenset(
    {"tools", "functions", "structured_outputs", "bad_words", "thinking_token_budget", "repetition_detection"}
    | {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "logits_processors", "vllm_xargs"}
)

Fields = dict[str, Any]  # raw JSON as the client sent it, or a value that Baton has put in its place
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Typed(msgspec.Struct):
    """An object of which only the `type` matters."""

    type: str | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(msgspec.Struct):
    """The fields that Baton acts on in every API. vLLM ignores another API's fields, whatever they hold."""

    model: str | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    temperature: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    response_format: Typed | None = None
    truncate_prompt_tokens: int | None = None


class Request:
    path: ClassVar[str]
    # The fields that make up the prompt, in the order in which a chat template lays them out. The last one grows.
    prompt_fields: ClassVar[tuple[str, ...]]
    options_type: ClassVar[type[Options]] = Options
    is_conversation: ClassVar[bool] = True  # otherwise its prompt is plain text or token ids, with no media
    _option_names: ClassVar[frozenset[str]]
    _decode_options: ClassVar[Callable[[bytes], Options]]

    def __init_subclass__(cls) -> None:
        cls._option_names = frozenset(cls.options_type.__struct_fields__)
        # Not strict, because vLLM also takes "2" for 2.
        cls._decode_options = msgspec.json.Decoder(cls.options_type, strict=False).decode

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        known = {name: fields[name] for name in self._option_names & fields.keys()}
        self.options = type(self)._decode_options(msgspec.json.encode(known))
        self.media = find_media(bytes(fields.get(self.prompt_fields[-1], b""))) if self.is_conversation else Media()
        self.whole = self.why_whole()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Drops what a client may not set. Raises InputError for a body that no engine would take."""
        try:
            fields: Fields = decode_fields(body.removeprefix(codecs.BOM_UTF8))
            _drop_transfer_fields(fields)
            return cls(fields)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"The request body is not valid: {error}") from None
        except RecursionError:
            raise InputError("The request body is nested too deeply") from None

    @property
    def prompt(self) -> list[msgspec.Raw]:
        """The JSON of each field that makes up the prompt."""
        return [self.fields[name] for name in self.prompt_fields if name in self.fields]

    @property
    def streams(self) -> bool:
        return bool(self.options.stream)

    @property
    def max_tokens(self) -> int | None:
        return self.options.max_tokens

    @property
    def stops(self) -> list[str]:
        stop = self.options.stop
        if isinstance(stop, str):
            return [stop]
        return stop or []

    @property
    def wants_usage(self) -> bool:
        return bool(self.options.stream_options and self.options.stream_options.include_usage)

    @property
    def wants_logprobs(self) -> bool:
        return self.options.logprobs is not None and self.options.logprobs is not False

    @property
    def is_resumable(self) -> bool:
        """Whether another engine, given the tokens so far as its prompt, would go on as this one would have."""
        options = self.options
        return not (
            self.whole not in (None, "truncation")
            or self.media.count
            or options.echo
            or options.presence_penalty
            or options.frequency_penalty
            or (options.seed is not None and options.temperature != 0)
            or (options.response_format and options.response_format.type != "text")
            or any(self.has(name) for name in _STATEFUL_FIELDS & self.fields.keys())
        )

    def has(self, name: str) -> bool:
        """Whether a field is there, and is neither null nor empty."""
        value = self.fields.get(name)
        return value is not None and (len(value) > 4 or bytes(value) not in (b"null", b"[]", b"{}"))

    def prefill_overrides(self) -> Fields:
        """What makes an engine stop after one token."""
        return {"max_tokens": 1}

    def why_whole(self) -> str | None:
        """Why it must run on a single engine: a handoff would be wrong, or useless (docs/vllm.md, sections 1 and 2)."""
        options = self.options
        if (options.n or 1) > 1 or (options.best_of or 1) > 1 or options.use_beam_search:
            return "several-choices"
        echoes_logprobs = options.echo and (options.logprobs is not None or not options.max_tokens)
        if options.prompt_logprobs is not None or echoes_logprobs:
            return "prompt-logprobs"
        if self.media.remote:
            return "remote-media"
        # The room left for the prompt depends on the length limit, which differs between the two steps.
        if options.truncate_prompt_tokens == -1:
            return "truncation"
        return None


def without_transfer_fields(reply: bytes) -> bytes:
    """An engine's JSON reply, as a client may see it."""
    return msgspec.json.encode(
        {name: value for name, value in decode_fields(reply).items() if name not in TRANSFER_FIELDS}
    )


def _drop_transfer_fields(fields: Fields) -> None:
    for name in TRANSFER_FIELDS:
        fields.pop(name, None)
    extra = fields.get("vllm_xargs")
    if extra and bytes(extra).startswith(b"{"):
        fields["vllm_xargs"] = msgspec.Raw(without_transfer_fields(extra))
