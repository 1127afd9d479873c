"""vLLM's scheduler and KV cache as a timing model. It has no clock: every call is told the time.

The simulator runs it hundreds of times to find one capacity, so it never visits the requests that are decoding. They
all gain a token at each step, so one step counter gives their progress. Steps in which nothing else happens are
scheduled together, as `ScheduledSteps`, and advanced in closed form.
"""

import bisect
import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from operator import attrgetter

from baton_core.vllm.handoff import LEASE_SECONDS
from baton_core.vllm.metrics import Sample
from baton_lab.engine.cache import KVCache
from baton_lab.engine.link import Link
from baton_lab.engine.offload import OffloadTier
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.engine.steps import ScheduledSteps
from baton_lab.timing import Profile


@dataclass(slots=True)
class Totals:
    """Counters since the engine started."""

    steps: int = 0
    busy_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reloaded_tokens: int = 0  # the cached ones that came from CPU memory
    pulled_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    expired_leases: int = 0
    token_gaps: int = 0
    token_gap_seconds: float = 0.0
    token_gaps_by_ms: Counter[float] = field(default_factory=Counter)

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens - self.pulled_tokens


_LAST_STEP = attrgetter("last_step")
_PRIVATE_BLOCKS = itertools.count(1 << 64)  # above any hash


class EngineModel:
    """One data-parallel rank. After any call, call `advance` again at `next_event`. Time must not go backwards."""

    def __init__(
        self, profile: Profile, *, block_tokens: int, lease_seconds: float = LEASE_SECONDS, offload_bytes: int = 0
    ) -> None:
        self.profile = profile
        self.lease_seconds = lease_seconds
        self.cache = KVCache(profile.kv_tokens, block_tokens)
        offload_tokens = offload_bytes // profile.kv_bytes_per_token
        self.tier = OffloadTier(offload_tokens, block_tokens) if offload_bytes else None
        self.pulls = Link()
        self.reloads = Link()
        self.totals = Totals()

        self._waiting: deque[Sequence] = deque()
        self._prefilling: deque[Sequence] = deque()
        self._decoding: dict[Sequence, None] = {}  # oldest first
        self._by_last_step: list[Sequence] = []
        self._context_tokens = 0  # of all that are decoding
        self._leases: dict[Sequence, float] = {}
        self._events: list[tuple[Event, Sequence]] = []
        self._scheduled = ScheduledSteps()
        self._chunks: list[Sequence] = []  # the prompts that its step reads

    @property
    def next_event(self) -> float:
        """The earliest time at which `advance` may have something to report. It is infinite when nothing is to do."""
        return self._scheduled.start if self._events else self._scheduled.end

    @property
    def next_step(self) -> float:
        """Like `next_event`, for a caller who wants every token."""
        scheduled = self._scheduled
        if scheduled.steps > 1 and not self._events:
            return scheduled.start + scheduled.first_seconds
        return self.next_event

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + self.loading

    @property
    def loading(self) -> int:
        """The requests whose KV cache is on its way."""
        return len(self.pulls.transfers) + len(self.reloads.transfers)

    @property
    def leases(self) -> int:
        return len(self._leases)

    def advance(self, now: float) -> list[tuple[Event, Sequence]]:
        """Run until `now`, and return what has happened since the last call."""
        self._catch_up(now)
        events = self._events
        self._events = []
        return events

    def sample(self, now: float) -> Sample:
        """What a scrape of its metrics would show."""
        self._catch_up(now)
        return Sample(
            running=self.running,
            waiting=self.waiting,
            kv_usage=self.cache.used_tokens / self.cache.capacity_tokens,
            kv_capacity_tokens=self.cache.capacity_tokens,
            offload_capacity_tokens=self.tier.capacity_tokens if self.tier else None,
            generated_tokens=self.totals.generated_tokens,
            computed_prompt_tokens=self.totals.computed_tokens,
            steps=self.totals.steps,
            token_gaps=self.totals.token_gaps,
            token_gap_seconds=self.totals.token_gap_seconds,
            pulled_tokens=self.pulls.tokens,
            pull_seconds=self.pulls.elapsed_seconds,
            reloaded_tokens=self.reloads.tokens if self.tier else None,
            reload_seconds=self.reloads.busy_seconds if self.tier else None,
        )

    def generated(self, sequence: Sequence) -> int:
        """The tokens that a sequence had produced at the time of the last call."""
        if sequence in self._decoding:
            return sequence.output_tokens - (sequence.last_step - self.totals.steps)
        return sequence.generated_tokens

    def add(self, sequence: Sequence, now: float) -> None:
        if sequence.prompt_tokens + sequence.output_tokens > self.cache.capacity_tokens:
            raise ValueError(f"the request is longer than the KV cache of {self.cache.capacity_tokens} tokens")
        self._catch_up(now)
        sequence.added_at = now
        self._waiting.append(sequence)
        self._scheduled.interrupt(self._admissible_at(sequence))

    def remove(self, sequence: Sequence, now: float) -> None:
        """Abort a sequence or release its lease. Nothing happens if it has neither work nor a lease left."""
        self._catch_up(now)
        if sequence in self._leases:
            del self._leases[sequence]
        elif sequence in self._decoding:
            self._stop_decoding(sequence)
        elif sequence in self.pulls.transfers:
            del self.pulls.transfers[sequence]
        elif sequence in self.reloads.transfers:
            del self.reloads.transfers[sequence]
        elif sequence in self._prefilling:
            self._prefilling.remove(sequence)
            self._chunks = [chunk for chunk in self._chunks if chunk is not sequence]
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            return
        self._free(sequence)
        self._scheduled.interrupt(now)

    def renew(self, sequence: Sequence, now: float, seconds: float = math.inf) -> bool:
        """Extend a lease, as the heartbeats of the engine that will pull do. False if it is gone."""
        self._catch_up(now)
        if sequence in self._leases:
            self._leases[sequence] = max(self._leases[sequence], now + seconds)
        return sequence in self._leases

    def change_profile(self, profile: Profile, now: float) -> None:
        """Time the steps after the running one by another profile. The KV cache keeps its size."""
        self._catch_up(now)
        self.profile = profile
        self._scheduled.interrupt(now)

    def share_output(self, sequence: Sequence) -> None:
        """Put in the prefix cache the blocks of output that have been appended to `blocks`."""
        if sequence in self._decoding:
            self._share(sequence, sequence.prompt_tokens + self.generated(sequence) - 1)

    def export(self, sequence: Sequence, now: float) -> Sequence:
        """Add the prefill step that migrates a running sequence (docs/vllm.md, section 5), and return it."""
        self._catch_up(now)
        tokens = sequence.prompt_tokens + self.generated(sequence)
        # A trace has no hashes for blocks of output, and nothing but this sequence can match them.
        unnamed = range(len(sequence.blocks), tokens // self.cache.block_tokens)
        sequence.blocks = [*sequence.blocks, *(next(_PRIVATE_BLOCKS) for _ in unnamed)]
        self.share_output(sequence)
        step = Sequence(tokens, 1, list(sequence.blocks), lease=True)
        self.add(step, now)
        return step

    def _catch_up(self, now: float) -> None:
        scheduled = self._scheduled
        while scheduled.end <= now and scheduled.end != math.inf:
            end = scheduled.end
            if scheduled.steps:
                self._complete_steps(scheduled.steps)
                self._update_from_output(end)
            self._schedule(end)
        if scheduled.steps > 1:
            done = min(scheduled.steps_done_at(now), scheduled.steps - 1)
            if done:
                self._complete_steps(done)

    def _complete_steps(self, steps: int) -> None:
        seconds = self._scheduled.take(steps)
        totals = self.totals
        totals.steps += steps
        totals.busy_seconds += seconds
        tokens = steps * len(self._decoding)
        if tokens:
            self._context_tokens += tokens
            self.cache.allocate(tokens)
            totals.generated_tokens += tokens
            totals.token_gaps += tokens
            totals.token_gap_seconds += seconds * len(self._decoding)
            gap_ms = round(seconds / steps * 1e4) / 10
            totals.token_gaps_by_ms[gap_ms] += tokens

    def _update_from_output(self, now: float) -> None:
        while self._by_last_step and self._by_last_step[0].last_step == self.totals.steps:
            sequence = self._by_last_step[0]
            self._stop_decoding(sequence)
            self._finish(sequence, now)
        for sequence in self._chunks:
            if sequence.computed_tokens == sequence.prompt_tokens + sequence.generated_tokens:
                self._prefilling.remove(sequence)
                self._end_prefill(sequence, now)
        self._chunks = []

    def _end_prefill(self, sequence: Sequence, now: float) -> None:
        sequence.generated_tokens += 1
        self.totals.generated_tokens += 1
        self._offload(sequence)
        if sequence.generated_tokens == 1:
            sequence.first_token_at = now
            self.totals.prompt_tokens += sequence.prompt_tokens
            self.totals.cached_tokens += sequence.cached_tokens
            self.totals.reloaded_tokens += sequence.reloaded_tokens
            self.totals.pulled_tokens += sequence.pulled_tokens
            self._events.append((Event.FIRST_TOKEN, sequence))
        if sequence.generated_tokens >= sequence.output_tokens:
            self._finish(sequence, now)
            return
        sequence.last_step = self.totals.steps + sequence.output_tokens - sequence.generated_tokens
        self._decoding[sequence] = None
        bisect.insort(self._by_last_step, sequence, key=_LAST_STEP)
        self._context_tokens += sequence.held_tokens

    def _stop_decoding(self, sequence: Sequence) -> None:
        sequence.generated_tokens = self.generated(sequence)
        sequence.held_tokens = sequence.prompt_tokens + sequence.generated_tokens
        self._share(sequence, sequence.held_tokens - 1)
        self._offload(sequence)  # again, since a request's blocks count as used when it ends
        self._context_tokens -= sequence.held_tokens
        del self._decoding[sequence]
        self._by_last_step.remove(sequence)

    def _finish(self, sequence: Sequence, now: float) -> None:
        sequence.finished_at = now
        self._events.append((Event.FINISHED, sequence))
        if sequence.lease:
            self._leases[sequence] = now + self.lease_seconds
        else:
            self._free(sequence)

    def _share(self, sequence: Sequence, computed_tokens: int) -> None:
        blocks = sequence.blocks[sequence.shared_blocks : computed_tokens // self.cache.block_tokens]
        self.cache.share(blocks)
        sequence.shared_blocks += len(blocks)

    def _offload(self, sequence: Sequence) -> None:
        if self.tier:
            self.tier.save(sequence.blocks[: sequence.prompt_tokens // self.cache.block_tokens])

    def _free(self, sequence: Sequence) -> None:
        self.cache.free(sequence.held_tokens, sequence.blocks[: sequence.shared_blocks])
        sequence.held_tokens = sequence.shared_blocks = sequence.computed_tokens = 0

    def _schedule(self, now: float) -> None:
        scheduled = self._scheduled
        step = self.profile.step
        scheduled.start = now
        self._expire_leases(now)
        if self.pulls.transfers or self.reloads.transfers:
            self._end_transfers(now)
        preempted = self._preempt()
        tokens, pairs = self._schedule_prefills(now, admit=not preempted)
        decoding = len(self._decoding)
        if tokens or decoding:
            steps = 1
            if not (tokens or preempted):
                until_finish = self._by_last_step[0].last_step - self.totals.steps
                steps = min(until_finish, self.cache.free_tokens // decoding)
            first_seconds = step.seconds(tokens, pairs, decoding, self._context_tokens)
            scheduled.plan(steps, first_seconds, growth_seconds=step.decode_context_ms * decoding / 1000)
        else:
            scheduled.end = now if preempted else math.inf
        if scheduled.steps != 1:
            scheduled.interrupt(self._next_deadline(now))

    def _next_deadline(self, now: float) -> float:
        deadline = min(self._leases.values(), default=math.inf)
        for link in (self.pulls, self.reloads):
            if link.transfers:
                deadline = min(deadline, link.next_end)
        if self._waiting:
            admissible_at = self._admissible_at(self._waiting[0])
            if admissible_at > now:
                return min(deadline, admissible_at)
        return deadline

    def _admissible_at(self, sequence: Sequence) -> float:
        return sequence.added_at + self.profile.request_ms / 1000

    def _expire_leases(self, now: float) -> None:
        for sequence in [sequence for sequence, end in self._leases.items() if end <= now]:
            del self._leases[sequence]
            self._free(sequence)
            self.totals.expired_leases += 1
            self._events.append((Event.EXPIRED, sequence))

    def _end_transfers(self, now: float) -> None:
        self._prefilling.extend(self.reloads.take_ended(now))
        for sequence in self.pulls.take_ended(now):
            sequence.computed_tokens = sequence.prompt_tokens - 1  # the last token is computed again, for its logits
            self._prefilling.append(sequence)
            self._events.append((Event.PULLED, sequence))

    def _preempt(self) -> bool:
        """Send the newest requests back to the queue until the rest have room for a token each."""
        before = self.totals.preemptions
        while self.cache.free_tokens < len(self._decoding):
            if self._prefilling:
                victim = self._prefilling.pop()
            else:
                victim = next(reversed(self._decoding))
                self._stop_decoding(victim)
            self._free(victim)
            self._waiting.appendleft(victim)
            self.totals.preemptions += 1
        return self.totals.preemptions > before

    def _schedule_prefills(self, now: float, admit: bool) -> tuple[int, float]:
        """Give the step's token budget to prompts in order of arrival. Returns their tokens and attention pairs."""
        budget = self.profile.max_batched_tokens - len(self._decoding)
        tokens = 0
        pairs = 0.0
        while tokens < budget:
            if len(self._chunks) < len(self._prefilling):
                sequence = self._prefilling[len(self._chunks)]
                unread = sequence.prompt_tokens + sequence.generated_tokens - sequence.computed_tokens
                chunk = min(budget - tokens, unread)
                tokens += chunk
                pairs += chunk * (sequence.computed_tokens + chunk / 2)
                sequence.computed_tokens += chunk
                self._share(sequence, sequence.computed_tokens)
                self._chunks.append(sequence)
            elif not (admit and self._waiting and self._admit(now)):
                break
        return tokens, pairs

    def _admit(self, now: float) -> bool:
        """Start the first waiting request, if the whole of its prompt fits."""
        sequence = self._waiting[0]
        block_tokens = self.cache.block_tokens
        if self._admissible_at(sequence) > now or self.running + self.loading >= self.profile.max_sequences:
            return False
        tokens = sequence.prompt_tokens + sequence.generated_tokens
        blocks = sequence.blocks[: (tokens - 1) // block_tokens]
        cached, in_use = self.cache.match(blocks)
        needed_tokens = tokens + 1 - in_use * block_tokens
        if needed_tokens + len(self._decoding) > self.cache.free_tokens:
            return False
        self._waiting.popleft()
        sequence.held_tokens = tokens + 1
        sequence.shared_blocks = cached
        sequence.computed_tokens = cached * block_tokens
        self.cache.allocate(sequence.held_tokens, sequence.blocks[:cached])
        self._load_rest(sequence, blocks[cached:], now)
        return True

    def _load_rest(self, sequence: Sequence, missing_blocks: list[int], now: float) -> None:
        """Fetch what the GPU lacks, from the first connector that has any of it. NIXL comes before the tier."""
        is_new = math.isnan(sequence.admitted_at)  # not back from a preemption
        pulls = is_new and sequence.pull
        reloaded_tokens = 0
        if self.tier and not pulls:
            reloaded_tokens = self.tier.match(missing_blocks) * self.cache.block_tokens
            sequence.computed_tokens += reloaded_tokens
        if is_new:
            sequence.admitted_at = now
            sequence.cached_tokens = sequence.computed_tokens
            sequence.reloaded_tokens = reloaded_tokens
        if pulls:
            tokens = sequence.prompt_tokens - sequence.cached_tokens
            sequence.pulled_tokens = tokens
            self.pulls.start(sequence, tokens, self.profile.transfer_seconds(tokens), now)
        elif reloaded_tokens:
            self.reloads.start(sequence, reloaded_tokens, self.profile.reload_seconds(reloaded_tokens), now)
        else:
            self._prefilling.append(sequence)
