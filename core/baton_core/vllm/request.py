"""A client's request, read just far enough to know what may be done with it.

Fields stay as raw JSON, so a long prompt is never decoded and a field that Baton has never heard of reaches the
engine byte for byte.
"""

import codecs
from dataclasses import dataclass
from typing import Any

import msgspec

from baton_core.errors import InputError
from baton_core.vllm.media import Media, find_media

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EMBEDDINGS = "/v1/embeddings"

# The fields that make up the prompt, in the order in which a chat template lays them out. The last one grows.
_PROMPT_FIELDS = {
    CHAT: ("tools", "messages"),
    COMPLETIONS: ("prompt",),
    RESPONSES: ("tools", "instructions", "input"),
    MESSAGES: ("tools", "system", "messages"),
}
# These name a host that the engine would dial and blocks that it would read (docs/vllm.md, rule 1).
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_DEFAULT_COMPLETION_TOKENS = 16

Fields = dict[str, Any]  # raw JSON as the client sent it, or a value that Baton has put in its place
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Typed(msgspec.Struct):
    type: str | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(msgspec.Struct):
    """The fields that Baton itself acts on."""

    model: str | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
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
    response_format: _Typed | None = None
    thinking: _Typed | None = None
    tool_choice: _Typed | None = None
    truncate_prompt_tokens: int | None = None
    truncation: str | None = None
    background: bool | None = None
    previous_response_id: str | None = None


# On any other route vLLM ignores these, whatever they hold, and so must Baton.
_ONLY_ON = {
    "max_completion_tokens": CHAT,
    **dict.fromkeys(("thinking", "tool_choice"), MESSAGES),
    **dict.fromkeys(("max_output_tokens", "truncation", "background", "previous_response_id"), RESPONSES),
}
_OPTION_NAMES = {
    path: frozenset(name for name in Options.__struct_fields__ if _ONLY_ON.get(name, path) == path)
    for path in (*_PROMPT_FIELDS, EMBEDDINGS)
}
# Not strict, because vLLM also takes "2" for 2.
_decode_options = msgspec.json.Decoder(Options, strict=False).decode
_decode_tools = msgspec.json.Decoder(list[_Typed] | None).decode

# With one of these the engine keeps state about its output so far, which is lost when that output becomes prompt.
_STATEFUL_FIELDS = frozenset(
    {"tools", "functions", "structured_outputs", "bad_words", "thinking_token_budget", "repetition_detection"}
    | {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "logits_processors", "vllm_xargs"}
)


@dataclass(slots=True)
class Request:
    path: str
    fields: Fields
    options: Options
    media: Media
    whole: str | None  # why it must run on a single engine

    @property
    def prompt(self) -> list[msgspec.Raw]:
        """The JSON of each field that makes up the prompt."""
        return [self.fields[name] for name in _PROMPT_FIELDS.get(self.path, ("input",)) if name in self.fields]

    @property
    def max_tokens(self) -> int | None:
        options = self.options
        if self.path == COMPLETIONS:
            return _DEFAULT_COMPLETION_TOKENS if options.max_tokens is None else options.max_tokens
        return options.max_completion_tokens or options.max_output_tokens or options.max_tokens

    @property
    def stops(self) -> list[str]:
        stop = self.options.stop
        return [stop] if isinstance(stop, str) else stop or []

    @property
    def wants_usage(self) -> bool:
        return bool(self.options.stream_options and self.options.stream_options.include_usage)

    @property
    def wants_logprobs(self) -> bool:
        return self.options.logprobs is not None and self.options.logprobs is not False

    def is_resumable(self, *, parsers: bool) -> bool:
        """Whether another engine, given the tokens so far as its prompt, would go on as this one would have."""
        options = self.options
        return not (
            self.path not in (CHAT, COMPLETIONS)
            or (parsers and self.path == CHAT)
            or self.whole not in (None, "truncation")
            or self.media.count
            or options.echo
            or options.presence_penalty
            or options.frequency_penalty
            or (options.seed is not None and options.temperature != 0)
            or (options.response_format and options.response_format.type != "text")
            or any(_is_set(self.fields[name]) for name in _STATEFUL_FIELDS & self.fields.keys())
        )


def read_request(path: str | None, body: bytes) -> Request:
    """Parse a JSON body and drop what a client may not set. Raises InputError for a body that no engine would take.

    With no path, the body's fields say which API it is for.
    """
    try:
        fields: Fields = decode_fields(body.removeprefix(codecs.BOM_UTF8))
        path = path or (CHAT if "messages" in fields else RESPONSES if "input" in fields else COMPLETIONS)
        _drop_transfer_fields(fields)
        known = {name: fields[name] for name in _OPTION_NAMES[path] & fields.keys()}
        options = _decode_options(msgspec.json.encode(known))
        names = _PROMPT_FIELDS.get(path)
        prompt = bytes(fields.get(names[-1], b"")) if names else b""
        media = Media() if path == COMPLETIONS else find_media(prompt)
        whole = _why_whole(path, fields, options, prompt, media) if names else "no-generation"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The request body is not valid: {error}") from None
    except RecursionError:
        raise InputError("The request body is nested too deeply") from None
    return Request(path, fields, options, media, whole)


def without_transfer_fields(reply: bytes) -> bytes:
    """An engine's JSON reply, as a client may see it."""
    return msgspec.json.encode(
        {name: value for name, value in decode_fields(reply).items() if name not in TRANSFER_FIELDS}
    )


def _drop_transfer_fields(fields: Fields) -> None:
    for name in TRANSFER_FIELDS:
        fields.pop(name, None)
    if (extra := fields.get("vllm_xargs")) and bytes(extra).startswith(b"{"):
        kept = {name: value for name, value in decode_fields(extra).items() if name not in TRANSFER_FIELDS}
        fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(kept))


def _why_whole(path: str, fields: Fields, options: Options, prompt: bytes, media: Media) -> str | None:
    """What would make a handoff wrong, or useless (docs/vllm.md, sections 1 and 2)."""
    if (options.n or 1) > 1 or (options.best_of or 1) > 1 or options.use_beam_search:
        return "several-choices"
    if path == COMPLETIONS and (_is_prompt_list(prompt) or _is_set(fields.get("prompt_embeds"))):
        return "prompt-list"
    if options.prompt_logprobs is not None or (
        options.echo and (options.logprobs is not None or not options.max_tokens)
    ):
        return "prompt-logprobs"
    if media.remote:
        return "remote-media"
    # The room left for the prompt depends on the length limit, which differs between the two steps.
    if options.truncate_prompt_tokens == -1 or options.truncation == "auto":
        return "truncation"
    # The engine keeps this conversation itself, or runs a tool and generates again with the same handoff.
    if path == RESPONSES and (options.background or options.previous_response_id or _has_builtin_tool(fields)):
        return "stateful"
    # On Messages the engine parses a named tool's arguments, and fails on the one token of a prefill step.
    if options.tool_choice and options.tool_choice.type == "tool":
        return "named-tool"
    return None


def _is_prompt_list(prompt: bytes) -> bool:
    """A flat list of token ids is one prompt."""
    return prompt.startswith(b"[") and (b'"' in prompt or prompt.find(b"[", 1) > 0)


def _has_builtin_tool(fields: Fields) -> bool:
    return any(tool.type != "function" for tool in _decode_tools(fields.get("tools", b"null")) or ())


def _is_set(value: msgspec.Raw | None) -> bool:
    return value is not None and (len(value) > 4 or bytes(value) not in (b"null", b"[]", b"{}"))
