"""The `baton` command."""

import importlib
import pkgutil
from typing import Any

import click

from baton import commands
from baton_core.errors import BatonError


class _Commands(click.Group):
    """Imports only the subcommand that runs, so that a router process never loads the operator or the lab."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BatonError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="baton-inference", prog_name="baton")
def main() -> None:
    """Serve a language model on separate prefill and decode vLLM engines."""
