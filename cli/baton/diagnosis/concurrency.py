"""Asks many routers or engines at once, of which some may fail."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from baton_core.errors import BatonError

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


async def gather_by_key(
    keys: Iterable[_Key], work: Callable[[_Key], Awaitable[_Value]]
) -> tuple[dict[_Key, _Value], dict[_Key, str]]:
    """Do the work for all keys at once. Returns the results, and why the others have none."""
    keys = list(keys)
    results: dict[_Key, _Value] = {}
    causes: dict[_Key, str] = {}
    outcomes = await asyncio.gather(*map(work, keys), return_exceptions=True)
    for key, outcome in zip(keys, outcomes, strict=True):
        if isinstance(outcome, BatonError):
            causes[key] = str(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            results[key] = outcome
    return results, causes
