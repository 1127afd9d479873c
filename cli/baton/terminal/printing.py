"""The two kinds of output that are the same in every command."""

import json
from collections.abc import Iterable, Mapping

import click
from rich.console import Console
from rich.text import Text


def print_json(document: Mapping[str, object], *, one_line: bool = False) -> None:
    """Keys are in camelCase, as in every file that Baton reads or writes."""
    click.echo(json.dumps({"formatVersion": 1, **document}, indent=None if one_line else 2))


def print_warnings(warnings: Iterable[str]) -> None:
    console = Console(stderr=True, soft_wrap=True)
    for warning in warnings:
        console.print(Text(f"Warning: {warning}", style="yellow"))
