"""The options that a user adds to each engine's `srun`."""

import re
import shlex
from collections.abc import Sequence

from baton_core.errors import InputError


def read_options(srun_args: Sequence[str] | str) -> list[str]:
    try:
        words = shlex.split(srun_args) if isinstance(srun_args, str) else [str(word) for word in srun_args]
    except ValueError as error:
        raise InputError(f"the options for srun cannot be read: {error}") from None
    for word in words:
        _check(word)
    return words


def _check(word: str) -> None:
    """srun takes any other word for the command, and any start of an option's name for that option."""
    name, _, value = word.partition("=")
    if not re.fullmatch(r"--[\w-]+", name):
        raise InputError(f"the options for srun must be options, each as --name or --name=value, and not {word!r}")
    if "--export".startswith(name) and value.partition(",")[0].upper() != "ALL":
        raise InputError(
            "srun's --export must begin with ALL, or the engines would lose their key and settings. "
            "Give them variables in spec.engine.env."
        )
    if "--input".startswith(name):
        raise InputError("srun's --input cannot be changed: a step ends when Baton closes its standard input")
