"""Keeps the live sessions within the caches, by pausing those that do not fit and giving each its turn.

A cache evicts what was used longest ago. With too many sessions, that is always the next one to come back, so every
turn computes its whole history and the pool serves a fraction of what it could. A paused session's turn waits here,
before the queue, until an engine has room for it or its time has come.
"""

import math
from operator import attrgetter

from baton_core.pool.scheduling import Scheduling
from baton_router.scheduling.candidates import Candidates
from baton_router.scheduling.job import Job
from baton_router.scheduling.ledger import ASSUMED_KV_TOKENS, Engine
from baton_router.scheduling.prefixes import PrefixIndex, hashed_engine
from baton_router.scheduling.sessions import Session, Sessions
from baton_router.scheduling.speeds import Speeds
from baton_router.scheduling.working_sets import ADMIT_SHARE, WorkingSets

# Shares of an engine's KV cache.
TRACKED_SHARE = 1 / 64  # a shorter prompt belongs to no session
PAUSED_SHARE = 1 / 20  # a shorter history is never paused, since it is cheap to compute again

# Sessions are paused only if both of these are passed.
RETURN_SHARE = 0.6  # of replies that are followed by another turn. Else the caches hold little that is worth keeping.
COLD_LOAD = 0.5  # of the engines' time that computing every history would take. Else the pool can afford to.

SWAP_SHARE = 0.03  # of the engines' time that goes to computing paused sessions' histories, unless a wait needs more
PATIENCE = 0.5  # of `queueTimeout`, the longest that a turn is paused
ABSENT_PAUSES = 1.5  # longest pauses, after which a session that comes back has been paused by another router


class Rotation:
    def __init__(self, candidates: Candidates, prefixes: PrefixIndex, speeds: Speeds) -> None:
        self.paused: dict[Job, None] = {}  # in order of arrival
        self.is_needed = False
        self._candidates = candidates
        self._prefixes = prefixes
        self._speeds = speeds
        self._sessions = Sessions()
        self._working_sets = WorkingSets()
        self._settings = Scheduling()
        self._is_enabled = False
        self._kv_tokens = math.inf  # of the smallest engine
        self._admitted_at = -math.inf  # the last paused session
        self._admitted_seconds = 0.0  # its prefill

    def configure(self, settings: Scheduling, *, is_enabled: bool) -> None:
        self._settings = settings
        self._is_enabled = is_enabled

    def arrived(self, job: Job, now: float) -> None:
        if job.tokens >= TRACKED_SHARE * self._kv_tokens and job.blocks:
            cold_seconds = self._speeds.prefill_seconds(job.tokens)
            job.session = self._sessions.open_turn(job.blocks, job.tokens, cold_seconds, now)
        if job.session:
            job.session.priority = job.priority

    def placed(self, job: Job, now: float) -> None:
        if job.session and job.placement:
            job.session.placed_at = now
            engine = job.placement.prompt_engine if self._is_always_split() else job.placement.decode
            self._working_sets.add(job.session, engine)

    def finished(self, job: Job, now: float) -> None:
        self.paused.pop(job, None)
        if job.session:
            self._sessions.close_turn(job.session, now)
            if job.started_at is None and not job.succeeded and job.session.pause_seconds is None:
                self._working_sets.remove(job.session)  # no engine has its history

    def review(self, now: float) -> None:
        """To be called several times a second."""
        homes = self._homes() if self._is_enabled else []
        self._kv_tokens = min((engine.capacity_tokens or ASSUMED_KV_TOKENS for engine in homes), default=math.inf)
        for session in self._sessions.expire(now):
            self._working_sets.remove(session)
        engines = sum(map(len, self._candidates.usable.values()))
        self.is_needed = bool(homes) and self._engines_to_serve_cold() > engines

    def pause_if_needed(self, job: Job, now: float) -> bool:
        """Pauses a turn whose session may not be in the caches, and tells whether it did."""
        session = job.session
        homes = self._homes()
        if not (self.is_needed and session and homes) or job.is_retry or job.pinned:
            return False
        has_other_routers = self._candidates.has_other_routers
        if has_other_routers:
            job.home = hashed_engine(job, self._prefixes.match(job), homes)
            if self._was_admitted_elsewhere(session):
                session.admitted_at = now
        if session.own_tokens < PAUSED_SHARE * self._kv_tokens:
            return False
        if not has_other_routers:
            job.home = self._engine_with_history(job, session, homes)
        if job.home and self._working_sets.may_stay(session, job.home):
            return False
        self._working_sets.remove(session)
        self.paused[job] = None
        return True

    def resume(self, now: float) -> list[Job]:
        """The paused turns that go on now: those that fit, and the oldest if it is time for a swap."""
        homes = self._homes()
        if not (self.is_needed and homes):
            resumed = list(self.paused)
            for job in resumed:
                job.home = None
            self.paused.clear()
            return resumed
        resumed = []
        full: set[Engine] = set()  # for a turn that is ahead, whose room smaller ones must not take
        for job in sorted(self.paused, key=attrgetter("priority")):
            assert job.session
            home = self._best_home(job, homes)
            if home not in full and self._working_sets.spare_tokens(job.session, home) >= 0:
                resumed.append(self._admit(job, home, now))
            elif self._candidates.has_other_routers:
                full.add(home)
            else:
                break
        while self.paused and now >= self._next_swap_at():
            oldest = next(iter(self.paused))
            resumed.append(self._admit(oldest, self._best_home(oldest, homes), now))
        return resumed

    def engines_needed(self) -> float:
        """This router's share of the engines with which no session would be paused."""
        homes = self._homes()
        if not homes:
            return 0
        own_share = 1 - self._candidates.untracked_share
        paused_tokens = sum(job.session.own_tokens for job in self.paused if job.session)
        tokens = self._working_sets.tokens * own_share + paused_tokens
        to_keep_all = tokens / (ADMIT_SHARE * min(engine.cache_tokens for engine in homes))
        return min(to_keep_all, self._engines_to_serve_cold())

    def _homes(self) -> list[Engine]:
        """The engines whose caches spare the prefill of a later turn."""
        usable = self._candidates.usable
        if self._is_always_split():
            return usable["prefill"] or usable["decode"]
        return usable["decode"] or usable["prefill"]

    def _is_always_split(self) -> bool:
        return self._settings.disaggregate == "always"

    def _engines_to_serve_cold(self) -> float:
        return self._sessions.cold_engines / COLD_LOAD if self._sessions.return_share > RETURN_SHARE else 0

    def _was_admitted_elsewhere(self, session: Session) -> bool:
        """A turn follows a reply. So a session that has been away was just served, through another router."""
        return (session.pause_seconds or 0) > ABSENT_PAUSES * self._sessions.longest_pause_seconds

    def _engine_with_history(self, job: Job, session: Session, homes: list[Engine]) -> Engine | None:
        engine = self._working_sets.engine_of(session)
        if engine in homes:
            return engine
        match = self._prefixes.match(job)
        engine = max(homes, key=match.tokens_on)
        return engine if 2 * (job.tokens - match.tokens_on(engine)) < session.own_tokens else None

    def _best_home(self, job: Job, homes: list[Engine]) -> Engine:
        session = job.session
        assert session
        if self._candidates.has_other_routers:
            if not (job.home and job.home.usable):
                job.home = hashed_engine(job, self._prefixes.match(job), homes)
            if job.home:
                return job.home
        match = self._prefixes.match(job)
        return max(homes, key=lambda engine: self._working_sets.spare_tokens(session, engine) + match.tokens_on(engine))

    def _next_swap_at(self) -> float:
        """Swaps are evenly spaced, and just frequent enough for every turn to go within its bound."""
        engines = sum(map(len, self._candidates.usable.values())) * (1 - self._candidates.untracked_share)
        seconds = self._admitted_seconds / (SWAP_SHARE * engines)
        longest_wait_seconds = PATIENCE * self._settings.queue_timeout
        for position, job in enumerate(self.paused, 1):
            seconds = min(seconds, (job.waiting_since + longest_wait_seconds - self._admitted_at) / position)
        return self._admitted_at + seconds

    def _admit(self, job: Job, home: Engine, now: float) -> Job:
        assert job.session
        del self.paused[job]
        job.home = home
        job.session.admitted_at = now
        self._working_sets.add(job.session, home)
        self._admitted_at = now
        self._admitted_seconds = job.session.cold_seconds
        return job
