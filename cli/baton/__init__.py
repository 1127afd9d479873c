"""Baton serves a language model on separate prefill and decode vLLM engines.

The names here are its whole public Python API (docs/python.md). Each loads on first use, since every `baton` process
imports this package, and a router has no use for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "baton.api.blocking": ["Pool", "Queue"],
    "baton.api.pool": ["AsyncPool"],
    "baton.api.queue": ["AsyncQueue"],
    "baton.api.options": ["ChatOptions", "EmbedOptions", "SamplingOptions"],
    "baton.api.results": ["Completion", "Embedding", "Logprob", "Output", "Usage"],
    "baton.api.errors": ["RequestError", "RequestTimeoutError", "UnreachableError"],
    "baton_core.errors": ["BatonError", "InputError"],
}

if TYPE_CHECKING:
    from baton.api.blocking import Pool as Pool
    from baton.api.blocking import Queue as Queue
    from baton.api.errors import RequestError as RequestError
    from baton.api.errors import RequestTimeoutError as RequestTimeoutError
    from baton.api.errors import UnreachableError as UnreachableError
    from baton.api.options import ChatOptions as ChatOptions
    from baton.api.options import EmbedOptions as EmbedOptions
    from baton.api.options import SamplingOptions as SamplingOptions
    from baton.api.pool import AsyncPool as AsyncPool
    from baton.api.queue import AsyncQueue as AsyncQueue
    from baton.api.results import Completion as Completion
    from baton.api.results import Embedding as Embedding
    from baton.api.results import Logprob as Logprob
    from baton.api.results import Output as Output
    from baton.api.results import Usage as Usage
    from baton_core.errors import BatonError as BatonError
    from baton_core.errors import InputError as InputError
else:
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'baton' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
