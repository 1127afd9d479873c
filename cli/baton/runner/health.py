"""Asks a local pool's processes whether they are ready."""

import json

import httpx

from baton.runner.process import Process

_TIMEOUT = httpx.Timeout(2.0)


def is_healthy(url: str) -> bool:
    return _get(f"{url}/health") is not None


def unused_engines(admin_url: str, engines: list[Process]) -> list[str]:
    """The names of the engines that the router would not send a request to."""
    listed = json.loads(_get(f"{admin_url}/engines") or "{}").get("engines", [])
    usable = {engine["url"] for engine in listed if engine["state"] == "ready"}
    return [engine.name for engine in engines if engine.url not in usable]


def _get(url: str) -> bytes | None:
    """Uses a bare transport, since a client would obey proxy variables, and log each poll in the caller's program."""
    request = httpx.Request("GET", url, extensions={"timeout": _TIMEOUT.as_dict()})
    try:
        # These URLs are plain HTTP, and loading the certificates is slow.
        with httpx.HTTPTransport(verify=False) as transport:
            response = transport.handle_request(request)
            return response.read() if response.is_success else None
    except httpx.TransportError:
        return None
