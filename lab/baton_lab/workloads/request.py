"""One request of a workload.

A prompt is described, not stored, so that an hour of long prompts fits in memory. It is a row of parts, each the start
of an endless text that the part's id stands for. The simulator derives cache blocks from the parts and the load
generator derives words from them, so both see the same shared prefixes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

BLOCK_TOKENS = 256
BYTES_PER_TOKEN = 4
MAX_TOKENS = 10_000_000
MAX_REQUESTS = 2_000_000

# As `Request.after`: wait for whichever user of a closed loop is free first.
ANY = -1


def text_id(text: str) -> int:
    """An id for a part that is the same in every process."""
    return xxhash.xxh3_64_intdigest(text.encode())


class Part(NamedTuple):
    id: int
    tokens: int

    @classmethod
    def unshared(cls, index: int, tokens: int) -> "Part":
        """Text that only the request with this index has."""
        # Python hashes -1 and -2 alike.
        return cls(-2 - index, tokens)


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Request:
    at: float
    """Seconds from the start of the run or, with `after`, from the end of the request that this one waits for."""
    input_tokens: int
    output_tokens: int
    parts: tuple[Part, ...] = ()
    """What the prompt is made of. Without parts it shares nothing with any other."""
    after: int | None = None
    """The index of the turn that this one follows, or `ANY`."""
    text: tuple[Message, ...] = ()
    """The recorded conversation, where the trace has one."""
    not_before: float = 0
    """For a later turn with a recorded time: the least seconds from the start of its conversation."""
    system_parts: int = 0
    """How many of the first parts are a system prompt, which is the same in every round."""
    round: int = 0
    """Requests of different rounds share nothing else, so that repeated traffic does not find itself cached."""
    until: float | None = None
    """It is not sent at or after this many seconds from the start of the run."""
    repeats: bool = False
    """The users of a closed loop take it up again in a new round, until then."""

    @property
    def is_follow_up(self) -> bool:
        return self.after is not None and self.after != ANY

    def blocks(self, block_tokens: int = BLOCK_TOKENS) -> list[int]:
        """An id for each full block of the prompt. Two ids are equal when the prompts agree up to that block's end."""
        ids: list[int] = []
        start = 0
        chain = 0
        for position, part in enumerate(self.parts):
            if position == self.system_parts:
                chain += self.round
            chain = hash((chain, start, part.id)) & (2**62 - 1)
            start += part.tokens
            ids.extend(range(chain + len(ids), chain + start // block_tokens))
        return ids

    def shortened(self, max_length: int) -> "Request":
        """This request cut to fit a model's context. A long prompt leaves the answer at most half of it."""
        if self.input_tokens + self.output_tokens <= max_length:
            return self
        output_tokens = min(self.output_tokens, max(max_length // 2, max_length - self.input_tokens))
        input_tokens = min(self.input_tokens, max_length - output_tokens)
        room = input_tokens
        parts = []
        for part in self.parts:
            if room > 0:
                parts.append(Part(part.id, min(part.tokens, room)))
            room -= part.tokens
        text = tuple(
            Message(message.role, message.content.encode()[: part.tokens * BYTES_PER_TOKEN].decode(errors="ignore"))
            for message, part in zip(self.text, parts, strict=False)
        )
        return replace(self, input_tokens=input_tokens, output_tokens=output_tokens, parts=tuple(parts), text=text)
