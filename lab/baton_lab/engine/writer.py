"""Writes a text piece by piece, where each piece is one of a few that a hash of the text so far allows.

The same code reads: as long as there is given text, that decides each choice. So a text can be carried on from any
byte, whatever its tokens were, and a text that the writer could not have written is noticed.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

# No piece starts another, so a text splits into pieces in one way only. All start with white space.
_WORDS = """
    and the was has had can may not but for all one two ten old new red far low hot dry sea sky sun bay oak elm fox
    owl cat dog bee ant map key cup jar inn hut men ran sat saw met led put got dug lit
""".split()  # noqa: SIM905
_PIECES = [f" {word}" for word in _WORDS] + [" été", " 鑫", " 🦩", ' "so"', " a\\b", " to<b>", "\nSo", " \x1bc"]
_PIECES_IN_JSON = [json.dumps(piece, ensure_ascii=False)[1:-1] for piece in _PIECES]
_CHOICES = 3
_DEEPEST_NESTING = 8  # a schema may refer to itself


class StrayTextError(Exception):
    """The given text is not one that the writer could have written."""


class Writer:
    def __init__(self, seed: int, prompted: bytes, noise: Iterator[int]) -> None:
        """`prompted` is the start of the text, from the prompt. `noise` picks among the choices: 0 takes the first."""
        self.pieces: list[bytes] = []  # what follows `prompted`
        self._hash = xxhash.xxh3_64(seed=seed)
        self._prompted_bytes = len(prompted)  # still ahead
        self._given = prompted  # still ahead
        self._noise = noise

    @property
    def ahead(self) -> bytes:
        """The given text that has not been passed yet."""
        return self._given

    @property
    def in_prompt(self) -> bool:
        return self._prompted_bytes > 0

    def force(self, text: bytes) -> None:
        self._given += text

    def skip_prompt(self) -> None:
        self._pass(self._given[: self._prompted_bytes])

    def skip_given(self) -> None:
        self._pass(self._given)

    def number(self, lowest: int, highest: int) -> int:
        """A number that the text so far decides."""
        return lowest + self._hash.intdigest() % (highest - lowest + 1)

    def write(self, *options: str) -> str:
        """Write one of the options, of which none may start another."""
        fitting = [option for option in options if self._fits(option.encode(errors="replace"))]
        if not fitting:
            raise StrayTextError
        chosen = fitting[next(self._noise) % len(fitting)] if len(fitting) > 1 else fitting[0]
        self._pass(chosen.encode(errors="replace"))
        return chosen

    def write_one_of(self, options: Sequence[str], choices: int = _CHOICES) -> str:
        """Write one of the few options that the text so far allows."""
        first = self.number(0, len(options) - 1)
        allowed = [options[(first + step) % len(options)] for step in range(min(choices, len(options)))]
        shorter = {option for option in allowed for other in allowed if other != option and other.startswith(option)}
        return self.write(*(option for option in allowed if option not in shorter))

    def write_sentence(self) -> None:
        for _ in range(self.number(8, 16)):
            self.write_one_of(_PIECES)
        self.write(".")

    def write_json(self, schema: Any) -> None:
        self._write_value(schema, schema, 0)

    def _write_value(self, schema: Any, root: Any, depth: int) -> None:
        match schema:
            case _ if depth > _DEEPEST_NESTING:
                self.write("null")
            case {"$ref": str(reference)}:
                target = root
                for name in reference.split("/")[1:]:
                    target = target[name]
                self._write_value(target, root, depth + 1)
            case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
                self._write_value(first, root, depth + 1)
            case {"type": [first, *_]}:
                self._write_value(schema | {"type": first}, root, depth + 1)
            case {"type": "array"}:
                self.write("[")
                for index in range(schema.get("minItems") or 1):
                    self.write(", " if index else "")
                    self._write_value(schema.get("items"), root, depth + 1)
                self.write("]")
            case {"properties": dict(properties)}:
                self.write("{")
                for index, (name, part) in enumerate(properties.items()):
                    self.write((", " if index else "") + json.dumps(name, ensure_ascii=False) + ": ")
                    self._write_value(part, root, depth + 1)
                self.write("}")
            case _:
                self._write_scalar(schema)

    def _write_scalar(self, schema: Any) -> None:
        match schema:
            case {"const": value}:
                self.write(json.dumps(value, ensure_ascii=False))
            case {"enum": [_, *_] as values}:
                self.write_one_of([json.dumps(value, ensure_ascii=False) for value in values])
            case {"type": "string"}:
                self.write('"')
                for _ in range(min(self.number(8, 16), schema.get("maxLength", 100) // 6)):
                    self.write_one_of(_PIECES_IN_JSON)
                self.write('"')
            case {"type": "integer" | "number"}:
                lowest = int(schema.get("minimum", min(1, schema.get("maximum", 1))))
                highest = int(min(schema.get("maximum", lowest + 98), lowest + 98))
                self.write_one_of([str(number) for number in range(lowest, max(lowest, highest) + 1)])
            case {"type": "boolean"}:
                self.write_one_of(["true", "false"])
            case {"type": "null"}:
                self.write("null")
            case _:
                self.write_json({"properties": {"answer": {"type": "string"}}})

    def _fits(self, piece: bytes) -> bool:
        return self._given.startswith(piece) or piece.startswith(self._given)

    def _pass(self, piece: bytes) -> None:
        self._hash.update(piece)
        if len(piece) > self._prompted_bytes:
            self.pieces.append(piece[self._prompted_bytes :])
        self._given = self._given[len(piece) :]
        self._prompted_bytes = max(0, self._prompted_bytes - len(piece))
