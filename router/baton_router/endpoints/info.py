"""An engine server as discovery reports it."""

from dataclasses import dataclass

from baton_core.pool.names import ROLES, Role
from baton_core.pool.routing import RouterSettings


@dataclass(frozen=True, slots=True)
class EndpointInfo:
    """One vLLM HTTP server. It has an engine for each of its data-parallel ranks."""

    name: str
    url: str
    role: Role
    uid: str = ""  # changes when the server is replaced or restarts: a pod's UID and restart count
    revision: str = ""
    ready: bool = True
    draining: bool = False  # terminating or annotated: no new work, but still a source for migration
    local: bool = False  # in the same pod as this router


def listed_endpoints(settings: RouterSettings) -> list[EndpointInfo]:
    """The servers that the settings list, as opposed to those that are discovered."""
    urls = {"prefill": settings.prefill, "decode": settings.decode}
    return [EndpointInfo(f"{role}-{index}", url, role) for role in ROLES for index, url in enumerate(urls[role])]
