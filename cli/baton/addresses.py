"""The addresses that users give for a pool."""

import ipaddress

import httpx


def http_url(text: str) -> httpx.URL | None:
    """None unless the text is an HTTP or HTTPS URL that could be dialled."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535 else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
