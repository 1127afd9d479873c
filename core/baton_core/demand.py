"""The load that one router has been offered, which it exports as `baton_demand_*` and the autoscaler adds up.

Work is counted when it arrives, not when it is served: a pool that is too small serves exactly its capacity, which
says nothing of how much more it needs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from baton_core.prometheus import total


@dataclass(frozen=True, slots=True)
class Demand:
    """`FIGURES` says what each field means."""

    requests: float = 0
    prefill_seconds: float = 0
    active_requests: float = 0
    idle_seconds: float = 0
    prefill_waiting_seconds: float = 0
    prefill_waiting_tokens: float = 0
    prefill_queued_requests: float = 0
    decode_queued_requests: float = 0
    decode_queued_tokens: float = 0
    decode_kv_tokens: float = 0
    paused_sessions: float = 0
    session_engines: float = 0


class Figure(NamedTuple):
    field: str
    kind: Literal["counter", "gauge"]
    help: str
    is_optional: bool = False  # a router of the first release, which may live on as a sidecar, lacks it

    @property
    def name(self) -> str:
        """The name on the metrics page."""
        return f"baton_demand_{self.field}" + ("_total" if self.kind == "counter" else "")


FIGURES = (
    Figure("requests", "counter", "Requests that have arrived."),
    Figure("prefill_seconds", "counter", "Engine time that their prompts need. Its rate is a number of busy engines."),
    Figure("active_requests", "gauge", "Requests that are waiting or being served."),
    Figure("idle_seconds", "gauge", "Time since the router last had a request, or since it started."),
    Figure("prefill_waiting_seconds", "gauge", "Engine time needed by prompts in the router's queue or in prefill."),
    Figure("prefill_waiting_tokens", "gauge", "The tokens of those prompts."),
    Figure("prefill_queued_requests", "gauge", "Requests in the router's queue that wait for a prefill engine."),
    Figure("decode_queued_requests", "gauge", "Requests in the router's queue that wait for room on a decode engine."),
    Figure("decode_queued_tokens", "gauge", "KV cache tokens that those requests need."),
    Figure("decode_kv_tokens", "gauge", "KV cache tokens needed by the requests that are being served."),
    Figure("paused_sessions", "gauge", "Sessions whose next turn waits for room in the caches.", is_optional=True),
    Figure("session_engines", "gauge", "Engines with which no session would be paused.", is_optional=True),
)


def read_demand(page: bytes) -> Demand | None:
    """The demand on a router's metrics page, or None if a figure that it must have is missing or not a number."""
    values = {}
    for figure in FIGURES:
        try:
            value = total(page, figure.name)
        except ValueError:
            return None
        if value is None and figure.is_optional:
            continue
        if value is None or not math.isfinite(value):
            return None
        values[figure.field] = value
    return Demand(**values)


def add_up(demands: Iterable[Demand]) -> Demand:
    """The demand on several routers together."""
    each = list(demands)
    sums = {figure.field: sum(getattr(demand, figure.field) for demand in each) for figure in FIGURES}
    return Demand(**sums | {"idle_seconds": min((demand.idle_seconds for demand in each), default=0)})
