"""Measures the load offered to one router, for the autoscaler. It reads only the ledger, so any policy will do."""

from collections.abc import Sequence

from baton_core.demand import Demand
from baton_router.scheduling.admission import Admission
from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import Engine


class DemandMeter:
    def __init__(self, now: float) -> None:
        self._requests = 0
        self._prefill_seconds = 0.0
        self._reported = Demand()
        self._active_at = now

    def arrived(self, job: Job, now: float) -> None:
        """Counts a job that is about to be queued or refused. A retry is not new demand."""
        self._active_at = now
        if not job.is_retry:
            self._requests += 1
            self._prefill_seconds += job.prefill_seconds
            job.demand_seconds = job.prefill_seconds

    def withdraw(self, job: Job) -> None:
        """Takes back a request that engines have refused, since no number of them would serve it."""
        if job.demand_seconds is not None:
            self._requests -= 1
            self._prefill_seconds -= job.demand_seconds
            job.demand_seconds = None

    def finished(self, now: float) -> None:
        self._active_at = now

    def read(self, admission: Admission, engines: Sequence[Engine], now: float, *, waits_for_kv: bool) -> Demand:
        """The queue is demand for decode engines if it waits for KV room, and otherwise for prefill engines."""
        queued = list(admission.queue)
        for_decode = queued if waits_for_kv else []
        for_prefill = [] if waits_for_kv else queued
        before_prefill = for_prefill + [job for engine in engines for job in engine.prefilling]
        placed = {job for engine in engines for job in engine.jobs}
        active = admission.waiting + len(placed)
        self._reported = Demand(
            # A counter that fell would look like a restart, so it stands still until it has made up for a withdrawal.
            requests=max(self._requests, self._reported.requests),
            prefill_seconds=max(self._prefill_seconds, self._reported.prefill_seconds),
            active_requests=active,
            idle_seconds=0 if active else now - self._active_at,
            prefill_waiting_seconds=sum(job.prefill_seconds for job in before_prefill),
            prefill_waiting_tokens=sum(job.uncached_tokens for job in before_prefill),
            prefill_queued_requests=len(for_prefill),
            decode_queued_requests=len(for_decode),
            decode_queued_tokens=sum(job.tokens for job in for_decode),
            decode_kv_tokens=sum(job.tokens + job.generated for job in placed),
            paused_sessions=len(admission.rotation.paused),
            session_engines=admission.rotation.engines_needed(),
        )
        return self._reported
