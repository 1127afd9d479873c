"""The engines of a simulated pool, and their comings and goings."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from baton_core.pool.names import ROLES, Role
from baton_core.pool.spec import PoolSpec
from baton_core.vllm.metrics import Sample
from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.simulator.clock import Alarm, Clock
from baton_lab.simulator.run import EngineUse
from baton_lab.timing import Profile
from baton_operator.autoscaling.snapshot import EngineView, State


class Rank:
    """An engine model that is advanced whenever it has something to report."""

    def __init__(
        self, name: str, role: Role, model: EngineModel, clock: Clock, on_event: Callable[[Event, Sequence], None]
    ) -> None:
        self.name, self.role, self.model = name, role, model
        self._clock, self._on_event = clock, on_event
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
        totals, usages = self.model.totals, self._kv_usages or [0]
        return EngineUse(
            name=self.name,
            role=self.role,
            requests=self._requests,
            busy_share=min(1, totals.busy_seconds / seconds) if seconds else 0,
            computed_tokens=totals.computed_tokens,
            cache_hit_ratio=totals.cached_tokens / totals.prompt_tokens if totals.prompt_tokens else None,
            generated_tokens=totals.generated_tokens,
            mean_kv_usage=sum(usages) / len(usages),
            peak_kv_usage=max(usages),
            preemptions=totals.preemptions,
        )

    def _advance(self) -> None:
        for event, sequence in self.model.advance(self._clock.now):
            self._on_event(event, sequence)
        self._alarm.set(self.model.next_event)


@dataclass(eq=False)
class Server:
    name: str
    role: Role
    ranks: list[Rank]
    created_at: float
    state: State = "starting"
    removed_at: float | None = None

    def view(self) -> EngineView:
        samples = () if self.state == "starting" else tuple(rank.sample() for rank in self.ranks)
        return EngineView(self.name, self.role, self.state, samples)


class Servers:
    def __init__(
        self,
        spec: PoolSpec,
        profiles: Mapping[Role, Profile],
        block_tokens: int,
        clock: Clock,
        on_event: Callable[[Event, Sequence], None],
        on_change: Callable[[Server], None],
    ) -> None:
        self.live: list[Server] = []
        self.ever: list[Server] = []
        self.sizes: list[tuple[float, dict[Role, int]]] = []
        self._spec, self._profiles, self._block_tokens, self._clock = spec, profiles, block_tokens, clock
        self._on_event, self._on_change = on_event, on_change
        self._numbers = {role: itertools.count() for role in ROLES}

    def resize(self, counts: Mapping[Role, int], startup_seconds: float) -> None:
        """Starts or drains engines, the newest first."""
        for role, count in counts.items():
            staying = [server for server in self.live if server.role == role and server.state != "draining"]
            for _ in range(count - len(staying)):
                self._start(role, startup_seconds)
            for server in staying[count:]:
                server.state = "draining"
                self._on_change(server)
        self._note_size()

    def remove(self, server: Server) -> None:
        server.removed_at = self._clock.now
        self.live.remove(server)
        self._on_change(server)
        self._note_size()

    def views(self) -> list[EngineView]:
        return [server.view() for server in self.live]

    def life_seconds(self, server: Server) -> float:
        return (self._clock.now if server.removed_at is None else server.removed_at) - server.created_at

    def _start(self, role: Role, startup_seconds: float) -> None:
        settings, name = self._spec.role(role), f"{role}-{next(self._numbers[role])}"
        limits = settings.model_dump(include={"max_sequences", "max_batched_tokens"}, exclude_none=True, by_alias=False)
        profile = self._profiles[role].model_copy(update=limits)
        names = [f"{name}/{rank}" for rank in range(settings.data_parallel)] if settings.data_parallel > 1 else [name]
        ranks = [
            Rank(each, role, EngineModel(profile, block_tokens=self._block_tokens), self._clock, self._on_event)
            for each in names
        ]
        server = Server(name, role, ranks, self._clock.now)
        self.live.append(server)
        self.ever.append(server)

        def ready() -> None:
            if server.state == "starting":
                server.state = "ready"
                self._on_change(server)

        if startup_seconds:
            self._clock.at(self._clock.now + startup_seconds, ready)
        else:
            ready()

    def _note_size(self) -> None:
        size = {role: sum(server.role == role for server in self.live) for role in ROLES}
        if not self.sizes or self.sizes[-1][1] != size:
            self.sizes.append((self._clock.now, size))
