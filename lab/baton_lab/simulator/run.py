"""What a simulated run shows beyond what a client could see."""

from collections import Counter
from dataclasses import dataclass, field

from baton_core.pool.names import Role
from baton_core.schema import Schema
from baton_lab.results import Run


class EngineUse(Schema):
    name: str
    role: Role
    requests: int
    """The steps that it was given: prefills, decodes and whole requests."""
    busy_share: float
    """The share of its life in which it had work."""
    computed_tokens: int
    """Prompt tokens that it neither had cached nor pulled."""
    cache_hit_ratio: float | None
    offload_hit_ratio: float | None = None
    """The part of `cache_hit_ratio` that its tier in CPU memory supplied. None without a tier."""
    generated_tokens: int
    mean_kv_usage: float
    peak_kv_usage: float
    preemptions: int


@dataclass
class SimulatedRun(Run):
    engines: list[EngineUse] = field(default_factory=list)
    served_whole: Counter[str] = field(default_factory=Counter)
    """Requests that ran on one engine, by reason."""
    migrations: int = 0
    sizes: list[tuple[float, dict[Role, int]]] = field(default_factory=list)
    """Each change in the number of engines, those that are starting or draining included."""
    gpu_hours: float = 0
    gave_up: bool = False
    """It was stopped early, so some records are unfinished."""

    @property
    def handoff_share(self) -> float:
        """The share of requests that used two engines."""
        return sum(record.prefill is not None for record in self.records) / max(1, len(self.records))
