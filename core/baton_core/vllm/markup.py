"""A reply's parts, and the text from which vLLM's parsers read them (docs/vllm.md, section 5).

A parser turns a model's output into reasoning, text and tool calls. To carry a reply on, Baton turns them back. It
knows how only for the parsers named here, each of which is tested on real vLLM.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

THINK_START = "<think>"
THINK_END = "</think>"
CALL_START = "<tool_call>"
CALL_END = "</tool_call>"

Kind = Literal["reasoning", "text", "call"]

_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+', re.ASCII | re.DOTALL
)


class Part(NamedTuple):
    kind: Kind
    text: str  # of a call, the JSON of its arguments, as far as it goes
    name: str = ""  # of a call
    is_closed: bool = False  # the client has been told that it has ended


class Markup(NamedTuple):
    """The output so far. A parser does not look for an open call in its prompt, so it must see the last one again."""

    settled: str  # goes into the prompt
    last_call: str  # must be written again, and lacks its end marker


class Parsers(NamedTuple):
    """The names that the engines were given."""

    tool_call: str | None = None
    reasoning: str | None = None

    def are_known(self, *, has_tools: bool) -> bool:
        """Without tools, vLLM skips the tool parser, except that gpt-oss's reads every reply."""
        is_skipped = not has_tools and self.tool_call not in _ALWAYS_PARSING
        return self.reasoning in (None, *_REASONING_PARSERS) and (
            is_skipped or self.tool_call in (None, *_CALL_WRITERS)
        )

    def may_find(self, kind: Kind) -> bool:
        """Some models have a parser without being given one, and it is not a known one."""
        if kind == "reasoning":
            return self.reasoning in _REASONING_PARSERS
        return kind == "text" or self.tool_call in _CALL_WRITERS

    def write(self, parts: Sequence[Part], prompt_end: str) -> Markup:
        """Raises ValueError if the parsers would not read these parts from it."""
        self._check(parts)
        settled = self._write_reasoning(parts, prompt_end.rstrip())
        last_call = ""
        for part in parts:
            if last_call:
                settled += last_call + CALL_END + ("\n" if part.kind == "call" else "")
                last_call = ""
            if part.kind == "text":
                settled += part.text
            elif part.kind == "call":
                assert self.tool_call
                last_call = _CALL_WRITERS[self.tool_call](part.name, part.text)
        return Markup(settled, last_call)

    def _check(self, parts: Sequence[Part]) -> None:
        markers = [THINK_START, THINK_END] if self.reasoning else []
        markers += [CALL_START, CALL_END] if self.tool_call else []
        for index, part in enumerate(parts):
            if not self.may_find(part.kind) or (part.kind == "reasoning" and index > 0):
                raise ValueError(f"no known parser writes this {part.kind}")
            if any(marker in part.text for marker in markers):
                raise ValueError("the reply spells out a marker, which would become the marker's own token")
            if part.kind == "call" and index < len(parts) - 1 and not is_json(part.text):
                raise ValueError("a call has ended with unfinished arguments")

    def _write_reasoning(self, parts: Sequence[Part], prompt_end: str) -> str:
        if not self.reasoning:
            return ""
        is_open = prompt_end.endswith(THINK_START)
        start = "" if is_open else THINK_START
        if parts[0].kind == "reasoning":
            return start + parts[0].text + ("" if is_reasoning(parts) else THINK_END)
        # qwen3 can be told that thinking is off. deepseek_r1 takes everything for reasoning until it has seen the end.
        needs_end = is_open or (self.reasoning == "deepseek_r1" and not prompt_end.endswith(THINK_END))
        return start + THINK_END if needs_end else ""


def is_reasoning(parts: Sequence[Part]) -> bool:
    """Whether the model's next token may still be reasoning."""
    return parts[-1].kind == "reasoning" and not parts[-1].is_closed


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_string(text: str) -> tuple[str, str]:
    """The whole characters at the start of the inside of a JSON string, and the rest of `text`."""
    whole = _WHOLE_CHARACTERS.match(text)
    assert whole
    return json.loads(f'"{whole[0]}"', strict=False), text[whole.end() :]


def _write_json_call(name: str, arguments: str) -> str:
    text = f'{CALL_START}\n{{"name": "{name}"'
    if arguments:
        text += f', "arguments": {arguments}'
    return text + "}\n" if is_json(arguments) else text


def _write_xml_call(name: str, arguments: str) -> str:
    text = f"{CALL_START}\n<function={name}>\n"
    key = _KEY.match(arguments)
    while key:
        text += f"<parameter={json.loads(key[1])}>\n"
        try:
            value, end = json.JSONDecoder().raw_decode(arguments, key.end())
        except ValueError:  # only a string is streamed before it has ended
            begun, _ = read_string(arguments[key.end() + 1 :])
            # The parser takes one newline off the end, so it has seen two.
            return text + begun + ("\n" if begun.endswith("\n") else "")
        text += value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text += "\n</parameter>\n"
        key = _KEY.match(arguments, end)
    return text + "</function>\n" if is_json(arguments) else text


_REASONING_PARSERS = ("qwen3", "deepseek_r1")
_ALWAYS_PARSING = ("openai",)
_CALL_WRITERS: dict[str, Callable[[str, str], str]] = {
    "hermes": _write_json_call,
    "qwen3_json": _write_json_call,  # another name for hermes
    "qwen3_coder": _write_xml_call,
    "qwen3_xml": _write_xml_call,  # another name for qwen3_coder
}
