"""The vLLM servers of a simulated pool, as they start, drain and stop."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from baton_core.pool.names import ROLES, Role
from baton_core.pool.spec import PoolSpec
from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.simulator.clock import Clock
from baton_lab.simulator.rank import SimulatedRank
from baton_lab.timing import Profile
from baton_operator.autoscaling.snapshot import EngineView, State


@dataclass(eq=False)
class SimulatedServer:
    name: str
    role: Role
    ranks: list[SimulatedRank]
    created_at: float
    state: State = "starting"
    removed_at: float | None = None

    def view(self) -> EngineView:
        samples = () if self.state == "starting" else tuple(rank.sample() for rank in self.ranks)
        return EngineView(self.name, self.role, self.state, samples)


class SimulatedServers:
    def __init__(
        self,
        spec: PoolSpec,
        profiles: Mapping[Role, Profile],
        block_tokens: int,
        clock: Clock,
        on_event: Callable[[Event, Sequence], None],
        on_change: Callable[[SimulatedServer], None],
    ) -> None:
        self.live: list[SimulatedServer] = []
        self.created: list[SimulatedServer] = []  # those that are gone included
        self.sizes: list[tuple[float, dict[Role, int]]] = []
        self._spec = spec
        self._profiles = profiles
        self._block_tokens = block_tokens
        self._clock = clock
        self._on_event = on_event
        self._on_change = on_change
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
        self._record_size()

    def remove(self, server: SimulatedServer) -> None:
        server.removed_at = self._clock.now
        self.live.remove(server)
        self._on_change(server)
        self._record_size()

    def views(self) -> list[EngineView]:
        return [server.view() for server in self.live]

    def life_seconds(self, server: SimulatedServer) -> float:
        ended_at = self._clock.now if server.removed_at is None else server.removed_at
        return ended_at - server.created_at

    def _start(self, role: Role, startup_seconds: float) -> None:
        name = f"{role}-{next(self._numbers[role])}"
        server = SimulatedServer(name, role, self._make_ranks(name, role), self._clock.now)
        self.live.append(server)
        self.created.append(server)

        def ready() -> None:
            if server.state == "starting":
                server.state = "ready"
                self._on_change(server)

        if startup_seconds:
            self._clock.at(self._clock.now + startup_seconds, ready)
        else:
            ready()

    def _make_ranks(self, server_name: str, role: Role) -> list[SimulatedRank]:
        settings = self._spec.role(role)
        limits = settings.model_dump(include={"max_sequences", "max_batched_tokens"}, exclude_none=True, by_alias=False)
        profile = self._profiles[role].model_copy(update=limits)
        offload_bytes = self._spec.offload_bytes(role)
        ranks = []
        for number in range(settings.data_parallel):
            name = f"{server_name}/{number}" if settings.data_parallel > 1 else server_name
            model = EngineModel(profile, block_tokens=self._block_tokens, offload_bytes=offload_bytes)
            ranks.append(SimulatedRank(name, role, model, self._clock, self._on_event))
        return ranks

    def _record_size(self) -> None:
        roles = [server.role for server in self.live]
        size = {role: roles.count(role) for role in ROLES}
        if not self.sizes or self.sizes[-1][1] != size:
            self.sizes.append((self._clock.now, size))
