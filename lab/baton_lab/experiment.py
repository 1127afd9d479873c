"""What `baton simulate` does: plays one workload against one pool, or finds that pool's capacity."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton_core.errors import BatonError
from baton_core.pool.names import Role
from baton_core.pool.spec import InferencePool
from baton_lab.autoscaled import AutoscalingController
from baton_lab.progress import Progress
from baton_lab.results import Summary, summarize
from baton_lab.simulator import SimulatedRun, capacity, simulate
from baton_lab.simulator.ignored import ignored_settings
from baton_lab.timing import Profile
from baton_lab.workloads import Request, request_count


@dataclass
class Outcome:
    experiment: "Experiment"
    run: SimulatedRun
    summary: Summary
    capacity: float | None = None
    decisions: list[tuple[float, str]] = field(default_factory=list)


@dataclass
class Experiment:
    pool: InferencePool
    requests: list[Request]
    profiles: Mapping[Role, Profile]  # of each role that the pool has
    seed: int
    estimated: bool = False  # the profiles were made from this pool

    def play(self, startup_seconds: float | None, progress: Progress) -> Outcome:
        controller = AutoscalingController(self.pool.spec) if self.pool.spec.autoscaling else None
        progress.stage("Simulating", request_count(self.requests))
        run = simulate(
            self.pool,
            self.requests,
            self.profiles["decode"],
            prefill_profile=self.profiles.get("prefill"),
            seed=self.seed,
            controller=controller,
            startup_seconds=startup_seconds,
            on_progress=lambda ended: progress.advance(ended, 0),
        )
        run.warnings += self._ignored_settings()
        summary = summarize(run.records, self.pool.spec.objectives, run.gaps)
        return Outcome(self, run, summary, decisions=controller.decisions if controller else [])

    def find_capacity(self, progress: Progress) -> Outcome:
        found = capacity(
            self.pool,
            self.requests,
            self.profiles["decode"],
            prefill_profile=self.profiles.get("prefill"),
            seed=self.seed,
            on_attempt=lambda rate: progress.stage(f"Trying {rate:.3g} requests/s"),
        )
        if not found:
            raise BatonError("the pool meets the objectives at no rate; run without --capacity to see what it misses")
        if self.pool.spec.autoscaling:
            found.run.warnings.append("This is the capacity of the pool's starting size, without autoscaling.")
        found.run.warnings += self._ignored_settings()
        return Outcome(self, found.run, found.summary, found.rate)

    def _ignored_settings(self) -> list[str]:
        return ignored_settings(self.pool.spec, self.profiles, made_for_it=self.estimated)
