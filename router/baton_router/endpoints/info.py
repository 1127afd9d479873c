"""An engine server as discovery reports it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from baton_core.pool.check import Check
from baton_core.pool.names import ROLES, Role
from baton_core.pool.routing import RouterSettings
from baton_core.pool.weights import Assignment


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
    check: Check | None = None  # which it must pass before it is used
    assignment: Assignment | None = None  # its weights, in an updatable pool

    @property
    def identity(self) -> tuple[str, ...]:
        return self.uid, self.url, self.role, self.revision


def listed_endpoints(settings: RouterSettings) -> list[EndpointInfo]:
    """The servers that the settings list, as opposed to those that are discovered."""
    urls = {"prefill": settings.prefill, "decode": settings.decode}
    return [
        EndpointInfo(f"{role}-{index}", url, role, check=settings.check, assignment=settings.assignments.get(url))
        for role in ROLES
        for index, url in enumerate(urls[role])
    ]


def keep_names(found: Iterable[EndpointInfo], known: Iterable[EndpointInfo]) -> list[EndpointInfo]:
    """A listed server is named for its place in the list, but keeps that name when the list changes."""
    known_names = {info.identity: info.name for info in known}
    named = []
    newcomers = []
    for info in found:
        if info.identity in known_names:
            named.append(replace(info, name=known_names.pop(info.identity)))
        else:
            newcomers.append(info)
    taken = {info.name for info in named}
    for info in newcomers:
        names = itertools.chain([info.name], (f"{info.role}-{index}" for index in itertools.count()))
        name = next(name for name in names if name not in taken)
        taken.add(name)
        named.append(replace(info, name=name))
    return named
