"""Measures how long engines take to start, from the first sight of one to its being ready."""

from baton_core.pool.names import Role
from baton_operator.autoscaling.snapshot import Snapshot

# An engine may wait hours for a GPU, and no trend can be followed that far.
_LONGEST_SECONDS = 900


class StartupTimer:
    def __init__(self) -> None:
        self._known: set[str] | None = None
        self._starting_since: dict[str, float] = {}

    def observe(self, snapshot: Snapshot) -> dict[Role, int]:
        """The start-up seconds of each role in which an engine has just become ready."""
        measured: dict[Role, int] = {}
        starting_since = {}
        for engine in snapshot.engines:
            # Those in the first snapshot began at an unknown time.
            new = self._known is not None and engine.id not in self._known
            since = snapshot.now if new else self._starting_since.get(engine.id)
            if since is not None and engine.state == "starting":
                starting_since[engine.id] = since
            elif since is not None and engine.state == "ready":
                measured[engine.role] = min(max(round(snapshot.now - since), 1), _LONGEST_SECONDS)
        self._known = {engine.id for engine in snapshot.engines}
        self._starting_since = starting_since
        return measured
