"""What a router knows of each engine's load.

The ledger is exact for this router's own jobs, and only their start and end change it. A scrape adds what the ledger
cannot see: other routers' work, generated tokens, and blocks that prompts share. That part is kept as a difference
from the ledger, so a job counts from the moment it is placed, and a lost scrape loses none of our own load.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton_core.pool.names import Role
from baton_core.vllm.metrics import Sample

ASSUMED_KV_TOKENS = 500_000  # sizes the prefix index, and compares loads, until an engine states its capacity


class Placement(NamedTuple):
    """Where a job runs. With no `prefill`, `decode` (of either role) serves it whole, for `reason`."""

    prefill: "Engine | None"
    decode: "Engine"
    reason: str | None = None


class Wish(NamedTuple):
    """The busy engine that a queued job waits for."""

    engine: "Engine"
    prefill_seconds: float
    until: float  # when to look at the others again


@dataclass(eq=False, slots=True)
class Job:
    """One attempt at a request. A retry or a move is a new job."""

    prompt_tokens: int  # an estimate
    blocks: Sequence[int] = field(default=(), repr=False)  # chained hashes of equal slices of the prompt
    max_tokens: int | None = None
    priority: int = 0  # lower goes first
    streamed: bool = True  # otherwise nothing tells when an engine that serves it whole has read the prompt
    whole: str | None = None  # why it must run on one engine
    avoid: Set["Engine"] = frozenset()  # engines to use only if there is no other
    revision: str | None = None
    prefill_hint: "Engine | None" = None
    arrived_at: float | None = None  # a retry keeps its request's age
    on_placed: Callable[[Placement], object] | None = field(default=None, repr=False)
    owner: Any = field(default=None, repr=False)

    # The caller keeps these up to date.
    generated: int = field(default=0, init=False)
    movable: bool = field(default=False, init=False)

    # The rest is the scheduler's.
    placement: Placement | None = field(default=None, init=False)
    finished: bool = field(default=False, init=False)
    tokens: int = field(default=0, init=False)  # the corrected estimate, and the true count once that is known
    uncached_tokens: int = field(default=0, init=False)
    prefill_seconds: float = field(default=0, init=False)
    waiting_since: float = field(default=0, init=False)
    placed_at: float = field(default=0, init=False)
    started_at: float | None = field(default=None, init=False)
    deadlines_missed: int = field(default=0, init=False)
    awaits: Wish | None = field(default=None, init=False)
    needs_room: bool = field(default=False, init=False)  # it is queued because no decode engine has KV room
    has_engine: bool = field(default=False, init=False)  # while it is queued: whether any engine could serve it
    timed_since: float = field(default=0, init=False)  # when that last changed

    def successor(self, prompt_tokens: int, max_tokens: int | None, arrived_at: float) -> "Job":
        """The job of the request's next attempt, after a failure or for a migration."""
        return Job(
            prompt_tokens,
            blocks=self.blocks,
            max_tokens=max_tokens,
            priority=self.priority,
            streamed=self.streamed,
            arrived_at=arrived_at,
            owner=self.owner,
        )


@dataclass(eq=False, slots=True, repr=False)
class Engine:
    """One data-parallel rank of one server process. A restarted engine is a new object."""

    name: str
    role: Role
    revision: str = ""
    local: bool = False  # in the same pod as this router

    usable: bool = field(default=False, init=False)
    draining: bool = field(default=False, init=False)  # its replies should move to other engines
    sample: Sample | None = field(default=None, init=False)  # None once it is stale
    sampled_at: float = field(default=0, init=False)
    capacity_tokens: float | None = field(default=None, init=False)

    # Dicts serve as sets that keep the order of placement.
    jobs: dict[Job, None] = field(default_factory=dict, init=False)
    prefilling: dict[Job, float] = field(default_factory=dict, init=False)  # prompts yet to read, and by when
    reserved: dict[Job, None] = field(default_factory=dict, init=False)  # jobs still in prefill on another engine
    job_tokens: int = field(default=0, init=False)
    uncached_tokens: int = field(default=0, init=False)
    prefill_seconds: float = field(default=0, init=False)
    prefill_ends_at: float = field(default=0, init=False)
    progressed_at: float = field(default=0, init=False)  # when it began on its present prompt
    recent_prefill_seconds: float = field(default=0, init=False)  # fades with time, and was last added to at:
    recent_prefill_at: float = field(default=0, init=False)
    stranded: deque[tuple[float, int]] = field(default_factory=deque, init=False)  # each lease's end and tokens
    stranded_tokens: int = field(default=0, init=False)
    placed_since_sample: int = field(default=0, init=False)
    read_since_sample_seconds: float = field(default=0, init=False)
    bit: int = field(default=0, init=False)  # stands for it in the prefix index
    salt: int = field(default=0, init=False)  # the same in every router
    turn: int = field(default=0, init=False)  # the number of the last placement that used it

    unseen_requests: float = field(default=0, init=False)
    unseen_tokens: float = field(default=0, init=False)  # below zero when prompts share blocks

    def __post_init__(self) -> None:
        self.salt = zlib.crc32(self.name.encode())

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"

    @property
    def in_flight(self) -> int:
        return len(self.jobs)

    @property
    def requests(self) -> float:
        """Requests from every router, and unclaimed handoffs."""
        return len(self.jobs) + len(self.stranded) + self.unseen_requests

    @property
    def kv_tokens(self) -> float:
        """KV cache that is in use or promised."""
        return max(0, self.job_tokens + self.stranded_tokens + self.unseen_tokens)

    @property
    def kv_share(self) -> float:
        return self.kv_tokens / (self.capacity_tokens or ASSUMED_KV_TOKENS)

    def backlog_seconds(self, now: float) -> float:
        """How long it needs for the prompts that this router has sent it."""
        return self.prefill_ends_at - now if self.prefilling and self.prefill_ends_at > now else 0

    def hold(self, job: Job) -> None:
        self.jobs[job] = None
        self.job_tokens += job.tokens
        self.placed_since_sample += 1

    def release(self, job: Job) -> None:
        if job in self.jobs:
            del self.jobs[job]
            self.reserved.pop(job, None)
            self.job_tokens -= job.tokens

    def begin_prefill(self, job: Job, now: float) -> None:
        if not self.prefilling:
            self.progressed_at = self.prefill_ends_at = now
        self.uncached_tokens += job.uncached_tokens
        self.prefill_seconds += job.prefill_seconds
        self.prefilling[job] = self.prefill_ends_at = max(now, self.prefill_ends_at) + job.prefill_seconds

    def end_prefill(self, job: Job, now: float) -> None:
        """An engine reads prompts in order, so an answer also tells when it began on the others."""
        first = next(iter(self.prefilling)) is job
        self._drop_prefill(job)
        if first:
            self.progressed_at, self.prefill_ends_at = now, now + self.prefill_seconds
        else:
            self.prefill_ends_at -= job.prefill_seconds

    def _drop_prefill(self, job: Job) -> None:
        del self.prefilling[job]
        self.read_since_sample_seconds += job.prefill_seconds
        self.uncached_tokens -= job.uncached_tokens
        self.prefill_seconds = self.prefill_seconds - job.prefill_seconds if self.prefilling else 0

    def strand(self, tokens: int, until: float) -> None:
        self.stranded.append((until, tokens))
        self.stranded_tokens += tokens

    def observe(self, sample: Sample, now: float) -> None:
        self.sample, self.sampled_at, self.placed_since_sample = sample, now, 0
        self.read_since_sample_seconds = 0
        self.capacity_tokens = sample.kv_capacity_tokens or self.capacity_tokens
        self.unseen_requests = self.unseen_tokens = 0
        if sample.running is None:
            return
        sent = len(self.jobs) - len(self.reserved)
        self.unseen_requests = max(0, sample.running + (sample.waiting or 0) - sent)
        if sample.kv_usage is not None and self.capacity_tokens:
            # Only running requests hold blocks. Any of ours beyond that number, whether they wait in the engine or
            # its figures are frozen, still need theirs.
            sent_tokens = self.job_tokens - sum(job.tokens for job in self.reserved)
            covered = sent_tokens * min(1, sample.running / sent) if sent else 0
            used = sample.kv_usage * self.capacity_tokens
            self.unseen_tokens = used - covered - min(used, self.stranded_tokens)

    def expire(self, now: float, sample_seconds: float) -> None:
        """Drops what no event will end: an old sample, lapsed leases, and the prefill of replies that do not stream."""
        if self.sample and now - self.sampled_at > sample_seconds:
            self.sample = None
            self.unseen_requests = self.unseen_tokens = 0
        while self.stranded and self.stranded[0][0] <= now:
            self.stranded_tokens -= self.stranded.popleft()[1]
        if self.prefilling:
            for job in [
                job for job, due_at in self.prefilling.items() if due_at <= now and is_silent(job, job.placement)
            ]:
                self._drop_prefill(job)
                self.progressed_at = now
        # An engine that is far overdue is likely to stay so, and must not look as if it were about to be free.
        if (first := next(iter(self.prefilling), None)) and not is_silent(first, first.placement):
            elapsed = now - self.progressed_at
            if elapsed > 2 * first.prefill_seconds + 1:
                self.prefill_ends_at = max(self.prefill_ends_at, now + elapsed / 2)


def is_silent(job: Job, placement: Placement | None) -> bool:
    """Whether the end of a job's prefill goes unreported."""
    return not job.streamed and placement is not None and placement.prefill is None
