"""The live sessions that each engine's cache is meant to keep."""

from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.sessions import Session

# Shares of an engine's cache. The rest is for system prompts, short requests, and what ended sessions have left.
ADMIT_SHARE = 0.75  # up to which a session is admitted. Those that are in then have room to grow.
KEEP_SHARE = 0.9  # above which one must leave


class WorkingSets:
    def __init__(self) -> None:
        self._engines: dict[Session, Engine] = {}
        self._sessions: dict[Engine, dict[Session, None]] = {}

    @property
    def tokens(self) -> int:
        return sum(session.own_tokens for session in self._engines)

    def engine_of(self, session: Session) -> Engine | None:
        return self._engines.get(session)

    def add(self, session: Session, engine: Engine) -> None:
        self.remove(session)
        self._engines[session] = engine
        self._sessions.setdefault(engine, {})[session] = None

    def remove(self, session: Session) -> None:
        engine = self._engines.pop(session, None)
        if engine is None:
            return
        del self._sessions[engine][session]
        if not self._sessions[engine]:
            del self._sessions[engine]

    def spare_tokens(self, session: Session, engine: Engine) -> float:
        """The room that admitting a session would leave. Sessions of a lower priority make way for it."""
        others = self._sessions.get(engine, ())
        taken_tokens = sum(other.own_tokens for other in others if other.priority <= session.priority)
        limit_tokens = ADMIT_SHARE * engine.cache_tokens
        return limit_tokens - taken_tokens - min(session.own_tokens, limit_tokens)

    def may_stay(self, session: Session, engine: Engine) -> bool:
        """Those that have stayed longest leave first.

        Only sessions that outrank this one are counted. They are all running, so every router sees them, and routers
        agree on who leaves although none knows whom the others have paused.
        """
        ahead_tokens = sum(other.own_tokens for other in self._sessions.get(engine, ()) if _outranks(other, session))
        return not ahead_tokens or ahead_tokens + session.own_tokens <= KEEP_SHARE * engine.cache_tokens


def _outranks(session: Session, other: Session) -> bool:
    if session.priority != other.priority:
        return session.priority < other.priority
    return session.admitted_at > other.admitted_at
