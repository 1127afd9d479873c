"""Judges each deployment by its goodput with the workload's users."""

from baton_core.pool.scheduling import Objectives
from baton_core.schema import format_duration
from baton_lab.planner.candidate import Candidate, Deployment
from baton_lab.planner.judge import Judge
from baton_lab.results import Summary, format_seconds, summarize
from baton_lab.simulator import simulate
from baton_lab.simulator.sustained import SUSTAINED_SECONDS
from baton_lab.workloads import Request, Workload

_FEWEST_USERS_IN_A_SHORT_RUN = 50


class GoodputJudge(Judge):
    most_layouts = 6  # a deployment takes one run here, where a capacity takes several

    def __init__(self, workload: Workload, objectives: Objectives, users: int) -> None:
        workload = workload.changed(concurrency=users)
        if not (workload.duration or workload.requests):
            workload = workload.changed(duration=format_duration(SUSTAINED_SECONDS))
        super().__init__(workload, objectives, workload.build())
        self._users = users

    @property
    def wanted_rate(self) -> float:
        return self._users / (self._turn_seconds + self.objectives.ttft / 2)

    def is_enough(self, candidate: Candidate) -> bool:
        return bool(candidate.summary and candidate.summary.within_capacity)

    def sufficiency(self, candidate: Candidate) -> float:
        """Not its goodput, which a faster engine can raise while more of its requests are late."""
        return candidate.summary.attainment if candidate.summary else 0

    def measured(self, deployment: Deployment, in_full: bool, guess: float, at_least: float) -> Candidate:
        weight = 1
        requests = self.requests
        if not in_full:
            most_weight = max(1, self._users // _FEWEST_USERS_IN_A_SHORT_RUN)
            weight = min(self._token_weight(deployment, self.wanted_rate), most_weight)
            requests = self._short_run(weight)
        heavy = deployment.with_profiles(lambda profile: profile.with_heavier_tokens(weight))
        run = simulate(
            heavy.pool(self.objectives),
            requests,
            heavy.layout.decode,
            prefill_profile=heavy.layout.prefill,
            seed=self.workload.seed,
        )
        summary = summarize(run.records, self.objectives, run.gaps)
        # The last replies trail off after the loop's time, and the slowest of them should not decide the rate.
        seconds = requests[0].until or summary.duration_seconds
        return Candidate(
            deployment,
            in_full,
            rate=weight * summary.attainment * summary.requests / seconds,
            summary=summary,
            handoff_share=run.handoff_share,
            warnings=(*run.warnings, *_warnings(summary)),
        )

    def _short_run(self, weight: int) -> list[Request]:
        workload = self.workload
        changes: dict[str, object] = {"concurrency": round(self._users / weight)}
        if workload.requests:
            changes["requests"] = max(1, workload.requests // weight)
        if workload.duration:
            seconds = min(workload.duration, round(self._short_run_seconds(self.wanted_rate / weight)))
            changes["duration"] = format_duration(seconds)
        shorter = workload.changed(**changes)
        return list(self.requests) if shorter == workload else shorter.build()


def _warnings(summary: Summary) -> list[str]:
    if summary.within_capacity:
        return []
    longest = format_seconds(summary.ttft_seconds.max if summary.ttft_seconds else None)
    return [
        f"These GPUs are too few for so many users: {summary.attainment:.0%} of requests were on time, "
        f"{summary.failed:,} failed, and the longest TTFT was {longest}."
    ]
