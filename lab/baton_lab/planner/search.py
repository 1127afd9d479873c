"""Moves among the splits of one profile's engines. How a split is judged is up to a subclass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from baton_core.pool.scheduling import Objectives
from baton_lab.planner.candidate import Candidate, Topology
from baton_lab.progress import Progress
from baton_lab.simulator.work import estimate_work
from baton_lab.timing import Profile
from baton_lab.workloads import Request, Workload

MOST_ENGINES = 256
TOLERANCE = 0.025


def fewest_engines(topology: Topology) -> int:
    return 2 if topology == "Disaggregated" else 1


@dataclass
class Search(ABC):
    workload: Workload
    objectives: Objectives
    profile: Profile
    kv_offload: str | None
    progress: Progress
    tried: dict[tuple[int, int], Candidate] = field(default_factory=dict)  # by engines, then prefill engines

    def __post_init__(self) -> None:
        self._requests = self._build_requests()
        self._longest_tokens = max(request.input_tokens + request.output_tokens for request in self._requests)
        self._work = estimate_work(self._requests, self.profile, self.objectives)

    @abstractmethod
    def smallest(self, topology: Topology, rate: float) -> Candidate | None:
        """The fewest engines that serve this rate, or in a closed loop the workload's users."""

    @abstractmethod
    def _build_requests(self) -> list[Request]: ...

    @abstractmethod
    def _measured(self, candidate: Candidate, to_beat: float) -> Candidate:
        """The candidate with its figures, which may be left out if its rate is below `to_beat`."""

    def best_of(self, engines: int, topology: Topology) -> Candidate | None:
        """Climbs from the split that the work suggests, in ever smaller strides."""
        if engines < fewest_engines(topology) or self._longest_tokens > self.profile.kv_tokens:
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
                neighbour = self._try(best.engines, prefill, to_beat=best.rate * (1 + TOLERANCE))
                if neighbour.rate > best.rate:
                    return neighbour
        return None

    def _largest(self) -> int:
        return max((engines for engines, _ in self.tried), default=0)

    def _try(self, engines: int, prefill: int, to_beat: float = 0) -> Candidate:
        if (engines, prefill) not in self.tried:
            candidate = Candidate(self.profile, prefill, engines - prefill, self.kv_offload)
            self.tried[engines, prefill] = self._measured(candidate, to_beat)
        return self.tried[engines, prefill]
