"""What is known of the loads that this process has started on engines."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    """How far the loading of one assignment has come."""

    is_running: bool = False
    failure: str | None = None  # the engine refused it
    obstacle: str | None = None  # the engine was not reached, or went away, which says nothing of the weights
    is_stuck: bool = False  # the engine never paused, which says nothing of them either, and takes a restart


Loads = Mapping[tuple[str, int], Load]  # by the engine's process and the assignment's serial
