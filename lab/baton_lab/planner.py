"""Searches the simulator for the deployment that serves a workload best."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from baton_core.documents import parse
from baton_core.errors import BatonError, InputError
from baton_core.pool.scheduling import Objectives
from baton_core.pool.spec import InferencePool
from baton_lab.progress import Progress
from baton_lab.results import Summary
from baton_lab.simulator import Capacity, capacity
from baton_lab.simulator.sustained import SUSTAINED_SECONDS
from baton_lab.simulator.work import estimate_work
from baton_lab.timing import Profile
from baton_lab.workloads import Request, Workload, arrival_rate

Topology = Literal["Aggregated", "Disaggregated"]
TOPOLOGIES: tuple[Topology, ...] = ("Aggregated", "Disaggregated")

WORTHWHILE_GAIN = 1.05  # any less is within the search's error, and no reason to run a more complex pool
MOST_ENGINES = 256
_TOLERANCE = 0.025
_FEWEST_GENERATED_REQUESTS = 500
_MOST_GENERATED_REQUESTS = 30_000
_MOST_REQUESTS_IN_A_RUN = 100_000  # a pool that would need more is simulated as a smaller one of the same proportions
_FEWEST_ENGINES_TO_SCALE_FROM = 8
_MOST_SIZES_THAT_SERVE_NOTHING = 3


@dataclass(frozen=True)
class Candidate:
    """One deployment, and how it does at its capacity."""

    profile: Profile
    prefill: int  # with none, it is aggregated
    decode: int
    kv_offload: str | None = None  # each engine's tier in CPU memory, such as 256Gi
    rate: float = 0.0  # requests per second; zero if it meets the objectives at no rate that was tried
    below: float | None = None  # it failed at this rate, so it had lost and no lower one was tried
    summary: Summary | None = None
    handoff_share: float = 0.0
    warnings: tuple[str, ...] = ()

    @property
    def topology(self) -> Topology:
        return "Disaggregated" if self.prefill else "Aggregated"

    @property
    def engines(self) -> int:
        return self.prefill + self.decode

    @property
    def gpus(self) -> int:
        return self.engines * self.profile.gpus

    def __str__(self) -> str:
        return f"{self.prefill} prefill + {self.decode} decode" if self.prefill else f"{self.decode} aggregated"

    def pool(self, objectives: Objectives, model: str | None = None) -> InferencePool:
        """The pool that was simulated, batch limits included."""
        model = model or self.profile.model or "model"
        engine = {
            "tensorParallel": self.profile.gpus,
            "maxSequences": self.profile.max_sequences,
            "maxBatchedTokens": self.profile.max_batched_tokens,
        }
        spec = {
            "model": {"name": model},
            "topology": self.topology,
            "decode": {"replicas": self.decode, **engine},
            "objectives": objectives.model_dump(),
        }
        if self.kv_offload:
            spec["engine"] = {"kvOffload": {"memory": self.kv_offload}}
        if self.prefill:
            spec["prefill"] = {"replicas": self.prefill, **engine}
        return parse(InferencePool, {"metadata": {"name": _pool_name(model)}, "spec": spec}, "the planned pool")

    def shrunk_to(self, engines: int) -> "Candidate":
        """A deployment of at most so many engines, in the nearest proportions."""
        if self.engines <= engines:
            return self
        prefill = min(max(round(self.prefill * engines / self.engines), 1), engines - 1) if self.prefill else 0
        return replace(self, prefill=prefill, decode=engines - prefill)

    def times_the_size_of(self, other: "Candidate") -> float:
        """By the role that grew least, which may be the one that limits both."""
        decode_ratio = self.decode / other.decode
        return min(decode_ratio, self.prefill / other.prefill) if other.prefill else decode_ratio


def _pool_name(model: str) -> str:
    last_part = model.rstrip("/").rpartition("/")[2]
    name = re.sub("[^a-z0-9]+", "-", last_part.lower())
    if not name[:1].isalpha():
        name = f"llm-{name}"
    return name[:40].rstrip("-")


@dataclass(frozen=True)
class Plan:
    best: Candidate
    rival: Candidate | None  # the best of the other topology
    candidates: list[Candidate]


def plan(
    workload: Workload,
    objectives: Objectives,
    profiles: Sequence[Profile],
    *,
    gpus: int | None = None,
    rate: float | None = None,
    topologies: Sequence[Topology] = TOPOLOGIES,
    kv_offload: str | None = None,
    progress: Progress | None = None,
) -> Plan:
    """The most traffic that `gpus` can serve, or else the fewest GPUs that serve `rate`."""
    if gpus:
        _check_budget(gpus, profiles, topologies)
    searches = [_Search(workload, objectives, profile, kv_offload, progress or Progress()) for profile in profiles]
    merit: Callable[[Candidate], Any] = _discounted_rate if gpus else _fewest_gpus_then_rate
    finalists: dict[Topology, Candidate] = {}
    for topology in topologies:
        if gpus:
            found = [search.best_of(gpus // search.profile.gpus, topology) for search in searches]
        else:
            found = [search.smallest_for(rate or 0, topology) for search in searches]
        serving = [candidate for candidate in found if candidate and candidate.rate]
        if serving:
            finalists[topology] = max(serving, key=merit)
    if not finalists:
        raise BatonError(f"no deployment meets the objectives. {searches[0].obstacle()}")
    best, *others = sorted(finalists.values(), key=merit, reverse=True)
    tried = [candidate for search in searches for _, candidate in sorted(search.tried.items())]
    return Plan(best, others[0] if others else None, tried)


def _discounted_rate(candidate: Candidate) -> float:
    return candidate.rate / WORTHWHILE_GAIN if candidate.prefill else candidate.rate


def _fewest_gpus_then_rate(candidate: Candidate) -> tuple[int, float]:
    return -candidate.gpus, _discounted_rate(candidate)


def _fewest_engines(topology: Topology) -> int:
    return 2 if topology == "Disaggregated" else 1


def _check_budget(gpus: int, profiles: Sequence[Profile], topologies: Iterable[Topology]) -> None:
    smallest = min(profile.gpus for profile in profiles)
    needed = smallest * min(map(_fewest_engines, topologies))
    if gpus < needed:
        raise InputError(f"--gpus: the smallest deployment of this kind needs {needed} GPUs")
    if gpus // smallest > MOST_ENGINES:
        raise InputError(f"--gpus: a plan has at most {MOST_ENGINES} engines. Plan a part of the pool, and repeat it.")


@dataclass
class _Search:
    """The deployments of one profile."""

    workload: Workload
    objectives: Objectives
    profile: Profile
    kv_offload: str | None
    progress: Progress
    tried: dict[tuple[int, int], Candidate] = field(default_factory=dict)  # by engines, then prefill engines

    def __post_init__(self) -> None:
        requests = _requests(self.workload)
        self._requests = requests
        self._longest_tokens = max(request.input_tokens + request.output_tokens for request in requests)
        self._work = estimate_work(requests, self.profile, self.objectives)
        requests_per_engine = self._work.likely_rate_per_engine * SUSTAINED_SECONDS
        self._most_simulated = max(_FEWEST_ENGINES_TO_SCALE_FROM, int(_MOST_REQUESTS_IN_A_RUN / requests_per_engine))
        self._found: dict[Candidate, Capacity] = {}
        self._failed_at: dict[Candidate, float] = {}  # zero where no rate will do

    def best_of(self, engines: int, topology: Topology) -> Candidate | None:
        """Climbs from the split that the work suggests, in ever smaller strides."""
        if engines < _fewest_engines(topology) or self._longest_tokens > self.profile.kv_tokens:
            return None
        if topology == "Aggregated":
            return self._try(engines, 0)
        best = self._try(engines, self._likely_prefill(engines))
        stride = max(1, engines // 8)
        while stride >= max(1, engines // 32):
            better = self._better_neighbour(best, stride)
            if better:
                best = better
            else:
                stride //= 2
        return best

    def smallest_for(self, rate: float, topology: Topology) -> Candidate | None:
        """Narrows the gap between a size that is too small and one that is enough, guessing from each result."""
        too_few = _fewest_engines(topology) - 1
        enough = MOST_ENGINES + 1
        found = None
        served_nothing = 0
        engines = math.ceil(rate / self._rate_per_engine())
        while too_few + 1 < enough and served_nothing < _MOST_SIZES_THAT_SERVE_NOTHING:
            engines = min(max(engines, too_few + 1), enough - 1)
            best = self.best_of(engines, topology)
            if best and best.rate >= rate:
                enough = engines
                found = best
            else:
                too_few = engines
            if best and best.rate:
                engines = math.ceil(engines * rate / best.rate)
            else:
                served_nothing += 1
                engines *= 2
        return found

    def obstacle(self) -> str:
        """Why even an idle engine would miss the objectives, if it would."""
        longest = self._longest_tokens
        if longest > self.profile.kv_tokens:
            return f"A request of {longest:,} tokens does not fit in the KV cache; cut it with --max-length."
        prompts = sorted(request.input_tokens for request in self._requests)
        prompt = prompts[len(prompts) * 9 // 10]
        ttft = self.profile.prefill_seconds(prompt)
        tpot = self.profile.step.seconds(decoding=1, context_tokens=prompt)
        if ttft > self.objectives.ttft or tpot > self.objectives.tpot:
            return (
                f"One prompt in ten has {prompt:,} tokens or more, for which an idle engine has a TTFT of "
                f"{ttft * 1000:,.0f} ms and a TPOT of {tpot * 1000:,.1f} ms."
            )
        return f"An idle engine would meet them, so the load is too high or too bursty for {self._largest()} engines."

    def _likely_prefill(self, engines: int) -> int:
        """In the proportion of the best split so far or, before there is one, of the work."""
        splits = [each for each in self.tried.values() if each.prefill and each.rate]
        if splits:
            leader = max(splits, key=lambda each: each.rate / each.gpus)
            share = leader.prefill / leader.engines
        else:
            share = self._work.prefill_seconds / self._work.seconds
        return min(max(round(share * engines), 1), engines - 1)

    def _better_neighbour(self, best: Candidate, stride: int) -> Candidate | None:
        for prefill in (best.prefill - stride, best.prefill + stride):
            if 0 < prefill < best.engines:
                neighbour = self._try(best.engines, prefill, to_beat=best.rate * (1 + _TOLERANCE))
                if neighbour.rate > best.rate:
                    return neighbour
        return None

    def _largest(self) -> int:
        return max((engines for engines, _ in self.tried), default=0)

    def _rate_per_engine(self) -> float:
        rates = [each.rate / each.engines for each in self.tried.values() if each.rate]
        return max(rates, default=self._work.likely_rate_per_engine)

    def _requests_for(self, engines: int) -> list[Request]:
        """As the workload says. If it is generated and gives no size, enough that a run repeats it about once."""
        if self.workload.trace or self.workload.requests or self.workload.duration:
            return self._requests
        count = round(engines * self._work.likely_rate_per_engine * SUSTAINED_SECONDS / 2)
        count = min(max(count, _FEWEST_GENERATED_REQUESTS), _MOST_GENERATED_REQUESTS)
        return _requests(self.workload.changed(requests=count))

    def _try(self, engines: int, prefill: int, to_beat: float = 0) -> Candidate:
        if (engines, prefill) not in self.tried:
            candidate = Candidate(self.profile, prefill, engines - prefill, self.kv_offload)
            self.tried[engines, prefill] = self._measured(candidate, to_beat)
        return self.tried[engines, prefill]

    def _measured(self, candidate: Candidate, to_beat: float) -> Candidate:
        simulated = candidate.shrunk_to(self._most_simulated)
        scale = candidate.times_the_size_of(simulated)
        found = self._capacity(simulated, to_beat / scale)
        if not found:
            return replace(candidate, below=to_beat or None)
        warnings = list(found.run.warnings)
        if simulated != candidate:
            warnings.append(f"To save time, {simulated} was simulated, and its rate multiplied by {scale:.3g}.")
        return replace(
            candidate,
            rate=found.rate * scale,
            summary=found.summary,
            handoff_share=found.run.handoff_share,
            warnings=tuple(warnings),
        )

    def _capacity(self, candidate: Candidate, at_least: float) -> Capacity | None:
        """Large deployments that shrink to the same one share its runs."""
        if candidate in self._found or at_least >= self._failed_at.get(candidate, math.inf):
            return self._found.get(candidate)
        self.progress.stage(f"Simulating {candidate} ({self.profile.name})")
        guess = None
        if any(each.rate for each in self.tried.values()):
            guess = candidate.engines * self._rate_per_engine()
        found = capacity(
            candidate.pool(self.objectives),
            self._requests_for(candidate.engines),
            self.profile,
            seed=self.workload.seed,
            guess=guess,
            at_least=at_least or None,
            tolerance=_TOLERANCE,
        )
        if found:
            self._found[candidate] = found
        else:
            self._failed_at[candidate] = at_least
        return found


def _requests(workload: Workload) -> list[Request]:
    """With arrival times, which the search compresses."""
    if workload.concurrency:
        # A timed loop's duration says how long to go round, not how much of the traffic to take.
        workload = workload.changed(concurrency=None, duration=None)
    requests = workload.build()
    if arrival_rate(requests) is None:
        requests = workload.changed(rate=1).build()
    if arrival_rate(requests) is None:
        raise InputError("the workload is too small to plan for: it needs hundreds of requests")
    return requests
