"""One request's way through a simulated router and its engines."""

from collections.abc import Callable
from typing import cast

from baton_lab.engine.sequence import Event, Sequence
from baton_lab.results import Record
from baton_lab.simulator.router import Router
from baton_lab.simulator.servers import Rank
from baton_router.scheduling import Job, Overdue, Placement, QueueFull


class RequestHandler:
    job: Job
    sequence: Sequence  # on the engine that generates the reply

    def __init__(
        self, router: Router, record: Record, output_tokens: int, blocks: list[int], on_end: Callable[[], None]
    ) -> None:
        """`blocks` may go on past the prompt, to name those of the reply."""
        self._router, self._record, self._on_end = router, record, on_end
        self._output, self._blocks = output_tokens, blocks
        self._sent = 0  # tokens from engines that it has left
        self._leases: dict[Sequence, Rank] = {}  # prefill steps, which hold blocks until they are released
        self._pulled: Sequence | None = None  # the one from which `sequence` takes its KV cache
        self._moving: Job | None = None
        self._paused_at = 0.0

    def begin(self, job: Job) -> None:
        router, self.job = self._router, job
        job.owner, job.on_placed = self, self._placed
        if not router.scheduler.accepts_requests:
            self.give_up(Overdue.NO_ENGINE)
            return
        try:
            router.scheduler.submit(job)
        except QueueFull:
            self._end("the router's queue was full (maxQueue)")
        router.set_alarm()

    def handle(self, event: Event, sequence: Sequence) -> None:
        if self.job.finished:
            return
        if event is Event.PULLED:
            self._release(self._pulled)
        elif sequence.lease:
            if event is Event.FINISHED:
                self._hand_off(sequence)
        elif sequence is not self.sequence:
            return
        elif event is Event.FIRST_TOKEN:
            self._first_token()
        elif event is Event.FINISHED:
            self._end(None)
        self._router.set_alarm()

    def give_up(self, reason: Overdue) -> None:
        self._end(reason.value)

    def move(self) -> None:
        """Migrates the request with its KV cache, if another engine has room (docs/vllm.md, section 5)."""
        assert self.job.placement
        router, source = self._router, self.job.placement.decode
        rank = router.ranks[source]
        generated = rank.model.generated(self.sequence)
        job = self.job.successor(self.sequence.prompt_tokens + generated, None, self._record.arrived_at)
        if generated >= self.sequence.output_tokens or not router.scheduler.receive(job, source):
            return
        self._moving = job
        self.job.movable = False
        self._paused_at = router.clock.now
        step = rank.export(self.sequence)
        step.owner, self._leases[step] = self, rank

    def _placed(self, placement: Placement) -> None:
        record, ranks = self._record, self._router.ranks
        record.decode = placement.decode.name
        if placement.prefill:
            record.prefill = placement.prefill.name
            step = Sequence(record.input_tokens, 1, self._blocks, lease=True, owner=self)
            self._leases[step] = ranks[placement.prefill]
            ranks[placement.prefill].add(step)
        else:
            self._router.run.served_whole[placement.reason or ""] += 1
            self.sequence = Sequence(record.input_tokens, self._output, self._blocks, owner=self)
            ranks[placement.decode].add(self.sequence)

    def _hand_off(self, step: Sequence) -> None:
        router, source, old = self._router, self._leases[step], self.job
        self._release(self._pulled)
        self._pulled = step
        source.model.renew(step, router.clock.now)
        if self._moving:
            source.remove(self.sequence)
            self.job, self._moving = self._moving, None
            self._sent = step.prompt_tokens - self._record.input_tokens
            router.run.migrations += 1
        assert self.job.placement
        self._record.decode = self.job.placement.decode.name
        self.sequence = Sequence(step.prompt_tokens, self._output - self._sent, step.blocks, pull=True, owner=self)
        router.ranks[self.job.placement.decode].add(self.sequence)
        if old is self.job:
            self._record.cached_tokens, old.movable = step.cached_tokens, True
            router.scheduler.prefilled(old, step.prompt_tokens, step.cached_tokens)
        else:
            router.scheduler.finish(old, False)

    def _first_token(self) -> None:
        record, router = self._record, self._router
        if record.first_token_at is None:
            record.first_token_at = router.clock.now
            if record.cached_tokens is None:
                record.cached_tokens = self.sequence.cached_tokens
        else:
            router.run.gaps.add(router.clock.now - self._paused_at)
        self.job.generated, self.job.movable = 1, not self._moving
        router.scheduler.started(self.job)

    def _release(self, step: Sequence | None) -> None:
        if step in self._leases:
            self._leases.pop(step).remove(step)

    def _end(self, error: str | None) -> None:
        record, scheduler = self._record, self._router.scheduler
        record.error, record.finished_at = error, self._router.clock.now
        record.output_tokens = 0 if error else self._output
        for step in list(self._leases):
            self._release(step)
        if self._moving:
            scheduler.finish(self._moving, False)
        scheduler.finish(self.job, not error, record.input_tokens + self._sent, record.output_tokens)
        self._on_end()


def deliver(event: Event, sequence: Sequence) -> None:
    cast(RequestHandler, sequence.owner).handle(event, sequence)
