"""Reads the YAML and JSON files that users write, and says exactly what is wrong with a bad one."""

import difflib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from baton_core.errors import InputError

MAX_BYTES = 1024 * 1024
MAX_VALUES = 200_000  # once aliases are expanded

Model = TypeVar("Model", bound=BaseModel)


class _JsonValues(SafeConstructor):
    """Leaves dates as text, as Kubernetes does."""


_JsonValues.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _QuotedText(SafeRepresenter):
    """Also quotes the text that only YAML 1.1 would take for a number or a boolean."""

    def represent_str(self, data: str) -> Any:
        risky = re.fullmatch(r"[-+]?[0-9][0-9_:.]*|y|n|yes|no|on|off", data, re.IGNORECASE)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if risky else None)


_QuotedText.add_representer(str, _QuotedText.represent_str)


def read_document(path: Path | str) -> dict[str, Any]:
    """The one mapping in a YAML 1.2 or JSON file. An empty file gives an empty mapping."""
    documents = read_documents(path)
    if len(documents) > 1:
        raise InputError(f"{path}: holds {len(documents)} YAML documents, but one is expected")
    return documents[0] if documents else {}


def read_documents(path: Path | str) -> list[dict[str, Any]]:
    """Every mapping in a file that may hold several, separated by `---`."""
    text = _read_text(Path(path))
    try:
        documents = [document for document in _load(text) if document is not None]
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # The rest of ruamel's message quotes values from the file, which may be secrets.
        problem = str(error.problem).partition(" with value")[0]
        raise InputError(f"{path}{line}: not valid YAML: {problem}{_hint(problem, text)}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply") from None
    if not all(isinstance(document, dict) for document in documents):
        raise InputError(f"{path}: expected fields such as `name: value` at the top level")
    _check_size(documents, path)
    return documents


def to_yaml(*documents: object) -> str:
    """YAML that reads the same in version 1.1, which kubectl and PyYAML use, as in 1.2."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _QuotedText
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump_all(json.loads(json.dumps(documents)), stream)  # the copy shares no parts, so it needs no anchors
    return stream.getvalue()


def parse(model: type[Model], data: object, source: Path | str, *, from_text: bool = False) -> Model:
    """Validate what a user wrote. The error has one line per mistake, each naming its field.

    `from_text` lets any number or boolean be given as text, which is all that an environment variable can hold.
    """
    try:
        return model.model_validate(data, by_alias=True, by_name=False, strict=False if from_text else None)
    except ValidationError as error:
        problems = list(dict.fromkeys(line for detail in error.errors() for line in _explain(model, detail)))
        separator = "\n  " if len(problems) > 1 else " "
        raise InputError(separator.join([f"{source}:", *problems])) from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: is larger than the limit of 1 MiB")
    try:
        # Files that were joined together have a byte order mark at each join.
        return content.decode(json.detect_encoding(content)).replace("\n\ufeff", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def _load(text: str) -> list[Any]:
    try:
        return [json.loads(text, object_pairs_hook=_unique)]  # JSON may be indented with tabs, which YAML refuses
    except json.JSONDecodeError:
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _JsonValues
        return list(yaml.load_all(text))


def _hint(problem: str, text: str) -> str:
    """Names a cause that an editor does not show."""
    if "'\\t'" in problem:
        return " (indent with spaces, not tabs)"
    lines = [number for number, line in enumerate(text.split("\n"), 1) if "\xa0" in line]
    return f" (line {lines[0]} has a no-break space, which YAML does not take for a space)" if lines else ""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"found duplicate key {json.dumps(key)}")
    return dict(pairs)


def _check_size(documents: list[Any], path: Path | str) -> None:
    values = list(documents)
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_VALUES:
            raise InputError(f"{path}: holds more than {MAX_VALUES:,} values once its aliases are expanded")


def _explain(model: type[BaseModel], detail: ErrorDetails) -> list[str]:
    location = detail["loc"]
    given = detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            message = "unknown field" + _suggest_field(model, location)
        case "invalid_key":
            message = "unknown field; write a number with no commas"
        case "missing":
            message = "is required"
        case "value_error":
            message = str(detail["ctx"]["error"])
        case "string_type" if isinstance(given, int | float):
            message = "must be text: put it in quotes"
        case "int_type" | "float_type" if isinstance(given, str):
            message = "must be a number, with no quotes or unit"
        case "bool_type":
            message = "must be true or false, with no quotes"
        case "model_type" | "dict_type":
            message = "must be a mapping of fields"
        case "tuple_type" | "list_type":
            message = "must be a list"
        case _:
            message = detail["msg"].replace("Input should", "must").replace("String should", "must")
    field = _dotted(location)
    return [f"{field}: {line}" if field else line for line in message.splitlines()]


def _dotted(location: Sequence[int | str]) -> str:
    parts = (f".{part}" if isinstance(part, str) and part.isprintable() else f"[{part!r}]" for part in location)
    return "".join(parts).removeprefix(".")


def _suggest_field(model: type[BaseModel], location: Sequence[int | str]) -> str:
    """The nearest name beside the unknown one, or else the places where that very name belongs."""
    *parent, name = (part for part in location if isinstance(part, str))
    if ":" in name:
        return "; put a space after the colon"
    paths = list(_field_paths(model))
    siblings = {path[-1].lower(): path[-1] for path in paths if list(path[:-1]) == parent}
    elsewhere = [_dotted(path) for path in paths if path[-1] == name]
    spelling = name.lower().replace("_", "").replace("-", "")
    close = difflib.get_close_matches(spelling, siblings, n=1, cutoff=0.8 if elsewhere else 0.6)
    guesses = [siblings[close[0]]] if close else elsewhere[:3]
    return f"; did you mean {' or '.join(guesses)}?" if guesses else ""


def _field_paths(annotation: object, seen: tuple[object, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation not in seen:
        for name, field in annotation.model_fields.items():
            yield (field.alias or name,)
            yield from ((field.alias or name, *path) for path in _field_paths(field.annotation, (*seen, annotation)))
    for argument in get_args(annotation):
        yield from _field_paths(argument, seen)
