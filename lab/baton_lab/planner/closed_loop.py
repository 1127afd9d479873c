"""Judges each deployment by its goodput with the workload's users."""

from dataclasses import replace

from baton_lab.planner.candidate import Candidate, Topology
from baton_lab.planner.search import MOST_ENGINES, Search, fewest_engines
from baton_lab.results import format_seconds, summarize
from baton_lab.simulator import simulate
from baton_lab.simulator.sustained import SUSTAINED_SECONDS
from baton_lab.workloads import Request


class ClosedLoopSearch(Search):
    def smallest(self, topology: Topology, rate: float) -> Candidate | None:
        """Doubles the engines until they are enough, and then bisects."""
        assert self.workload.concurrency
        too_few = fewest_engines(topology) - 1
        most = min(2 * self.workload.concurrency, MOST_ENGINES)  # a user can keep only one of each role busy
        enough = most + 1
        found = None
        while too_few + 1 < enough:
            engines = (too_few + enough) // 2 if found else min(max(2 * too_few, 1), most)
            best = self.best_of(engines, topology)
            if best and best.summary and best.summary.within_capacity:
                enough = engines
                found = best
            else:
                too_few = engines
        return found

    def _build_requests(self) -> list[Request]:
        if self.workload.duration or self.workload.requests:
            return self.workload.build()
        return self.workload.changed(duration=f"{SUSTAINED_SECONDS:g}s").build()

    def _measured(self, candidate: Candidate, to_beat: float) -> Candidate:
        self.progress.stage(f"Simulating {candidate} ({self.profile.name})")
        run = simulate(candidate.pool(self.objectives), self._requests, self.profile, seed=self.workload.seed)
        summary = summarize(run.records, self.objectives, run.gaps)
        warnings = list(run.warnings)
        if not summary.within_capacity:
            longest = format_seconds(summary.ttft_seconds.max if summary.ttft_seconds else None)
            warnings.append(
                f"These GPUs are too few for so many users: {summary.attainment:.0%} of requests were on time, "
                f"{summary.failed:,} failed, and the longest TTFT was {longest}."
            )
        # The last replies trail off after the loop's time, and the slowest of them should not decide the rate.
        seconds = self._requests[0].until or summary.duration_seconds
        return replace(
            candidate,
            rate=summary.attainment * summary.requests / seconds,
            summary=summary,
            handoff_share=run.handoff_share,
            warnings=tuple(warnings),
        )
