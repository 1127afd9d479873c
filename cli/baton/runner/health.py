"""Asks a local pool's processes whether they are ready."""

import json
import urllib.request
from http.client import HTTPException

from baton.runner.process import Process

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_healthy(url: str) -> bool:
    return _get(f"{url}/health") is not None


def unused_engines(admin_url: str, engines: list[Process]) -> list[str]:
    """The names of the engines that the router would not send a request to."""
    listed = json.loads(_get(f"{admin_url}/engines") or "{}").get("engines", [])
    usable = {engine["url"] for engine in listed if engine["state"] == "ready"}
    return [engine.name for engine in engines if engine.url not in usable]


def _get(url: str) -> bytes | None:
    try:
        with _DIRECT.open(url, timeout=2) as reply:
            return bytes(reply.read())
    except (OSError, HTTPException):
        return None
