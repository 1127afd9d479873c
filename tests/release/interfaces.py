"""Describes the public interfaces of the installed Baton, in the form that `compatibility.py` compares.

At a release, `python -m tests.release.interfaces` pins them.
"""

import asyncio
import inspect
import json
import os
import typing
from pathlib import Path
from unittest import mock

import click

import baton
from baton.main import main
from baton_core.documents import read_document
from baton_core.pool.routing import RouterSettings
from baton_router.config import load_config
from tests.release.compatibility import PINNED
from tests.release.router_over_http import observe_router

ROOT = Path(__file__).parents[2]
PROTOCOL_METHODS = ("__enter__", "__aenter__", "__iter__", "__aiter__")


def crd():
    spec = read_document(ROOT / "crds/inferencepools.baton.dev.yaml")["spec"]
    names = spec["names"]
    parts = {"names": {"group": spec["group"], "scope": spec["scope"], "kind": names["kind"]}}
    parts |= {f"names/{name}": {} for name in (names["plural"], names["singular"], *names["shortNames"])}
    for version in spec["versions"]:
        parts |= _fields(version["schema"]["openAPIV3Schema"], version["name"], {})
        parts[version["name"]] |= {"served": version["served"], **version["subresources"]}
    return parts


def chart_values():
    schema = json.loads((ROOT / "charts/baton/values.schema.json").read_text())
    parts = _fields(schema, "values", schema["definitions"])

    def add_defaults(path, value):
        if isinstance(value, dict) and value:
            for name, inner in value.items():
                add_defaults(f"{path}/{name}", inner)
        else:
            parts.setdefault(path, {})["default"] = value

    add_defaults("values", read_document(ROOT / "charts/baton/values.yaml"))
    return parts


def router_settings():
    schema = RouterSettings.model_json_schema()
    parts = _fields(schema, "settings", schema.get("$defs", {}))
    untouched = _settings_with({})
    for name in RouterSettings.model_fields:
        variable = f"BATON_{name.upper()}"
        if _settings_with({variable: "junk"}) != untouched:
            parts[variable] = {}
    return parts


def _settings_with(variables):
    """The router's settings, or why it refuses them."""
    with mock.patch.dict(os.environ, {"BATON_DECODE": "http://127.0.0.1:1"} | variables, clear=True):
        try:
            return load_config(None, {}).settings
        except baton.InputError as error:
            return str(error)


def _fields(schema, path, definitions):
    """The parts of a JSON schema."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    facts = {}
    alternatives = schema.get("anyOf", [schema])
    if all("type" in alternative for alternative in alternatives):
        facts["types"] = sorted(_listed([alternative["type"] for alternative in alternatives]))
    if "enum" in schema:
        facts["choices"] = schema["enum"]
    if "default" in schema and not (schema["default"] and isinstance(schema["default"], dict)):
        facts["default"] = schema["default"]  # An object's default grows with its fields, which have their own.
    parts = {path: facts}
    for name, field in schema.get("properties", {}).items():
        parts |= _fields(field, f"{path}/{name}", definitions)
    for name in schema.get("required", []):
        parts[f"{path}/{name}"]["required"] = True
    for keyword in ("items", "additionalProperties"):
        if isinstance(schema.get(keyword), dict):
            parts |= _fields(schema[keyword], f"{path}/*", definitions)
    return parts


def _listed(values):
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def commands():
    context = click.Context(main)
    parts = {}
    for name in main.list_commands(context):
        parts[name] = {}
        parameters = main.get_command(context, name).params
        arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
        for position, argument in enumerate(arguments, 1):
            parts[f"{name}/argument {position}"] = _parameter(argument)
        for option in parameters:
            if isinstance(option, click.Option):
                parts |= {f"{name}/{flag}": _parameter(option) for flag in option.opts + option.secondary_opts}
    return parts


def _parameter(parameter):
    info = parameter.to_info_dict()
    facts = {"required": info["required"], "variable": info["envvar"], "switch": info.get("is_flag")}
    facts["repeatable"] = info["multiple"] or info["nargs"] == -1
    facts["choices"] = list(info["type"].get("choices", []))
    facts = {name: value for name, value in facts.items() if value}
    if isinstance(info["default"], str | int | float):
        facts["default"] = info["default"]
    if isinstance(parameter.type, click.types.IntParamType):
        facts["types"] = ["integer"]
    elif isinstance(parameter.type, click.types.FloatParamType):
        facts["types"] = ["fraction", "integer"]
    return facts


def python_api():
    parts = {}
    for name in baton.__all__:
        kind = getattr(baton, name)
        parts[name] = {}
        if typing.is_typeddict(kind):
            parts |= _keywords(name, kind)
        elif issubclass(kind, Exception):
            bases = [base.__name__ for base in kind.__mro__[1:] if base.__name__ in baton.__all__]
            parts |= {f"{name}/is a {base}": {} for base in bases}
            parts |= {f"{name}/{attribute}": {} for attribute in vars(kind("why"))}
        else:
            parts |= _members(name, kind)
    parts |= _signature("Pool/__init__", baton.Pool.__init__)
    parts |= _signature("AsyncPool/__init__", baton.AsyncPool.__init__)
    return parts


def _members(path, kind):
    parts = {}
    for name, member in inspect.getmembers(kind):
        if name in PROTOCOL_METHODS:
            parts[f"{path}/{name}"] = {}
        elif name.startswith("_"):
            continue
        elif callable(member):
            parts |= _signature(f"{path}/{name}", member)
        else:
            parts[f"{path}/{name}"] = {"callable": False}
    return parts


def _signature(path, function):
    parts = {path: {"callable": True, "async": inspect.iscoroutinefunction(function)}}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            for keywords in typing.get_args(parameter.annotation):
                parts |= _keywords(path, keywords)
            continue
        facts = {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts["position"] = position
        parts[f"{path}/{parameter.name}"] = facts
    return parts


def _keywords(path, typed_dict):
    parts = {f"{path}/{name}": {} for name in sorted(typed_dict.__optional_keys__)}
    return parts | {f"{path}/{name}": {"required": True} for name in sorted(typed_dict.__required_keys__)}


def router():
    return asyncio.run(observe_router())


INTERFACES = (crd, chart_values, router_settings, commands, python_api, router)

if __name__ == "__main__":
    for describe in INTERFACES:
        lines = [f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in describe().items()]
        (PINNED / f"{describe.__name__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
