"""Turns a request into text of the right length that shares the right prefixes, with no tokenizer.

A common three-letter word after a space is one token in the usual vocabularies. It is also four characters, which is
what a router that does not tokenize takes a token to be.
"""

import hashlib

import numpy as np

from baton_lab.workloads.request import Message, Part, Request

_VOCABULARY = """
the and for are but not you all any can had her was one our out day get has him his how man new now old see
two way who boy did its let put say she too use act add age air art bad bar bed big box car cut dog end eye far
few fit fun got hit hot job key law
"""
_WORDS = np.array([f" {word}" for word in _VOCABULARY.split()], dtype="S4")
_TAG_TOKENS = 4


def prompt(request: Request, salt: str = "") -> str:
    """The prompt as one text. Prompts with different salts share no prefix, so a new salt meets a cold cache."""
    if request.text:
        return "\n\n".join(message.content for message in messages(request, salt))
    parts = request.parts or (Part(id(request), request.input_tokens),)
    system = [_words(part, salt) for part in parts[: request.system_parts]]
    own = [_words(part, _round_salt(request, salt)) for part in parts[request.system_parts :]]
    return "".join(system + own)


def messages(request: Request, salt: str = "") -> list[Message]:
    """The prompt as a chat. The server's chat template adds a few tokens to it."""
    if not request.text:
        return [Message("user", prompt(request, salt))]
    first, *rest = request.text
    salt = _round_salt(request, salt)
    tag = f"{_words(Part(0, _TAG_TOKENS), salt).strip()}\n" if salt else ""
    return [Message(first.role, tag + first.content), *rest]


def _round_salt(request: Request, salt: str) -> str:
    return f"{salt}/round {request.round}" if request.round else salt


def _words(part: Part, salt: str) -> str:
    # SHAKE's shorter outputs are prefixes of its longer ones, as a part's must be.
    choices = hashlib.shake_128(f"{salt}/{part.id}".encode()).digest(part.tokens)
    return _WORDS[np.frombuffer(choices, dtype=np.uint8) % len(_WORDS)].tobytes().decode()
