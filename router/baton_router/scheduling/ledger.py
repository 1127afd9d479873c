"""What a router knows of each engine's load.

The ledger is exact for this router's own jobs, and only their start and end change it. A scrape adds what the ledger
cannot track: other routers' work, generated tokens, and blocks that prompts share. That part is kept as a difference
from the ledger, so a job counts from the moment it is placed, and a lost scrape loses none of our own load.
"""

import zlib
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_core.pool.names import Role
from baton_core.vllm.metrics import Sample
from baton_router.scheduling.engine_queue import EngineQueue
from baton_router.scheduling.job import Job
from baton_router.scheduling.sequence_limit import SequenceLimit
from baton_router.scheduling.tpot_limit import TpotLimit

ASSUMED_KV_TOKENS = 500_000  # sizes the prefix index, and compares loads, until an engine states its capacity


class AbandonedLease(NamedTuple):
    """KV cache that an engine keeps for a transfer that nobody will ask for."""

    ends_at: float
    tokens: int


@dataclass(eq=False, slots=True, repr=False)
class Engine:
    """One data-parallel rank of one server process. A restarted engine is a new object."""

    name: str
    role: Role
    revision: str = ""
    local: bool = False  # in the same pod as this router

    usable: bool = field(default=False, init=False)
    warming: bool = field(default=False, init=False)  # it is about to be usable, as after a warm-up or a pause
    takes_pinned: bool = field(default=False, init=False)  # it works, though it may be draining or slow
    draining: bool = field(default=False, init=False)  # its replies should move to other engines
    index_bit: int = field(default=0, init=False)  # stands for it in the prefix index
    name_hash: int = field(default=0, init=False)  # the same in every router

    # This router's jobs. Dicts serve as sets that keep the order of placement.
    jobs: dict[Job, None] = field(default_factory=dict, init=False)
    reserved: dict[Job, None] = field(default_factory=dict, init=False)  # those still in prefill on another engine
    roaming: set[Job] = field(default_factory=set, init=False)  # those that its server may run on another rank
    job_tokens: int = field(default=0, init=False)
    last_placement: int = field(default=0, init=False)  # placements are numbered across all engines
    pulls_for_jobs: bool = field(default=False, init=False)  # and its metrics may have yet to show all of those pulls
    abandoned_leases: deque[AbandonedLease] = field(default_factory=deque, init=False)
    abandoned_tokens: int = field(default=0, init=False)

    # The prompts that it has yet to compute.
    prefilling: dict[Job, float] = field(default_factory=dict, init=False)  # and when each should be done
    uncached_tokens: int = field(default=0, init=False)
    prefill_seconds: float = field(default=0, init=False)
    prefill_began_at: float = field(default=0, init=False)  # of the first of them
    prefill_ends_at: float = field(default=0, init=False)  # of the last of them

    # A sum that decays with time, kept by `Forecast`.
    recent_prefill_seconds: float = field(default=0, init=False)
    recent_prefill_at: float = field(default=0, init=False)
    rested_at: float = field(default=0, init=False)  # when its replies will have made up for the prompts' stalls

    # The last scrape, and what has happened since.
    sample: Sample | None = field(default=None, init=False)  # None once it is stale
    sampled_at: float = field(default=0, init=False)
    scrape_delay_seconds: float = field(default=0, init=False)  # added to the interval, while its page is slow
    capacity_tokens: float | None = field(default=None, init=False)
    offload_tokens: float = field(default=0, init=False)  # the size of its tier in CPU memory
    cache_tokens: float = field(default=ASSUMED_KV_TOKENS, init=False)  # what it can remember
    untracked_requests: float = field(default=0, init=False)
    untracked_tokens: float = field(default=0, init=False)  # below zero when prompts share blocks
    absent_jobs: float = field(default=0, init=False)  # the roaming ones that other ranks show as untracked
    queue: EngineQueue = field(default_factory=EngineQueue, init=False)
    sequence_limit: SequenceLimit = field(default_factory=SequenceLimit, init=False)
    tpot_limit: TpotLimit = field(default_factory=TpotLimit, init=False)
    placed_since_sample: int = field(default=0, init=False)
    prefill_seconds_since_sample: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.name_hash = zlib.crc32(self.name.encode())

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"

    @property
    def in_flight(self) -> int:
        return len(self.jobs)

    @property
    def requests(self) -> float:
        """Requests from every router, and abandoned leases."""
        return len(self.jobs) + len(self.abandoned_leases) + self.untracked_requests - self.absent_jobs

    @property
    def kv_tokens(self) -> float:
        """KV cache that is in use or reserved."""
        tokens = self.job_tokens + self.abandoned_tokens + self.untracked_tokens
        if self.absent_jobs:
            tokens -= self.absent_jobs * self.job_tokens / len(self.jobs)
        return max(0, tokens)

    @property
    def unseen_roaming_jobs(self) -> float:
        """Those that the last scrape did not show on this rank."""
        if not self.sample or self.sample.running is None:
            return 0
        unseen_jobs = len(self.jobs) - len(self.reserved) - self.sample.running - (self.sample.waiting or 0)
        return min(max(unseen_jobs, 0), len(self.roaming))

    @property
    def kv_share(self) -> float:
        return self.kv_tokens / (self.capacity_tokens or ASSUMED_KV_TOKENS)

    def backlog_seconds(self, now: float) -> float:
        """How long it needs for the prompts that this router has sent it."""
        if self.prefilling and self.prefill_ends_at > now:
            return self.prefill_ends_at - now
        return 0

    def add_job(self, job: Job) -> None:
        self.jobs[job] = None
        self.job_tokens += job.tokens
        self.placed_since_sample += 1
        self.queue.record_send()

    def let_roam(self, job: Job) -> None:
        """The job was sent to a route that ignores the choice of rank."""
        if job in self.jobs:
            self.roaming.add(job)

    def remove_job(self, job: Job) -> None:
        if job in self.roaming:
            self.roaming.remove(job)
            self.absent_jobs = min(self.absent_jobs, len(self.roaming))
        if job in self.jobs:
            del self.jobs[job]
            self.reserved.pop(job, None)
            self.job_tokens -= job.tokens

    def begin_prefill(self, job: Job, now: float) -> None:
        if not self.prefilling:
            self.prefill_began_at = now
            self.prefill_ends_at = now
        self.uncached_tokens += job.uncached_tokens
        self.prefill_seconds += job.prefill_seconds
        self.prefill_ends_at = max(now, self.prefill_ends_at) + job.prefill_seconds
        self.prefilling[job] = self.prefill_ends_at

    def end_prefill(self, job: Job, now: float) -> None:
        """An engine computes prompts in order, so the end of the first also tells when it began on the others."""
        was_first = next(iter(self.prefilling)) is job
        self._drop_prefill(job)
        if was_first:
            self.prefill_began_at = now
            self.prefill_ends_at = now + self.prefill_seconds
        else:
            self.prefill_ends_at -= job.prefill_seconds

    def abort_prefill(self, job: Job, now: float) -> None:
        """The prompt was refused or cut short, so the engine has not spent the time that was predicted for it."""
        self.end_prefill(job, now)
        self.prefill_seconds_since_sample -= job.prefill_seconds
        self.recent_prefill_seconds = max(self.recent_prefill_seconds - job.prefill_seconds, 0)

    def abandon_lease(self, tokens: int, ends_at: float) -> None:
        self.abandoned_leases.append(AbandonedLease(ends_at, tokens))
        self.abandoned_tokens += tokens

    def observe(self, sample: Sample, now: float) -> None:
        self._forget_sample()
        self.sample = sample
        self.sampled_at = now
        self.placed_since_sample = 0
        self.prefill_seconds_since_sample = 0
        self.capacity_tokens = sample.kv_capacity_tokens or self.capacity_tokens
        self.offload_tokens = sample.offload_capacity_tokens or self.offload_tokens
        # The tier in CPU memory copies what is on the GPU, so the two do not add up.
        self.cache_tokens = max(self.capacity_tokens or ASSUMED_KV_TOKENS, self.offload_tokens)
        if sample.running is None:
            return
        sent_jobs = len(self.jobs) - len(self.reserved)
        self.untracked_requests = max(0, sample.running + (sample.waiting or 0) - sent_jobs)
        if sample.kv_usage is None or not self.capacity_tokens:
            return
        # Only running requests hold blocks. Any of ours beyond that number, whether they wait in the engine or
        # its figures are frozen, still need theirs.
        sent_tokens = self.job_tokens - sum(job.tokens for job in self.reserved)
        running_share = min(1, sample.running / sent_jobs) if sent_jobs else 0
        used_tokens = sample.kv_usage * self.capacity_tokens
        self.untracked_tokens = used_tokens - sent_tokens * running_share - min(used_tokens, self.abandoned_tokens)

    def expire(self, now: float, max_sample_age_seconds: float) -> None:
        """Drops what no event will end: an old sample, lapsed leases, and prefills whose end is not reported."""
        if self.sample and now - self.sampled_at > max_sample_age_seconds + 2 * self.scrape_delay_seconds:
            self._forget_sample()
            self.queue.forget()
        while self.abandoned_leases and self.abandoned_leases[0].ends_at <= now:
            self.abandoned_tokens -= self.abandoned_leases.popleft().tokens
        if self.prefilling:
            self._end_unreported_prefills(now)
        if self.prefilling:
            self._extend_backlog_if_overdue(now)

    def _forget_sample(self) -> None:
        self.sample = None
        self.untracked_requests = 0
        self.untracked_tokens = 0
        self.absent_jobs = 0

    def _end_unreported_prefills(self, now: float) -> None:
        for job, due_at in list(self.prefilling.items()):
            if due_at <= now and not job.reports_prefill(job.placement):
                self._drop_prefill(job)
                self.prefill_began_at = now

    def _extend_backlog_if_overdue(self, now: float) -> None:
        """An engine that is far overdue is likely to stay so, and must not look as if it were about to be free."""
        first = next(iter(self.prefilling))
        elapsed_seconds = now - self.prefill_began_at
        if elapsed_seconds > 2 * first.prefill_seconds + 1 and first.reports_prefill(first.placement):
            self.prefill_ends_at = max(self.prefill_ends_at, now + elapsed_seconds / 2)

    def _drop_prefill(self, job: Job) -> None:
        del self.prefilling[job]
        self.prefill_seconds_since_sample += job.prefill_seconds
        self.uncached_tokens -= job.uncached_tokens
        self.prefill_seconds -= job.prefill_seconds
        if not self.prefilling:
            self.prefill_seconds = 0  # so that rounding errors do not add up


def find_roaming_jobs(ranks: Collection[Engine]) -> None:
    """To be called after a scrape of one server's ranks, so that a job that runs on another rank counts only there."""
    unseen_jobs = sum(rank.unseen_roaming_jobs for rank in ranks)
    if not unseen_jobs:
        return
    found_share = min(sum(rank.untracked_requests for rank in ranks) / unseen_jobs, 1)
    for rank in ranks:
        rank.absent_jobs = found_share * rank.unseen_roaming_jobs
