"""What an engine's events must look like, in the fields that a relay reads. Any other is a failure of the engine."""

from typing import Annotated

import msgspec

from baton_core.vllm.handoff import Count, Usage

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    index: Count = 0
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Logprob(msgspec.Struct):
    token: str


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None
    tokens: list[str] | None = None
    text_offset: list[int] | None = None

    def __post_init__(self) -> None:
        if self.text_offset and not self.tokens:
            raise ValueError("Offsets without tokens")


class _Choice(msgspec.Struct):
    index: Count = 0
    text: str | None = None
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[TokenId] | None = None
    prompt_token_ids: list[TokenId] | None = None
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.delta is None and self.finish_reason is None:
            raise ValueError("An empty choice")


class Chunk(msgspec.Struct):
    """Of chat or completions."""

    choices: list[_Choice]
    usage: Usage | None = None
    prompt_token_ids: list[TokenId] | None = None

    def __post_init__(self) -> None:
        if not (self.choices or self.usage):
            raise ValueError("Neither choices nor usage")


class _Item(msgspec.Struct):
    """An output item of Responses, or a content block of Messages."""

    type: str = ""
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class _Response(msgspec.Struct):
    """A response, or a message."""

    status: str | None = None
    output: list[_Item] = []
    usage: Usage | None = None


class _TypedDelta(msgspec.Struct):
    type: str | None = None


class TypedEvent(msgspec.Struct):
    """Of Responses or Messages."""

    type: str
    index: Count | None = None
    output_index: Count | None = None
    item_id: str | None = None
    item: _Item | None = None
    content_block: _Item | None = None
    delta: str | _TypedDelta | msgspec.UnsetType = msgspec.UNSET
    response: _Response | None = None
    message: _Response | str | None = None
    usage: Usage | None = None

    def __post_init__(self) -> None:
        if self.type.endswith("_delta") and not isinstance(self.delta, _TypedDelta):
            raise ValueError("Expected an object - at `$.delta`")
        if self.type.endswith(".delta") and not isinstance(self.delta, str):
            raise ValueError("Expected a string - at `$.delta`")
        if self.type.startswith("response.output_item.") and (self.item is None or self.output_index is None):
            raise ValueError("Expected an item and its index")
