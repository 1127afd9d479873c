"""One data-parallel rank of a simulated vLLM server."""

from collections.abc import Callable

from baton_core.pool.names import Role
from baton_core.vllm.metrics import Sample
from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.simulator.clock import Alarm, Clock
from baton_lab.simulator.run import EngineUse


class SimulatedRank:
    """An engine model that is advanced whenever it has something to report."""

    def __init__(
        self, name: str, role: Role, model: EngineModel, clock: Clock, on_event: Callable[[Event, Sequence], None]
    ) -> None:
        self.name = name
        self.role = role
        self.model = model
        self._clock = clock
        self._on_event = on_event
        self._alarm = Alarm(clock, self._advance)
        self._requests = 0
        self._kv_usages: list[float] = []

    @property
    def idle(self) -> bool:
        return not (self.model.running or self.model.waiting or self.model.leases)

    def add(self, sequence: Sequence) -> None:
        self._requests += 1
        self.model.add(sequence, self._clock.now)
        self._alarm.set(self.model.next_event)

    def remove(self, sequence: Sequence) -> None:
        self.model.remove(sequence, self._clock.now)
        self._alarm.set(self.model.next_event)

    def export(self, sequence: Sequence) -> Sequence:
        step = self.model.export(sequence, self._clock.now)
        self._alarm.set(self.model.next_event)
        return step

    def sample(self) -> Sample:
        sample = self.model.sample(self._clock.now)
        self._alarm.set(self.model.next_event)
        self._kv_usages.append(sample.kv_usage or 0)
        return sample

    def use(self, seconds: float) -> EngineUse:
        totals = self.model.totals
        usages = self._kv_usages or [0]
        return EngineUse(
            name=self.name,
            role=self.role,
            requests=self._requests,
            busy_share=min(1, totals.busy_seconds / seconds) if seconds else 0,
            computed_tokens=totals.computed_tokens,
            cache_hit_ratio=totals.cached_tokens / totals.prompt_tokens if totals.prompt_tokens else None,
            offload_hit_ratio=totals.reloaded_tokens / max(1, totals.prompt_tokens) if self.model.tier else None,
            generated_tokens=totals.generated_tokens,
            mean_kv_usage=sum(usages) / len(usages),
            peak_kv_usage=max(usages),
            preemptions=totals.preemptions,
        )

    def _advance(self) -> None:
        for event, sequence in self.model.advance(self._clock.now):
            self._on_event(event, sequence)
        self._alarm.set(self.model.next_event)
