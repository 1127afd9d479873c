"""Reads a request to one of vLLM's routes, and refuses what vLLM refuses."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec

from baton_lab.engine.conversation import read_conversation, render
from baton_lab.engine.settings import CURRENT_PARSERS, NO_PARSERS, Parsers
from baton_lab.engine.tokens import VOCABULARY_SIZE, encode

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

_REQUIRED = {COMPLETIONS: ["prompt"], CHAT: ["messages"], RESPONSES: ["input"], MESSAGES: ["messages", "max_tokens"]}

Json = dict[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        self.detail = {"message": message, "type": kind, "param": param, "code": status}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(msgspec.Struct):
    """The fields of all routes that change what the simulated engine does. Others are ignored."""

    model: str | None = None
    prompt: str | list[int | str | list[int]] | None = None
    input: str | list[int | str | list[int] | Json] | None = None
    messages: list[Json] | None = None
    system: str | list[Json] | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    n: int | None = None
    temperature: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None
    text: Json | None = None
    output_config: Json | None = None
    thinking: Json | None = None
    reasoning: Json | None = None
    reasoning_effort: str | None = None

    stream: bool | None = False
    stream_options: StreamOptions | None = None
    echo: bool | None = False
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    return_token_ids: bool | None = False
    return_tokens_as_token_ids: bool | None = False
    include_reasoning: bool = True
    enable_response_messages: bool = False
    kv_transfer_params: Json | None = None
    vllm_xargs: Json | None = None

    tokens: list[int] = []
    dimensions: int | None = None
    encoding_format: str = "float"

    parsers: Parsers = msgspec.field(default=NO_PARSERS, name="_parsers")  # the engine's, which `read_body` fills in

    @property
    def limit(self) -> int | None:
        limits = (self.max_output_tokens, self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), None)

    @property
    def media(self) -> list[Json]:
        """The parts of the messages that are not text."""
        contents = [message.get("content") for message in self.messages or []]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        return [part for part in parts if isinstance(part, dict) and "text" not in part]

    @property
    def tool(self) -> Json | None:
        """The function that a chat calls: the one chosen, or the first unless a tool has just answered."""
        functions: list[Json] = [tool.get("function", tool) for tool in self.tools or []]
        if isinstance(self.tool_choice, dict):
            name = self.tool_choice.get("function", self.tool_choice).get("name")
            return next((function for function in functions if function.get("name") == name), None)
        answered = not self.messages or self.messages[-1].get("role") == "tool"
        if not functions or self.tool_choice == "none" or answered:
            return None
        return functions[0]


_DECODER = msgspec.json.Decoder(Body, strict=False)


@contextlib.contextmanager
def refusing_bad_types() -> Iterator[None]:
    """Tools, messages and schemas are read as plain JSON, so a value of the wrong type shows only when it is used."""
    try:
        yield
    except (AttributeError, TypeError, LookupError, RecursionError) as error:
        raise ApiError(400, f"A nested field has the wrong type: {error}") from None


@refusing_bad_types()
def read_body(path: str, data: bytes, parsers: Parsers | None = None) -> Body:
    """The checks that vLLM makes before its handler runs, which therefore release no lease."""
    try:
        body = _DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"1 validation error: {error}") from None
    body.parsers = CURRENT_PARSERS.get() if parsers is None else parsers
    for name in _REQUIRED.get(path, []):
        if getattr(body, name) is None:
            raise ApiError(400, f"1 validation error: {name}: Field required", name)
    if body.stream_options and not body.stream:
        raise ApiError(400, "Stream options can only be defined when `stream=True`.", "stream_options")
    if path == MESSAGES and (body.thinking or {}).get("budget_tokens", 0) >= (body.max_tokens or 1):
        raise ApiError(400, "thinking.budget_tokens must be less than max_tokens")
    if path == COMPLETIONS and body.max_tokens is None:
        body.max_tokens = 16
    if path != CHAT:
        body.max_completion_tokens = None
    if path != RESPONSES:
        body.max_output_tokens = None
    else:
        body.max_tokens = None
    return body


@refusing_bad_types()
def read_prompts(path: str, body: Body, max_length: int) -> list[list[int]]:
    """The tokens of each prompt, once the request has passed the checks of vLLM's handler."""
    if (body.limit or 0) > max_length:
        message = f"max_tokens={body.limit} cannot be greater than max_model_len={max_length}."
        raise ApiError(400, f"{message} Please request fewer output tokens.", "max_tokens")
    _check_sampling(path, body)
    prompts = _prompts(path, body)
    keep = body.truncate_prompt_tokens
    if keep:
        if keep < 0:  # as many as fit
            keep = max_length - (body.limit or 1)
        prompts = [prompt[-keep:] for prompt in prompts]
    for prompt in prompts:
        if not prompt:
            raise ApiError(400, "The decoder prompt cannot be empty", "prompt")
        check_vocabulary(prompt)
        if len(prompt) + (body.limit or 1) > max_length:
            message = (
                f"This model's maximum context length is {max_length} tokens. However, you requested "
                f"{body.limit or 0} output tokens and your prompt contains {len(prompt)} input tokens."
            )
            raise ApiError(400, message, "input_tokens")
    return prompts


def check_vocabulary(tokens: list[Any]) -> None:
    if not tokens:
        return
    all_integers = set(map(type, tokens)) == {int}
    if not all_integers or min(tokens) < 0 or max(tokens) >= VOCABULARY_SIZE:
        raise ApiError(400, "A token id is out of vocabulary", "prompt")


def _check_sampling(path: str, body: Body) -> None:
    lowest_limit = 0 if body.echo and path == COMPLETIONS else 1
    if body.limit is not None and body.limit < lowest_limit:
        raise ApiError(400, f"max_tokens must be at least 1, got {body.limit}.", "max_tokens")
    if body.min_tokens < 0:
        raise ApiError(400, f"min_tokens must be greater than or equal to 0, got {body.min_tokens}.")
    if body.limit is not None and body.min_tokens > body.limit:
        raise ApiError(400, f"min_tokens must be less than or equal to max_tokens={body.limit}, got {body.min_tokens}.")
    if (body.temperature or 0) < 0:
        raise ApiError(400, f"temperature must be non-negative, got {body.temperature}.", "temperature")
    if body.n is not None and not 1 <= body.n <= 128:
        raise ApiError(400, f"n must be between 1 and 128, got {body.n}.")
    if (body.n or 1) > 1 and body.temperature == 0:
        raise ApiError(400, f"n must be 1 when using greedy sampling, got {body.n}.")
    if isinstance(body.stop, list) and "" in body.stop:
        raise ApiError(400, "stop cannot contain an empty string.")


def _prompts(path: str, body: Body) -> list[list[int]]:
    resumed = (body.kv_transfer_params or {}).get("prompt_token_ids")
    if path == CHAT and resumed is not None and not body.echo and not body.media:
        if not isinstance(resumed, list):
            raise ApiError(400, "`kv_transfer_params['prompt_token_ids']` must be a list of integers.")
        return [resumed]
    if body.parsers and path != COMPLETIONS and (path == RESPONSES or body.messages is not None):
        return [render(read_conversation(path, body), body.add_generation_prompt)]
    if path == RESPONSES:
        items = body.input if isinstance(body.input, list) else [body.input]
        messages = [item if isinstance(item, dict) else {"content": item} for item in items]
        return [_apply_chat_template(body, messages)]
    if body.messages is not None and path != COMPLETIONS:
        return [_apply_chat_template(body, body.messages)]
    given: Any = body.input if body.prompt is None else body.prompt
    if not isinstance(given, list) or not given or isinstance(given[0], int):
        given = [given or []]
    if not all(isinstance(prompt, str | list) for prompt in given):
        raise ApiError(400, "A prompt must be text or token ids", "prompt")
    return [encode(prompt) if isinstance(prompt, str) else prompt for prompt in given]


def _apply_chat_template(body: Body, messages: list[Json]) -> list[int]:
    """Each piece starts a token, so that a conversation's turns share their prefix."""
    preamble = (body.system, body.instructions, body.tools, body.chat_template_kwargs)
    system_messages: list[Json] = [{"role": "system", "content": part} for part in preamble if part]
    tokens: list[int] = []
    for message in system_messages + messages:
        content = message.get("content") or message.get("tool_calls") or ""
        parts = content if isinstance(content, list) else [content]
        tokens += encode(f"\n<{message.get('role', 'user')}>\n")
        for part in parts:
            tokens += encode(_text_of(part))
    if body.add_generation_prompt:
        tokens += encode("\n<assistant>\n")
    return tokens


def _text_of(part: object) -> str:
    text = part.get("text", part) if isinstance(part, dict) else part
    return text if isinstance(text, str) else msgspec.json.encode(text, order="sorted").decode()
