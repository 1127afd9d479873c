"""Writes the events of the Responses API as vLLM does. The relay gives them their sequence numbers."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator

from baton_core.vllm.as_chat import CUSTOM_INPUT
from baton_core.vllm.markup import Kind, read_string
from baton_router.streams.events.writer import Ending, EventWriter
from baton_router.streams.transcript import Json

_CUSTOM_START = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponsesWriter(EventWriter):
    def __init__(self, response: Json, tools: dict[str, Json]) -> None:
        """`response` is as the first event gave it. `tools` are the request's, by the names that the model knows."""
        super().__init__()
        self._response = response
        self._tools = tools
        self._output: list[Json] = []
        self._item: Json = {}
        self._custom = _CustomInput()

    def _write_opening(self, kind: Kind, name: str, call_id: str) -> Iterator[Json]:
        self._item = self._new_item(kind, name, call_id or _new_id("call"))
        self._custom = _CustomInput()
        yield self._event("output_item.added", item=dict(self._item))
        if kind != "call":
            yield self._event_in_item("content_part.added", content_index=0, part=_content_part(kind, ""))

    def _write_delta(self, kind: Kind, text: str) -> Iterator[Json]:
        if self._item["type"] == "custom_tool_call":
            text = self._custom.add(text)
        if text:
            yield self._text_event(kind, "delta", delta=text)

    def _write_closing(self, kind: Kind, text: str) -> Iterator[Json]:
        if kind != "call":
            part = _content_part(kind, text)
            yield self._text_event(kind, "done", text=text)
            yield self._event_in_item("content_part.done", content_index=0, part=part)
            whole: Json = {"content": [part] if text else [], "status": "completed"}
        elif self._item["type"] == "custom_tool_call":
            rest = self._custom.finish(text)
            if rest:
                yield self._text_event(kind, "delta", delta=rest)
            whole = {"input": self._custom.text}
            yield self._text_event(kind, "done", **whole)
        else:
            whole = {"arguments": text, "status": "completed"}
            yield self._text_event(kind, "done", arguments=text, name=self._item["name"])
        self._output.append(self._item | whole)
        yield self._event("output_item.done", item=self._item | whole)

    def _write_end(self, ending: Ending) -> Iterator[Json]:
        is_cut_short = ending.finish_reason == "length"
        outcome = {
            "status": "incomplete" if is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": self._output,
            "usage": {
                "input_tokens": ending.prompt_tokens,
                "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": ending.output_tokens,
                "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
                "total_tokens": ending.prompt_tokens + ending.output_tokens,
            },
        }
        yield {"type": "response.completed", "response": self._response | outcome}  # vLLM's type for either status

    def _new_item(self, kind: Kind, name: str, call_id: str) -> Json:
        begun = {"status": "in_progress"}
        if kind == "reasoning":
            return {"type": "reasoning", "id": _new_id("rs"), "summary": []} | begun
        if kind == "text":
            return {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": []} | begun
        tool = self._tools.get(name, {"type": "function", "name": name})
        call = {"call_id": call_id, "name": tool["name"], "namespace": tool.get("namespace")}
        if tool["type"] == "custom":
            return {"type": "custom_tool_call", "id": _new_id("ctc"), "input": ""} | call
        return {"type": "function_call", "id": _new_id("fc"), "arguments": ""} | call | begun

    def _text_event(self, kind: Kind, step: str, **fields: object) -> Json:
        if kind != "call":
            fields["content_index"] = 0
        if kind == "text":
            fields["logprobs"] = []
        return self._event_in_item(f"{_TEXT_EVENTS[self._item['type']]}.{step}", **fields)

    def _event_in_item(self, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._item["id"], **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "output_index": self._index, **fields}


class _CustomInput:
    """Reads a custom tool's text out of the arguments of the function that stands for it."""

    def __init__(self) -> None:
        self.text = ""
        self._unread = ""
        self._has_begun = False

    def add(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            start = _CUSTOM_START.match(self._unread)
            if not start:
                return ""
            self._has_begun = True
            self._unread = self._unread[start.end() :]
        new = ""
        with contextlib.suppress(ValueError):  # an escape that JSON lacks
            new, self._unread = read_string(self._unread)
        self.text += new
        return new

    def finish(self, arguments: str) -> str:
        """What is left to send. Arguments of any other form are the text themselves."""
        if self._has_begun:
            return ""
        self.text = arguments
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            self.text = "" + json.loads(arguments)[CUSTOM_INPUT]
        return self.text


def _content_part(kind: Kind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"
