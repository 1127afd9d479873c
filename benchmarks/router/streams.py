"""Assembles a reply as a strict client would, and raises if it breaks its protocol.

It judges the router's streams, so it shares no code with the router.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]

_MESSAGES = "/v1/messages"
_RESPONSES = "/v1/responses"
_DONE = "[DONE]"
_BLOCK_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# For each type of item, the name of its text's events, and the field of the last one that has the whole text.
_ITEM_EVENTS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ProtocolError(Exception):
    """The reply is malformed, or ends early with no error."""


class ReportedError(Exception):
    """The reply is, or ends with, an error."""

    def __init__(self, error: Json) -> None:
        super().__init__(error.get("message"))
        self.error = error


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass
class Assembled:
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None  # in the API's own words: a finish reason, a stop reason, or a response's status
    usage: Json | None = None
    id: str = field(default="", compare=False)
    call_ids: list[str] = field(default_factory=list, compare=False)

    @property
    def prompt_tokens(self) -> int:
        """Messages counts the cached ones apart."""
        names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return sum((self.usage or {}).get(name) or 0 for name in names)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        _require(call_id and call_id not in self.call_ids, f"the call id {call_id!r} is empty or repeated")
        self.call_ids.append(call_id)
        self.calls.append(Call(name, arguments))


def read_stream(path: str, body: bytes) -> Assembled:
    """Read the body of a stream with one choice, from chat, completions, Messages or Responses."""
    events = _events(body)
    read = {_MESSAGES: _read_messages, _RESPONSES: _read_responses}.get(path, _read_chunks)
    try:
        reply = read(events)
        _require(next(events, None) is None, "an event follows the end")
    except StopIteration:
        raise ProtocolError("the stream ends early") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ProtocolError(f"an event is malformed: {error!r}") from error
    return reply


def read_whole(path: str, document: Json) -> Assembled:
    """Read a reply that was not streamed."""
    if document.get("error"):
        raise ReportedError(document["error"])
    reply = Assembled(id=document["id"], usage=document["usage"])
    if path == _MESSAGES:
        reply.finish_reason = document["stop_reason"]
        for block in document["content"]:
            arguments = json.dumps(block.get("input"), ensure_ascii=False)
            _add_block(reply, block, block.get(block["type"], arguments))
    elif path == _RESPONSES:
        reply.finish_reason = document["status"]
        for item in document["output"]:
            _add_item(reply, item)
    else:
        choice = document["choices"][0]
        message = choice.get("message", {})
        reply.finish_reason = choice["finish_reason"]
        reply.reasoning = message.get("reasoning") or ""
        reply.text = choice.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or []:
            reply.add_call(call["id"], **call["function"])
    return reply


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ProtocolError(problem)


def _expect(event: Json, **fields: object) -> Json:
    for name, value in fields.items():
        _require(event.get(name) == value, f"expected {name} to be {value!r} in {event}")
    return event


def _events(body: bytes) -> Iterator[Json]:
    """`[DONE]` is given as an event of that type."""
    *blocks, rest = body.decode().split("\n\n")
    for block in blocks:
        lines = dict(line.split(": ", 1) for line in block.split("\n") if not line.startswith(":"))
        if not lines:
            continue
        event: Json = {"type": _DONE} if lines["data"] == _DONE else json.loads(lines["data"])
        error = event.get("error") or event.get("response", {}).get("error")
        if error or event.get("type") == "error":
            raise ReportedError(error or event)
        if event.get("type") != _DONE:
            _expect(event, type=lines.get("event"))
        if event.get("type") != "ping":
            yield event
    _require(not rest, "the stream ends inside an event")


def _read_chunks(events: Iterator[Json]) -> Assembled:
    chunk = next(events)
    reply = Assembled(id=chunk["id"])
    envelope = {name: chunk[name] for name in ("id", "object", "created", "model")}
    role: str | None = "assistant"
    while chunk.get("type") != _DONE:
        _expect(chunk, **envelope)
        reply.usage = chunk.get("usage") or reply.usage
        for choice in chunk["choices"]:
            _expect(choice, index=0)
            _require(reply.finish_reason is None, "a choice goes on after its finish reason")
            reply.finish_reason = choice.get("finish_reason")
            if "delta" in choice:
                _add_delta(reply, _expect(choice["delta"], role=role))
            else:
                reply.text += choice["text"]
            role = None
        chunk = next(events)
    _require(reply.finish_reason, "the stream has no finish reason")
    return reply


def _add_delta(reply: Assembled, delta: Json) -> None:
    if delta.get("reasoning"):
        _require(not reply.text and not reply.calls, "reasoning follows the answer")
        reply.reasoning += delta["reasoning"]
    reply.text += delta.get("content") or ""
    for call in delta.get("tool_calls") or []:
        function = call["function"]
        if call.get("id") or function.get("name"):
            reply.add_call(call["id"], function["name"], "")
        _expect(call, index=len(reply.calls) - 1)
        last = reply.calls[-1]
        reply.calls[-1] = Call(last.name, last.arguments + (function.get("arguments") or ""))


def _read_messages(events: Iterator[Json]) -> Assembled:
    message = _expect(next(events), type="message_start")["message"]
    reply = Assembled(id=_expect(message, role="assistant", content=[])["id"])
    kinds: list[str] = []
    event = next(events)
    while event["type"] != "message_delta":
        block = _expect(event, type="content_block_start", index=len(kinds))["content_block"]
        _add_block(reply, block, _read_block(events, block["type"], len(kinds)))
        kinds.append(block["type"])
        event = next(events)
    _require_unsplit(kinds, "thinking", "text")
    reply.finish_reason = event["delta"]["stop_reason"]
    reply.usage = message["usage"] | event["usage"]
    _require(reply.finish_reason, "the stream has no stop reason")
    _expect(next(events), type="message_stop")
    return reply


def _read_block(events: Iterator[Json], kind: str, index: int) -> str:
    delta_type, name = _BLOCK_DELTAS[kind]
    deltas = []
    event = _expect(next(events), index=index)
    while event["type"] != "content_block_stop":
        deltas.append(_expect(event, type="content_block_delta")["delta"])
        event = _expect(next(events), index=index)
    if kind == "thinking":
        _require(_expect(deltas.pop(), type="signature_delta")["signature"], "a thinking block has no signature")
    return "".join(_expect(delta, type=delta_type)[name] for delta in deltas)


def _add_block(reply: Assembled, block: Json, text: str) -> None:
    if block["type"] == "tool_use":
        reply.add_call(block["id"], block["name"], text)
    elif block["type"] == "thinking":
        reply.reasoning += text
    else:
        reply.text += text


def _require_unsplit(kinds: list[str], *unsplit: str) -> None:
    for kind, following in itertools.pairwise(kinds):
        _require(kind != following or kind not in unsplit, f"one {kind} part is split in two")


def _read_responses(unchecked: Iterator[Json]) -> Assembled:
    events = (_expect(event, sequence_number=number) for number, event in enumerate(unchecked))
    created = _expect(next(events), type="response.created")["response"]
    identity = {name: created[name] for name in ("id", "created_at", "model")}
    _expect(_expect(next(events), type="response.in_progress")["response"], **identity)
    items: list[Json] = []
    event = next(events)
    while event["type"] not in ("response.completed", "response.incomplete"):
        added = _expect(event, type="response.output_item.added", output_index=len(items))["item"]
        _require(added["id"] not in [item["id"] for item in items], f"the item id {added['id']} is repeated")
        items.append(_read_item(events, added, len(items)))
        event = next(events)
    _require_unsplit([item["type"] for item in items], "reasoning", "message")
    return read_whole(_RESPONSES, _expect(event["response"], **identity, output=items))


def _read_item(events: Iterator[Json], added: Json, index: int) -> Json:
    is_call = "call_id" in added
    kind, text_field = _ITEM_EVENTS[added["type"]]
    position = {"item_id": added["id"], "output_index": index, "content_index": None if is_call else 0}
    _require(not _item_text(added), "an item is added with text in it")
    if not is_call:
        _expect(_expect(next(events), type="response.content_part.added", **position)["part"], text="")
    text = ""
    event = _expect(next(events), **position)
    while event["type"] == f"response.{kind}.delta":
        text += event["delta"]
        event = _expect(next(events), **position)
    _expect(event, type=f"response.{kind}.done", **{text_field: text})
    if not is_call:
        _expect(_expect(next(events), type="response.content_part.done", **position)["part"], text=text)
    item: Json = _expect(next(events), type="response.output_item.done", output_index=index)["item"]
    _require(_item_text(item) == text, f"an item differs from its deltas: {item}")
    return _expect(item, **{name: added.get(name) for name in ("id", "type", "name", "call_id")})


def _item_text(item: Json) -> str:
    return item.get("arguments") or item.get("input") or "".join(part["text"] for part in item.get("content") or [])


def _add_item(reply: Assembled, item: Json) -> None:
    if "call_id" in item:
        reply.add_call(item["call_id"], item["name"], _item_text(item))
    elif item["type"] == "reasoning":
        reply.reasoning += _item_text(item)
    else:
        reply.text += _item_text(item)
