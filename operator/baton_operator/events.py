"""The forms in which the operator tells people about a pool: events, and the verdicts behind its conditions."""

from datetime import UTC, datetime
from typing import Literal, NamedTuple

from baton_operator.kinds import Object


class Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str

    def manifest(self, about: Object) -> Object:
        """`about` is a reference to the pool."""
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{about['name']}-", "namespace": about["namespace"]},
            "involvedObject": about,
            "type": self.type,
            "reason": self.reason,
            "message": self.message,
            "source": {"component": "baton"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
