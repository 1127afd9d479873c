"""Conversations with their text: ShareGPT's, and logs of OpenAI's or Anthropic's `messages`."""

import math
from collections.abc import Iterable, Iterator

import msgspec

from baton_core.errors import InputError
from baton_lab.rows import Row, normalize
from baton_lab.workloads.request import BYTES_PER_TOKEN, Message, Part, text_id
from baton_lab.workloads.traces.entries import Entry
from baton_lab.workloads.traces.fields import id_names, refuse_unknown

_ASSISTANT_NAMES = ("gpt", "assistant", "chatgpt", "bing", "bard", "model", "ai", "bot", "function_call", "tool_call")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {normalize(name): "assistant" for name in (*_ASSISTANT_NAMES, *_REASONING)}
_ROLES |= {"system": "system", "developer": "system"}
_PREAMBLE = ("system", "system_prompt", "instructions", "tools", "functions")
_CALLS = ("tool_calls", "function_call")
_LABELS = ("conversation_hash", "tool_choice", "parallel_tool_calls")
_FIELDS = ("conversations", "messages", *_PREAMBLE, *_LABELS)
# ShareGPT's own dump repeats `value` as `text`.
_TURN_FIELDS = (*_REASONING, *_CALLS, "tool_call_ids", "tool_name", "text")


def is_chat(row: Row) -> bool:
    """With an `output_length`, `messages` is the prompt of a single request, as aiperf writes it."""
    return "conversations" in row.fields or ("messages" in row.fields and "outputlength" not in row.fields)


def entries(rows: Iterable[Row]) -> Iterator[Entry]:
    """One for each answer, whose prompt is all that was said before it."""
    has_answers = False
    for row in rows:
        history = messages_of(row)
        # A row is a whole conversation, so no id links it to another. UltraChat repeats its question as `prompt`.
        is_repeated = any(message.content.strip() == row.text("prompt") for message in history)
        repeated = ("prompt",) if is_repeated else ()
        refuse_unknown(row, "the ShareGPT format", (*_FIELDS, *id_names(row.names), *repeated))
        parts = [part_for(message) for message in history]
        for number, message in enumerate(history):
            if message.role == "assistant" and history[number - 1].role == "user":
                has_answers = True
                prompt = tuple(parts[:number])
                text = tuple(history[:number])
                yield Entry(row.place, prompt, parts[number].tokens, name=row.place, parent=row.place, text=text)
    if not has_answers:
        raise InputError(
            f"holds no answer, which is a turn from one of {', '.join(_ASSISTANT_NAMES)} that follows a question"
        )


def messages_of(row: Row) -> list[Message]:
    """The row's system prompt and tools come first, as chat templates render them."""
    turns = row.get("conversations", "messages")
    if not isinstance(turns, list):
        row.refuse("conversations must be a list of turns")
    said = [Message("system", _as_text(row.get(name))) for name in _PREAMBLE if row.get(name)]
    said += [_message(Row.from_json(f"{row.place}: turn {number}", turn)) for number, turn in enumerate(turns, 1)]
    history: list[Message] = []
    for message in said:
        if not message.content.strip() or (message.role == "assistant" and not history):
            continue
        # Reasoning, text and calls may be logged apart, and are one answer. Some templates allow one system message.
        if history and history[-1].role == message.role != "user":
            history[-1] = Message(message.role, f"{history[-1].content}\n{message.content}")
        else:
            history.append(message)
    return history


def part_for(message: Message) -> Part:
    return Part(text_id("\n".join(message)), max(1, math.ceil(len(message.content.encode()) / BYTES_PER_TOKEN)))


def _message(turn: Row) -> Message:
    """Reasoning and tool calls count as the text of an answer, and a tool's result as the user's."""
    refuse_unknown(turn, "a turn", (*_TURN_FIELDS, *id_names(turn.names)))
    speaker = turn.get("from", "role")
    content = turn.get("value", "content")
    # Servers send the same reasoning under two names.
    reasoning = next((_as_text(turn.get(name)) for name in _REASONING if turn.get(name)), "")
    calls = "".join(_as_text(turn.get(name)) for name in _CALLS if turn.get(name))
    if content is None and (reasoning or calls):
        content = ""
    if not isinstance(speaker, str) or not isinstance(content, str | list):
        turn.refuse("needs `from` and `value` (or `role` and `content`), both text")
    return Message(_ROLES.get(normalize(speaker), "user"), reasoning + _content_text(turn, content) + calls)


def _content_text(turn: Row, content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(_content_text(turn, part) for part in content)
    block = Row.from_json(turn.place, content)
    if block.text("type") == "tool_use":
        return _as_text(content)
    if block.text("type") == "tool_result":
        return _content_text(turn, block.get("content") or "")
    text = block.get("text", *_REASONING)
    if not isinstance(text, str):
        turn.refuse("has a part that is not text, whose length in tokens cannot be told")
    return text


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(block, dict) and "text" in block for block in value):
        return "\n".join(str(block["text"]) for block in value)
    return msgspec.json.encode(value).decode()
