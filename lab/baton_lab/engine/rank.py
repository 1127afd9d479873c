"""Runs the engine model on the real clock."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast

from baton_lab.engine.metrics import Metrics
from baton_lab.engine.model import EngineModel
from baton_lab.engine.sequence import Event, Sequence
from baton_lab.engine.settings import Settings

_TIMER_SECONDS = 0.001  # the event loop's resolution

StopCause = Literal["death", "stall", "sleep", "pause"]


@dataclass(slots=True)
class Watcher:
    """The owner of a sequence, who is woken when it has new tokens or has finished."""

    woken: asyncio.Event
    every_token: bool
    finish_reason: str
    on_pulled: Callable[[], None] | None = None
    on_expired: Callable[[], None] | None = None


class Rank:
    """One data-parallel rank. It sets one timer, for the next step that anyone waits for, and none when idle."""

    def __init__(self, settings: Settings) -> None:
        self.model = EngineModel(
            settings.profile,
            block_tokens=settings.block_tokens,
            lease_seconds=settings.lease_seconds,
            offload_bytes=settings.offload_bytes,
        )
        self.metrics = Metrics(self.model, settings.workers, settings.tokens_per_step)
        self._profile = settings.profile
        self._stop_causes: set[StopCause] = set()
        self._streams: dict[Sequence, int] = {}  # the tokens of which each has been told
        self._unfinished: set[Sequence] = set()
        self._timer: asyncio.Handle | None = None
        self._origin = time.monotonic()
        self._stopped_at: float | None = None

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin if self._stopped_at is None else self._stopped_at

    @property
    def stopped(self) -> bool:
        return bool(self._stop_causes)

    @property
    def dead(self) -> bool:
        return "death" in self._stop_causes

    def add(self, sequence: Sequence, watcher: Watcher) -> None:
        self.step()
        if sequence.lease:
            # This may be the export of a running request, whose output vLLM would have in its prefix cache.
            for running in self._unfinished:
                self.model.share_output(running)
        sequence.owner = watcher
        self._unfinished.add(sequence)
        if watcher.every_token:
            self._streams[sequence] = 0
        self.model.add(sequence, self.now)
        self.step()

    def remove(self, sequence: Sequence) -> None:
        self._forget(sequence)
        self.model.remove(sequence, self.now)
        self.step()

    def stop_clock(self, cause: StopCause) -> None:
        self._stop_causes.add(cause)
        self._stopped_at = self.now
        self.step()

    def start_clock(self, cause: StopCause) -> None:
        """Undo `stop_clock`. The clock runs once no cause is left."""
        self._stop_causes.discard(cause)
        if self._stop_causes:
            return
        self._origin = time.monotonic() - self.now
        self._stopped_at = None
        self.step()

    def clear_caches(self) -> None:
        self.model.cache.clear()
        if self.model.tier:
            self.model.tier.clear()

    def slow_down(self, factor: float) -> None:
        step = self._profile.step.slowed(factor)
        self.model.change_profile(self._profile.model_copy(update={"step": step}), self.now)
        self.step()

    def step(self) -> None:
        """Bring the model up to the present."""
        for event, sequence in self.model.advance(self.now):
            self._report(event, sequence, cast(Watcher, sequence.owner))
        for sequence, told in self._streams.items():
            generated = self.model.generated(sequence)
            if generated > told:
                self._streams[sequence] = generated
                cast(Watcher, sequence.owner).woken.set()
        self._set_timer()

    def _report(self, event: Event, sequence: Sequence, watcher: Watcher) -> None:
        if event is Event.FIRST_TOKEN:
            self.metrics.started(sequence)
        elif event is Event.FINISHED:
            self.metrics.finished(sequence, watcher.finish_reason)
            self._forget(sequence)
            watcher.woken.set()
        elif event is Event.PULLED and watcher.on_pulled:
            watcher.on_pulled()
        elif event is Event.EXPIRED and watcher.on_expired:
            watcher.on_expired()

    def _forget(self, sequence: Sequence) -> None:
        self._unfinished.discard(sequence)
        self._streams.pop(sequence, None)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        due = self.model.next_step if self._streams else self.model.next_event
        delay = due - self.now
        if self._stopped_at is not None or delay == math.inf:
            self._timer = None
        elif delay < _TIMER_SECONDS / 10:
            self._timer = asyncio.get_running_loop().call_soon(self.step)
        else:
            self._timer = asyncio.get_running_loop().call_later(max(delay, _TIMER_SECONDS), self.step)
