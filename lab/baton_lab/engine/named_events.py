"""Replies of the Responses and Messages APIs, whose streams name each event and carry no token ids."""

import json
import secrets
from collections.abc import Iterator

from baton_lab.engine.parsers import Delta, Part, is_json
from baton_lab.engine.replies import Reply
from baton_lab.engine.requests import ApiError, Json
from baton_lab.engine.tokens import decode
from baton_router.http.sse import event_of

_TOOL_FIELDS = ("name", "parameters", "strict", "type", "allowed_callers", "async", "defer_loading", "description")


class _PartsReply(Reply):
    """A stream in which one part is open at a time, and is closed only when the next opens or the reply ends."""

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        for delta in self._deltas(start, end):
            if delta.text is not None:
                yield self._extend(delta.part, delta.text)
                continue
            if delta.part.index:
                yield from self._close(self._streamed[delta.part.index - 1])
            yield from self._open(delta.part)

    def _deltas(self, start: int, end: int) -> Iterator[Delta]:
        parser = self.output_parsers[0]
        if start == 0 and not self.body.parsers:
            parser.parts.append(Part("text", 0))
            yield Delta(parser.parts[0], None)
        yield from parser.feed("".join(self.outputs[0].texts[start:end]))

    @property
    def _streamed(self) -> list[Part]:
        return self.output_parsers[0].parts

    def _close_last(self) -> Iterator[bytes]:
        if self._streamed:
            yield from self._close(self._streamed[-1])

    def _open(self, part: Part) -> Iterator[bytes]:
        raise NotImplementedError

    def _extend(self, part: Part, text: str) -> bytes:
        raise NotImplementedError

    def _close(self, part: Part) -> Iterator[bytes]:
        raise NotImplementedError


class ResponsesReply(_PartsReply):
    id_prefix = "resp_"
    _sequence_number = -1  # of the latest event

    def whole(self) -> Json:
        parts = self.outputs[0].parts
        return self._final(parts if parts or self.body.parsers else [Part("text", 0)])

    def after_headers(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def end(self) -> Iterator[bytes]:
        yield from self._close_last()
        yield self._event("completed", response=self._final(self._streamed))

    def fail(self, error: ApiError) -> Iterator[bytes]:
        # vLLM cannot make an event of its own error, so the connection breaks.
        raise ConnectionAbortedError

    def _open(self, part: Part) -> Iterator[bytes]:
        yield self._event("output_item.added", item=self._item(part, done=False), output_index=part.index)
        if part.kind == "call":
            return
        content = _content(part, "")
        if part.kind == "text":
            content |= self.with_parsers(logprobs=[])
        yield self._event("content_part.added", **_position(part), part=content)

    def _extend(self, part: Part, text: str) -> bytes:
        if part.kind == "call":
            return self._event("function_call_arguments.delta", delta=text, **_position(part))
        if part.kind == "reasoning":
            return self._event("reasoning_text.delta", delta=text, **_position(part))
        return self._event("output_text.delta", delta=text, logprobs=[], **_position(part))

    def _close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "call":
            yield self._event("function_call_arguments.done", arguments=part.text, name=part.name, **_position(part))
        elif part.kind == "reasoning":
            yield self._event("reasoning_text.done", text=part.text, **_position(part))
        else:
            yield self._event("output_text.done", text=part.text, logprobs=[], **_position(part))
        if part.kind != "call":
            yield self._event("content_part.done", **_position(part), part=_content(part, part.text))
        yield self._event("output_item.done", item=self._item(part, done=True), output_index=part.index)

    def _event(self, kind: str, **fields: object) -> bytes:
        """The fields of OpenAI's event classes, which vLLM uses, are in alphabetical order."""
        self._sequence_number += 1
        fields |= {"sequence_number": self._sequence_number, "type": f"response.{kind}"}
        return event_of(dict(sorted(fields.items())), name=f"response.{kind}")

    def _final(self, parts: list[Part]) -> Json:
        output = self.outputs[0]
        cut_short = output.finish_reason == "length"
        response = self._response("incomplete" if cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item(part, done=True) for part in parts],
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens or 0}
                | self.with_parsers(cache_write_tokens=0),
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }
        if self.body.enable_response_messages:
            response["input_messages"] = [_raw_message(output.prompt)]
            response["output_messages"] = [_raw_message(output.tokens)]
        return response

    def _response(self, status: str) -> Json:
        body = self.body
        response = {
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
        return response | self.with_parsers(
            incomplete_details=None,
            instructions=body.instructions,
            parallel_tool_calls=body.parallel_tool_calls is not False,
            temperature=body.temperature,
            tool_choice=body.tool_choice or ("auto" if body.tools else "none"),
            tools=[dict.fromkeys(_TOOL_FIELDS) | tool for tool in body.tools or []],
            max_output_tokens=body.max_output_tokens,
            text=body.text,
            kv_transfer_params=None,
            input_messages=None,
            output_messages=None,
        )

    def _item(self, part: Part, *, done: bool) -> Json:
        status = "completed" if done else "in_progress"
        item_id = _position(part)["item_id"]
        if part.kind == "call":
            call = {"arguments": part.text if done else "", "call_id": part.call_id, "name": part.name}
            unused = dict.fromkeys(("async", "caller", "namespace"))
            return call | {"type": "function_call", "id": item_id, **unused, "status": status}
        content = [_content(part, part.text)] if done else []
        if part.kind == "reasoning":
            item = {"id": item_id, "summary": [], "type": "reasoning", "content": content or None}
            return item | {"encrypted_content": None, "status": status}
        item = {"id": item_id, "content": content, "role": "assistant", "status": status, "type": "message"}
        return item | self.with_parsers(phase=None)


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"text": text, "type": "reasoning_text"}
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}


def _position(part: Part) -> Json:
    prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[part.kind]
    position = {"item_id": f"{prefix}_{part.id}", "output_index": part.index}
    return position if part.kind == "call" else position | {"content_index": 0}


def _raw_message(tokens: list[int]) -> Json:
    return {"message": decode(tokens), "tokens": tokens, "type": "raw_message_tokens"}


class MessagesReply(_PartsReply):
    def whole(self) -> Json:
        parts = self.outputs[0].parts or [Part("text", 0)]
        message = self._message([_whole_block(part) for part in parts])
        return message | self._stop_fields(parts) | {"usage": self._usage()}

    def begin(self) -> Iterator[bytes]:
        message = self._message([]) | {"stop_reason": None} | self.with_parsers(stop_sequence=None)
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        yield _named("message_start", message=message | {"usage": usage})

    def end(self) -> Iterator[bytes]:
        yield from self._close_last()
        delta = {"stop_reason": None} | self.with_parsers(stop_sequence=None) | self._stop_fields(self._streamed)
        yield _named("message_delta", delta=delta, usage=self._usage())
        yield _named("message_stop")

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield _named("error", error={"type": "internal_error", "message": str(error)})

    def _open(self, part: Part) -> Iterator[bytes]:
        yield _named("content_block_start", content_block=_empty_block(part), index=part.index)

    def _extend(self, part: Part, text: str) -> bytes:
        delta = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        return _named("content_block_delta", delta=delta[part.kind], index=part.index)

    def _close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": secrets.token_hex(16)}
            yield _named("content_block_delta", delta=delta, index=part.index)
        yield _named("content_block_stop", index=part.index)

    def _message(self, content: list[Json]) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "content": content, "model": self.model}

    def _stop_fields(self, parts: list[Part]) -> Json:
        output = self.outputs[0]
        if output.finish_reason != "stop":
            return {"stop_reason": "max_tokens" if output.finish_reason == "length" else None}
        called = bool(parts) and parts[-1].kind == "call"
        if isinstance(output.stop_reason, str) and not (called and is_json(parts[-1].text)):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        return {"stop_reason": "tool_use" if called else "end_turn"}

    def _usage(self) -> Json:
        cached = self.cached_tokens or 0
        usage = {"input_tokens": self.prompt_tokens - cached, "output_tokens": self.output_tokens}
        if self.cached_tokens is None:
            return usage
        return usage | self.with_parsers(cache_creation_input_tokens=0) | {"cache_read_input_tokens": cached}


def _named(kind: str, **fields: object) -> bytes:
    return event_of({"type": kind, **fields}, name=kind)


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
    return {"type": "thinking", "thinking": ""} if part.kind == "reasoning" else {"type": "text", "text": ""}


def _whole_block(part: Part) -> Json:
    if part.kind == "call":
        return _empty_block(part) | {"input": json.loads(part.text) if is_json(part.text) else {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": secrets.token_hex(16)}
    return {"type": "text", "text": part.text}
