"""What counts as breaking a public interface.

An interface maps the path of each of its parts, such as `spec/model/name` or `bench/--rate`, to the facts about it.
"""

import json
from pathlib import Path

PINNED = Path(__file__).with_name("pinned")
# A list under one of these may grow. With no list, anything is allowed.
ALLOWED_VALUES = ("types", "choices")


def pinned(name):
    return json.loads((PINNED / f"{name}.json").read_text())


def breaking_changes(released, current):
    changes = [f"{path} is gone" for path in released if path not in current]
    for path, facts in current.items():
        parent = path.rpartition("/")[0]
        was_required = released.get(path, {}).get("required")
        if facts.get("required") and not was_required and (not parent or parent in released):
            changes.append(f"{path} is newly required")
        if path in released:
            changes += [f"{path}: {change}" for change in _changed_facts(released[path], facts)]
    return changes


def _changed_facts(released, current):
    for name in ALLOWED_VALUES:
        if name not in current:
            continue
        if name not in released:
            yield f"{name} are newly limited to {current[name]}"
        elif not set(released[name]) <= set(current[name]):
            yield f"{name} were {released[name]}, and are {current[name]}"
    for name, value in released.items():
        if name not in (*ALLOWED_VALUES, "required") and (name not in current or current[name] != value):
            yield f"{name} was {value!r}, and is {current.get(name)!r}"


def lost_values(stored, opened, path=""):
    """The paths in a stored document whose values are missing or different once Baton has opened it."""
    if isinstance(stored, dict) and isinstance(opened, dict):
        lost = [f"{path}/{key}" for key in stored if key not in opened]
        for key in stored.keys() & opened.keys():
            lost += lost_values(stored[key], opened[key], f"{path}/{key}")
        return lost
    if isinstance(stored, list) and isinstance(opened, list) and len(stored) == len(opened):
        return lost_values(dict(enumerate(stored)), dict(enumerate(opened)), path)
    return [] if stored == opened else [path]
