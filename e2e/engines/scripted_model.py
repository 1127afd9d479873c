"""The part of a scripted pool that runs inside vLLM: a model that says what it is told, and streams that break on cue.

scripted_pool.py copies this file into the model's folder, and writes the cues beside it. The server, the parsers and
the grammars are stock.
"""

import json
import time
from pathlib import Path

from tokenizers import Tokenizer
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

FOLDER = Path(__file__).parent
ASSISTANT_TURN = b"<|im_start|>assistant\n"
TOOL_TURN = b"<|im_start|>tool\n"
END_OF_TURN = b"<|im_end|>"
FORBIDDEN = -1e30  # a grammar has set the logit to minus infinity
FAVOUR = 60  # added to a logit, it leaves the other tokens no chance


class Vocabulary:
    """Tokens as bytes, since a token may hold part of a character."""

    def __init__(self):
        self._tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
        # A byte-level tokenizer spells a printable byte as itself, and the others as the characters from U+0100 on.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
        spellings = self._tokenizer.get_vocab()
        self._ids = {bytes(map(byte_of.get, spelling)): token for spelling, token in spellings.items()}
        self._bytes = {token: data for data, token in self._ids.items()}

    def decode(self, tokens):
        return b"".join(self._bytes.get(token, b"") for token in tokens)

    def first_token(self, data):
        try:
            return self._tokenizer.encode(data.decode(), add_special_tokens=False).ids[0]
        except UnicodeDecodeError:  # it starts inside a character
            return self._ids[data[:1]]


class Scripted(AdapterLogitsProcessor):
    """Favours, equally, the next token of each reply that starts with what has been written. Else it ends the turn."""

    def __init__(self, *args):
        super().__init__(*args)
        self._vocabulary = Vocabulary()

    def is_argmax_invariant(self):
        return False

    def apply(self, logits):
        time.sleep(json.loads((FOLDER / "seconds_per_token").read_text()))
        return super().apply(logits)

    def new_req_logits_processor(self, params):
        script = json.loads((FOLDER / "replies").read_text())

        def favour(prompt, output, logits):
            history, _, written = self._vocabulary.decode([*prompt, *output]).rpartition(ASSISTANT_TURN)
            replies = script["after_tool" if TOOL_TURN in history else "first"]
            tokens = self._next_tokens([reply.encode() + END_OF_TURN for reply in replies], written)
            allowed = [token for token in tokens if logits[token] > FORBIDDEN]
            logits[allowed] = logits.max().item() + FAVOUR
            return logits

        return favour

    def _next_tokens(self, replies, written):
        rests = [reply.removeprefix(written) for reply in replies if reply.startswith(written) and reply != written]
        return {self._vocabulary.first_token(rest) for rest in rests or [END_OF_TURN]}


class Cut:
    """ASGI middleware that breaks a stream after as many writes as the next cue says."""

    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        writes_left = None

        async def send_until_cut(message):
            nonlocal writes_left
            if any(value.startswith(b"text/event-stream") for _, value in message.get("headers", ())):
                writes_left = claim_cut()
            elif writes_left is not None:
                writes_left -= 1
                if writes_left < 0:
                    raise ConnectionAbortedError("cut on cue")
            await send(message)

        await self._app(scope, receive, send_until_cut)


def claim_cut():
    """The engines share the cues, and each goes to the engine that deletes it."""
    for cue in sorted(FOLDER.glob("cut-*")):
        try:
            writes = json.loads(cue.read_text())
            cue.unlink()
        except FileNotFoundError:
            continue
        return writes
    return None
