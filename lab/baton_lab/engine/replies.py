"""Replies to completions and chat requests, shaped and chunked as vLLM's are."""

import itertools
import secrets
import time
from collections.abc import Iterator
from functools import cached_property

from baton_lab.engine.language import Output, logprob
from baton_lab.engine.parsers import THINK_END, Delta, OutputParser, Parsing, Part
from baton_lab.engine.requests import ApiError, Body, Json
from baton_lab.engine.tokens import Detokenizer, decode
from baton_router.http.sse import DONE, event_of


class Reply:
    """One request's reply. A stream is `after_headers`, `begin`, `tokens` many times, and `end` or `fail`."""

    id_prefix = "chatcmpl-"

    def __init__(self, body: Body, request_id: str | None, model: str, outputs: list[Output]) -> None:
        self.body = body
        self.id = self.id_prefix + (request_id or secrets.token_hex(8))
        self.model = model
        self.outputs = outputs
        self.created = int(time.time())
        self.cached_tokens: int | None = None
        self.prompt_tokens = sum(len(output.prompt) for output in outputs[:: body.n or 1])
        self.output_parsers = [OutputParser(output.parsing or Parsing()) for output in outputs]

    @property
    def output_tokens(self) -> int:
        return sum(len(output.tokens) for output in self.outputs)

    @property
    def reasoning_tokens(self) -> int:
        return sum(map(_reasoning_tokens, self.outputs))

    def with_parsers(self, **fields: object) -> Json:
        """Fields of vLLM's that agents' clients read, and that an engine with no parser leaves out."""
        return fields if self.body.parsers else {}

    def whole(self) -> Json:
        raise NotImplementedError

    def after_headers(self) -> Iterator[bytes]:
        """The events that follow the headers at once."""
        return iter(())

    def begin(self) -> Iterator[bytes]:
        """The events that wait for the engine's first step, even one that fails."""
        return iter(())

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        """The events that carry these tokens of one choice."""
        raise NotImplementedError

    def end(self) -> Iterator[bytes]:
        raise NotImplementedError

    def fail(self, error: ApiError) -> Iterator[bytes]:
        yield event_of({"error": error.detail})
        yield DONE


def _reasoning_tokens(output: Output) -> int:
    if not (output.parsing and output.parsing.in_reasoning):
        return 0
    characters = len(output.text.partition(THINK_END)[0])
    return sum(end <= characters for end in itertools.accumulate(map(len, output.texts)))


class _ChoicesReply(Reply):
    """What completions and chat share."""

    chunk_object: str

    def end(self) -> Iterator[bytes]:
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield event_of(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        yield DONE

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _chunk(self, choice: Json, sent: int, **fields: object) -> bytes:
        options = self.body.stream_options
        if options and options.include_usage and options.continuous_usage_stats:
            fields["usage"] = _counts(len(self.outputs[choice["index"]].prompt), sent)
        return event_of(self._envelope(self.chunk_object, [choice]) | fields)

    def _usage(self) -> Json:
        details = None if self.cached_tokens is None else {"cached_tokens": self.cached_tokens}
        usage = _counts(self.prompt_tokens, self.output_tokens) | {"prompt_tokens_details": details}
        if self.body.parsers.reasoning and self.outputs[0].parsing:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage

    def _ids(self, tokens: list[int]) -> list[int] | None:
        return tokens if self.body.return_token_ids else None

    def _token_texts(self, tokens: list[int]) -> list[str]:
        """Tokens as logprobs show them. A character belongs to the token that completes it."""
        if self.body.return_tokens_as_token_ids:
            return [f"token_id:{token}" for token in tokens]
        return list(map(Detokenizer().add, tokens))


def _counts(prompt_tokens: int, output_tokens: int) -> Json:
    total = prompt_tokens + output_tokens
    return {"prompt_tokens": prompt_tokens, "total_tokens": total, "completion_tokens": output_tokens}


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def whole(self) -> Json:
        choices = [self._choice(index, 0, len(output.tokens)) for index, output in enumerate(self.outputs)]
        return self._envelope("text_completion", choices) | {"usage": self._usage()}

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        yield self._chunk(self._choice(index, start, end), end)

    def _choice(self, index: int, start: int, end: int) -> Json:
        output = self.outputs[index]
        body = self.body
        finished = end == len(output.tokens)
        text = "" if body.limit == 0 else "".join(output.texts[start:end])
        if body.echo and start == 0 and not body.return_token_ids:
            text = decode(output.prompt) + text
        return {
            "index": index,
            "text": text,
            "logprobs": None if body.logprobs is None else self._logprobs(index, start, end),
            "finish_reason": output.finish_reason if finished else None,
            "stop_reason": output.stop_reason if finished else None,
            "prompt_token_ids": self._ids(output.prompt) if start == 0 else None,
            "token_ids": self._ids(output.tokens[start:end]),
        }

    def _logprobs(self, index: int, start: int, end: int) -> Json:
        echoed = len(self.outputs[index].prompt) if self.body.echo else 0
        first = 0 if start == 0 else start + echoed  # the echoed prompt goes with the first token
        return {name: column[first : end + echoed] for name, column in self._logprob_columns[index].items()}

    @cached_property
    def _logprob_columns(self) -> list[Json]:
        columns = []
        for output in self.outputs:
            tokens = output.prompt + output.tokens if self.body.echo else output.tokens
            texts = self._token_texts(tokens)
            values = [logprob(token) for token in tokens]
            skipped = [None] if self.body.echo else []  # nothing predicts a prompt's first token
            tops = [{text: value} for text, value in zip(texts, values, strict=True)]
            columns.append(
                {
                    "text_offset": list(itertools.accumulate(map(len, texts[:-1]), initial=0)),
                    "token_logprobs": [*skipped, *values[len(skipped) :]],
                    "tokens": texts,
                    "top_logprobs": [*skipped, *tops[len(skipped) :]],
                }
            )
        return columns


class ChatReply(_ChoicesReply):
    chunk_object = "chat.completion.chunk"

    def whole(self) -> Json:
        choices = []
        for index, output in enumerate(self.outputs):
            message: Json = {"role": "assistant", "content": self._echo + output.text}
            if output.parsing:
                message |= self._parsed_message(output.parts)
            elif self._tool:
                message |= {"content": None, "tool_calls": [self._call(output.text)]}
            called = bool(message.get("tool_calls"))
            choices.append(self._choice(index, 0, len(output.tokens), called, message=message))
        prompt = self._ids(self.outputs[0].prompt)
        return self._envelope("chat.completion", choices) | {"usage": self._usage(), "prompt_token_ids": prompt}

    def begin(self) -> Iterator[bytes]:
        for index, output in enumerate(self.outputs):
            choice = {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None}
            prompt = {"prompt_token_ids": self._ids(output.prompt)} | self.with_parsers(prompt_text=None)
            yield self._chunk(choice | {"finish_reason": None}, 0, **prompt)
        if not self._echo:
            return
        for index in range(len(self.outputs)):
            choice = {"index": index, "delta": {"content": self._echo}, "logprobs": None}
            yield self._chunk(choice | {"finish_reason": None}, 0)

    def tokens(self, index: int, start: int, end: int) -> Iterator[bytes]:
        text = "".join(self.outputs[index].texts[start:end])
        if self.body.parsers:
            yield from self._parsed_chunks(index, start, end, text)
            return
        delta: Json = {"content": text}
        if self._tool:
            call = self._call(text) if start == 0 else {"function": {"arguments": text}}
            delta = {"tool_calls": [call | {"index": 0}]}
        yield self._chunk(self._choice(index, start, end, bool(self._tool), delta=delta), end)

    def _parsed_chunks(self, index: int, start: int, end: int, text: str) -> Iterator[bytes]:
        parser = self.output_parsers[index]
        delta = _chat_delta(parser.feed(text))
        called = bool(parser.parts) and parser.parts[-1].kind == "call"
        choice = self._choice(index, start, end, called, delta=delta)
        if not self.body.include_reasoning:
            delta.pop("reasoning", None)
            choice |= {"logprobs": None, "token_ids": None}
        if delta or choice["finish_reason"] or choice["logprobs"] or choice["token_ids"]:
            yield self._chunk(choice, end)

    def _parsed_message(self, parts: list[Part]) -> Json:
        texts = {part.kind: part.text for part in parts}
        calls = [
            {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": part.text}}
            for part in parts
            if part.kind == "call"
        ]
        message: Json = {"content": self._echo + texts.get("text", "") or None}
        if calls:
            message["tool_calls"] = calls
        return message | {"reasoning": texts.get("reasoning") if self.body.include_reasoning else None}

    def _choice(self, index: int, start: int, end: int, called: bool, **content: Json) -> Json:
        output = self.outputs[index]
        logprobs = {"content": self._logprobs[index][start:end]} if self.body.logprobs else None
        choice: Json = {"index": index, **content, "logprobs": logprobs, "finish_reason": None}
        if end == len(output.tokens):
            chose_to_call = called and output.finish_reason == "stop" and not isinstance(self.body.tool_choice, dict)
            choice["finish_reason"] = "tool_calls" if chose_to_call else output.finish_reason
            choice["stop_reason"] = output.stop_reason
        choice["token_ids"] = self._ids(output.tokens[start:end])
        return choice

    def _call(self, arguments: str) -> Json:
        function = {"name": (self._tool or {}).get("name"), "arguments": arguments}
        return {"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function", "function": function}

    @cached_property
    def _tool(self) -> Json | None:
        return self.body.tool

    @cached_property
    def _echo(self) -> str:
        last = (self.body.messages or [{}])[-1]
        if self.body.echo and last.get("role") == "assistant":
            return str(last.get("content") or "")
        return ""

    @cached_property
    def _logprobs(self) -> list[list[Json]]:
        def entry(token: int, text: str) -> Json:
            own = {"token": text, "logprob": logprob(token), "bytes": list(text.encode())}
            return own | {"top_logprobs": [own] if self.body.top_logprobs else []}

        return [list(map(entry, output.tokens, self._token_texts(output.tokens))) for output in self.outputs]


def _chat_delta(deltas: list[Delta]) -> Json:
    """Empty while the parser holds text back."""
    texts = {part.kind: text for part, text in deltas if text}
    calls = [_call_delta(delta) for delta in deltas if delta.part.kind == "call"]
    chat_delta: Json = {}
    if "text" in texts or calls:
        chat_delta["content"] = texts.get("text")
    if "reasoning" in texts:
        chat_delta["reasoning"] = texts["reasoning"]
    if calls:
        chat_delta["tool_calls"] = calls
    return chat_delta


def _call_delta(delta: Delta) -> Json:
    part = delta.part
    if delta.text is None:
        return {"id": part.call_id, "type": "function", "index": part.call_index, "function": {"name": part.name}}
    return {"index": part.call_index, "function": {"arguments": delta.text}}
