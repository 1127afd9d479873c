"""How a deployment is measured: in full, or in short runs that only narrow the field.

A run costs time for each request. A short run ends early, and may send one request in several to engines whose
tokens are that many times as heavy. Its steps then take as long as the real ones, and its caches are as full.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from baton_core.pool.scheduling import Objectives
from baton_lab.planner.candidate import Candidate, Deployment
from baton_lab.planner.rough import shape_of, whole_load
from baton_lab.workloads import Request, Workload

SHORT_RUN_REQUESTS = 2000
_SHORTEST_RUN_IN_TTFTS = 20  # so that a growing queue shows
_SHORTEST_RUN_IN_TURNS = 6  # of a conversation, so that the load builds up
# Heavier requests make the load lumpier and each prompt slower. These keep that from deciding a run.
_FEWEST_DECODING = 16
_FEWEST_LONGEST_REQUESTS_IN_KV = 4
_LARGEST_PREFILL_SHARE_OF_TTFT = 0.2


class Judge(ABC):
    """It is copied to each worker process."""

    most_layouts: ClassVar[int]  # of one topology, that are worth short runs

    def __init__(self, workload: Workload, objectives: Objectives, requests: Sequence[Request]) -> None:
        self.workload = workload
        self.objectives = objectives
        self.requests = requests
        self.shape = shape_of(requests)
        self._turn_seconds = self.shape.pause_seconds + self.shape.output_tokens * objectives.tpot
        self._shortest_run_seconds = max(
            _SHORTEST_RUN_IN_TTFTS * objectives.ttft, _SHORTEST_RUN_IN_TURNS * self._turn_seconds
        )

    @property
    @abstractmethod
    def wanted_rate(self) -> float:
        """About the requests a second that the fewest GPUs are sought for."""

    @abstractmethod
    def measured(self, deployment: Deployment, in_full: bool, guess: float, at_least: float) -> Candidate:
        """Its figures may be left out if its rate is below `at_least`."""

    @abstractmethod
    def is_enough(self, candidate: Candidate) -> bool:
        """Whether it serves the rate or the users that were asked for."""

    def sufficiency(self, candidate: Candidate) -> float:
        """The higher, the nearer it is to being enough."""
        return candidate.rate

    def growth(self, candidate: Candidate) -> float | None:
        """How many times its GPUs would be just enough, if its figures tell."""
        return None

    def stand_in(self, deployment: Deployment, in_full: bool) -> Deployment:
        """What to simulate in its place, which is smaller if it is too large."""
        return deployment

    def obstacle(self, deployment: Deployment) -> str:
        """Why it misses the objectives."""
        longest = self.shape.longest_tokens
        limit = deployment.layout.longest_request_tokens
        profile = deployment.layout.decode
        if longest > limit:
            where = "the engine's length limit" if profile.max_length else "the KV cache"
            return f"A request of {longest:,} tokens does not fit in {where}; cut it with --max-length {limit}."
        prompts = sorted(request.input_tokens for request in self.requests)
        prompt = prompts[len(prompts) * 9 // 10]
        ttft = profile.prefill_seconds(prompt)
        tpot = profile.step.seconds(decoding=1, context_tokens=prompt)
        if ttft > self.objectives.ttft or tpot > self.objectives.tpot:
            return (
                f"One prompt in ten has {prompt:,} tokens or more, for which an idle engine has a TTFT of "
                f"{ttft * 1000:,.0f} ms and a TPOT of {tpot * 1000:,.1f} ms."
            )
        return f"An idle engine would meet them, so the load is too high or too bursty for {deployment.gpus} GPUs."

    def _short_run_seconds(self, rate: float) -> float:
        return max(SHORT_RUN_REQUESTS / rate, self._shortest_run_seconds)

    def _token_weight(self, deployment: Deployment, rate: float) -> int:
        """For a short run at about this rate."""
        layout = deployment.layout
        prompts = self.shape.uncached
        prefill_seconds = (layout.prefill or layout.decode).step.seconds(prompts.long_tokens)
        limits = [
            rate * self._shortest_run_seconds / SHORT_RUN_REQUESTS,
            whole_load(layout.decode, self.shape, self.objectives).decoding / _FEWEST_DECODING,
            _LARGEST_PREFILL_SHARE_OF_TTFT * self.objectives.ttft / prefill_seconds,
        ]
        for profile in layout.profiles:
            limits.append(profile.kv_tokens / self.shape.longest_tokens / _FEWEST_LONGEST_REQUESTS_IN_KV)
            limits.append(min(profile.max_sequences, profile.max_batched_tokens))
        return max(1, int(min(limits)))
