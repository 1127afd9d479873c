"""Asks a local pool's processes whether they are ready."""

import json
from typing import Any

import httpx

from baton.runner.process import Process
from baton_operator.observe.routers import RouterReport, parse_report

_TIMEOUT = httpx.Timeout(2.0)


def is_healthy(url: str) -> bool:
    return _get(f"{url}/health") is not None


def unused_engines(admin_url: str, engines: list[Process]) -> list[str]:
    """The names of the engines that the router would not send a request to."""
    usable = {engine["url"] for engine in _listed(admin_url) if engine["state"] == "ready"}
    return [engine.name for engine in engines if engine.url not in usable]


def wrong_answer(admin_url: str) -> str | None:
    """How an engine has failed the pool's check, if one has."""
    for engine in _listed(admin_url):
        if engine["check"] and engine["check"]["outcome"] == "failed":
            return f"{engine['name']} failed spec.rollout.check: it {engine['check']['cause']}"
    return None


def pools_known(admin_url: str) -> set[str]:
    """The pools at a router's endpoint that it can pass requests to."""
    endpoint = json.loads(_get(f"{admin_url}/engines") or "{}").get("endpoint")
    return set(endpoint["weights"]) if endpoint else set()


def router_report(admin_url: str) -> RouterReport | None:
    return parse_report(_get(f"{admin_url}/engines") or b"")


def _listed(admin_url: str) -> list[dict[str, Any]]:
    return list(json.loads(_get(f"{admin_url}/engines") or "{}").get("engines", []))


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
