"""The keyword arguments of each call. Names and meanings are vLLM's, unless a docstring says otherwise."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from baton_core.errors import InputError

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class StructuredOutputs(TypedDict, total=False):
    """One constraint on the output."""

    json: str | Mapping[str, Any] | type
    """A JSON schema, or a pydantic model."""
    regex: str
    choice: Sequence[str]
    grammar: str
    json_object: bool
    structural_tag: str
    disable_any_whitespace: bool
    disable_additional_properties: bool
    whitespace_pattern: str


class RequestOptions(TypedDict, total=False):
    adapter: str | None
    """The name of one of the pool's LoRA adapters."""
    priority: int
    """The place in the router's queue. Lower goes first."""
    extra_body: Mapping[str, Any] | None
    """More request fields, sent unchecked."""
    add_special_tokens: bool
    cache_salt: str | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None


class EmbedOptions(RequestOptions, total=False):
    """The keyword arguments of `embed`."""

    dimensions: int | None
    use_activation: bool | None


class SamplingOptions(RequestOptions, total=False):
    """The keyword arguments of `generate`."""

    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    repetition_detection: Mapping[str, int] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool
    ignore_eos: bool
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str]
    logprobs: int | None
    """How many of the likeliest tokens to report beside the chosen one, for chat too."""
    prompt_logprobs: int | None
    logprob_token_ids: Sequence[int] | None
    return_tokens_as_token_ids: bool
    skip_special_tokens: bool
    spaces_between_special_tokens: bool
    structured_outputs: StructuredOutputs | None
    use_beam_search: bool
    length_penalty: float
    thinking_token_budget: int | None
    stream_interval: int | None
    watermarking: bool | None
    vllm_xargs: Mapping[str, Any] | None


class TemplateOptions(TypedDict, total=False):
    chat_template: str | None
    """Jinja text. The engines need `--trust-request-chat-template`."""
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None


class ChatOptions(SamplingOptions, TemplateOptions, total=False):
    """The keyword arguments of `chat`."""

    tool_choice: str | Mapping[str, Any]
    reasoning_effort: str | None
    mm_processor_kwargs: Mapping[str, Any] | None


def check_names(given: Iterable[str], known: Collection[str], kind: str = "option") -> None:
    """vLLM ignores a field that it does not know, so a misspelt one would change the answer without a word."""
    for name in given:
        if name in known:
            continue
        if name.startswith("guided_"):
            hint = f": vLLM now takes structured_outputs={{{name.removeprefix('guided_')!r}: ...}}"
        else:
            hint = "".join(f": did you mean {match!r}?" for match in difflib.get_close_matches(name, known, n=1))
        raise InputError(f"unknown {kind} {name!r}{hint}")
