"""HTTP to a pool's routers and engines, wherever they are."""

import httpx

from baton.api.connection import error_of
from baton.api.errors import RequestError
from baton.diagnosis.access import PoolAccess

_TIMEOUT_SECONDS = 15.0
_MESSAGE_CHARACTERS = 210


class PoolClient:
    def __init__(self, access: PoolAccess) -> None:
        self.access = access
        # In a cluster each connection holds one to the API server, so they are few and none stays idle.
        limits = httpx.Limits(max_connections=32, max_keepalive_connections=0)
        self.http = httpx.AsyncClient(limits=limits, trust_env=False)

    async def request(
        self,
        url: str,
        body: bytes | None = None,
        *,
        headers: dict[str, str] | None = None,
        timeout_seconds: float = _TIMEOUT_SECONDS,
    ) -> bytes:
        """GET the URL, or POST the body to it."""
        timeout = httpx.Timeout(timeout_seconds, connect=5, pool=None)
        method = "POST" if body else "GET"
        headers = {"content-type": "application/json", **(headers or {})}
        try:
            response = await self.http.request(method, url, content=body, headers=headers, timeout=timeout)
        except httpx.TimeoutException:
            raise RequestError("no answer in time") from None
        except httpx.TransportError as error:
            raise RequestError(f"no answer ({str(error) or type(error).__name__})") from None
        if not response.is_success:
            one_line = " ".join(str(error_of(response)).split())
            raise RequestError(one_line[:_MESSAGE_CHARACTERS], response.status_code)
        return response.content

    async def metrics(self, server: str) -> bytes:
        return await self.request(f"{await self.access.url_for(server)}/metrics")
