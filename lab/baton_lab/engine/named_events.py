"""Replies of the Responses and Messages APIs, whose streams name each event and carry no token ids."""

import secrets
from collections.abc import Iterator
from functools import cached_property

from baton_lab.engine.replies import Reply
from baton_lab.engine.requests import ApiError, Json
from baton_router.http.sse import event_of


def _named(kind: str, **fields: object) -> bytes:
    return event_of({"type": kind, **fields}, name=kind)


class ResponsesReply(Reply):
    id_prefix = "resp_"
    _sequence_number = -1  # of the latest event

    def whole(self) -> Json:
        cut_short = self.outputs[0].finish_reason == "length"
        return self._response("incomplete" if cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item("completed", [self._part(self.outputs[0].text)])],
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens or 0},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }

    def after_headers(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        if start == 0:
            yield self._event("output_item.added", output_index=0, item=self._item("in_progress", []))
            yield self._event("content_part.added", **self._position, part=self._part(""))
        text = "".join(self.outputs[index].texts[start:end])
        if text:
            yield self._event("output_text.delta", **self._position, delta=text, logprobs=[])

    def end(self) -> Iterator[bytes]:
        text = self.outputs[0].text
        yield self._event("output_text.done", **self._position, text=text, logprobs=[])
        yield self._event("content_part.done", **self._position, part=self._part(text))
        yield self._event("output_item.done", output_index=0, item=self._item("completed", [self._part(text)]))
        yield self._event("completed", response=self.whole())

    def fail(self, error: ApiError) -> Iterator[bytes]:
        # vLLM cannot make an event of its own error, so the connection breaks.
        raise ConnectionAbortedError

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence_number += 1
        return _named(f"response.{kind}", sequence_number=self._sequence_number, **fields)

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "created_at": self.created,
            "model": self.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            "status": status,
            "usage": None,
        }

    def _item(self, status: str, parts: list[Json]) -> Json:
        item_id = self._position["item_id"]
        return {"id": item_id, "content": parts, "role": "assistant", "status": status, "type": "message"}

    def _part(self, text: str) -> Json:
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}

    @cached_property
    def _position(self) -> Json:
        return {"item_id": f"msg_{secrets.token_hex(8)}", "output_index": 0, "content_index": 0}


class MessagesReply(Reply):
    def whole(self) -> Json:
        content = [{"type": "text", "text": self.outputs[0].text}]
        return self._message(content) | self._stop_fields() | {"usage": self._usage(self.output_tokens)}

    def begin(self) -> Iterator[bytes]:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        yield _named("message_start", message=self._message([]) | {"stop_reason": None, "usage": usage})

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        if start == 0:
            yield _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        text = "".join(self.outputs[index].texts[start:end])
        if text:
            yield _named("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def end(self) -> Iterator[bytes]:
        yield _named("content_block_stop", index=0)
        yield _named("message_delta", delta=self._stop_fields(), usage=self._usage(self.output_tokens))
        yield _named("message_stop")

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield _named("error", error={"type": "internal_error", "message": str(error)})

    def _message(self, content: list[Json]) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "content": content, "model": self.model}

    def _stop_fields(self) -> Json:
        output = self.outputs[0]
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        return {"stop_reason": {"length": "max_tokens", "stop": "end_turn"}.get(output.finish_reason)}

    def _usage(self, output_tokens: int) -> Json:
        cached = self.cached_tokens or 0
        usage = {"input_tokens": self.prompt_tokens - cached, "output_tokens": output_tokens}
        return usage if self.cached_tokens is None else usage | {"cache_read_input_tokens": cached}
