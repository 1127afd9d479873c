"""The root of Baton's exceptions."""


class BatonError(Exception):
    """A failure whose message is written for the user. The `baton` command prints it without a traceback."""


class InputError(BatonError, ValueError):
    """A file or argument is wrong. The message names the field or line."""
