"""How long work tells its caller what it is doing."""

from baton_lab.measurement import Point


class Progress:
    """Says nothing. A command overrides it."""

    def stage(self, text: str, requests: int | None = None) -> None:
        """Something new has begun: a wait, or the playing of this many requests."""

    def advance(self, finished: int, failed: int) -> None:
        """More of the stage's requests have finished, of which some failed."""

    def point(self, point: Point) -> None:
        """A point has been measured, or has failed."""
