"""The arguments by which `baton status` and `baton doctor` find a pool."""

from collections.abc import Callable
from typing import TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., None])


def target_options(command: _Command) -> _Command:
    for add in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option("--context", help="The kubeconfig context. By default, the current one."),
        click.option("--namespace", "-n", help="The pool's namespace. By default, the context's."),
        click.argument("target", metavar="[POOL | ADMIN_URL]", required=False),
    ):
        command = add(command)
    return command
