"""What an engine of an updatable pool has loaded on top of its model, and what it is told to load."""

from pydantic import Field

from baton_core.schema import Schema

BASE_VERSION = "default"  # what vLLM calls the weights that it started with


class Adapter(Schema):
    name: str = Field(pattern=r"^[^-=,\s][^=,\s]*$", max_length=128)
    """What clients put in `model` to use this adapter."""
    path: str = Field(pattern=r"^[^,]+$", max_length=1024)
    """A Hugging Face repository, or a directory that the engines can read."""


class Checkpoint(Schema):
    path: str = Field(pattern=r"^\S", max_length=1024)
    """A directory that the engines can read, with all the model's weights. Each version needs its own."""
    version: str = Field(pattern=r"^[A-Za-z0-9][-._:+A-Za-z0-9]*$", max_length=128)
    """The name of these weights, such as `"40"`. Replies carry it in `x-baton-weights-version`."""
