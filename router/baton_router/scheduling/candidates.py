"""Which engines may take a job, under any policy."""

from baton_core.pool.names import Role
from baton_router.scheduling.ledger import Engine, Job

# Why a job is served whole, besides the reason that the job itself may bring.
DISABLED = "disabled"
NO_PREFILL = "no-prefill"
NO_DECODE = "no-decode"
FAILING_PAIR = "failing-pair"
SHORT = "short"
LENT = "lent"


class Candidates:
    def __init__(self) -> None:
        self.engines: list[Engine] = []
        self.usable: dict[Role, list[Engine]] = {"prefill": [], "decode": []}
        self.local: list[Engine] = []
        self.foreign_share = 0.0  # of the requests on the engines, those that came through other routers
        self._prefill_by_revision: dict[str, list[Engine]] = {}
        self._revisions: set[str] = set()
        self._failing_until: dict[tuple[Engine, Engine], float] = {}

    def regroup(self) -> None:
        """To be called after any change to `engines` or to which of them are usable."""
        self.usable = {role: [e for e in self.engines if e.usable and e.role == role] for role in self.usable}
        self.local = [engine for engine in self.usable["decode"] if engine.local]
        self._prefill_by_revision = {}
        for engine in self.usable["prefill"]:
            self._prefill_by_revision.setdefault(engine.revision, []).append(engine)
        self._revisions = {engine.revision for engine in self.engines if engine.usable}

    def can_serve(self, revision: str | None = None) -> bool:
        """Whether any engine takes new work, or any of one revision."""
        return bool(self._revisions) if revision is None else revision in self._revisions

    def can_resume_on(self, revision: str) -> bool:
        """Whether a reply should stay with its revision: it has an engine, or no other has."""
        return self.can_serve(revision) or not self.can_serve()

    @property
    def is_shared(self) -> bool:
        """Whether other routers use the engines. A few unknown requests may be ours, caught as they ended."""
        return self.foreign_share > 0.1

    def avoid_pair(self, source: Engine, target: Engine, until: float) -> None:
        self._failing_until[source, target] = until

    def expire(self, now: float, sample_seconds: float) -> None:
        unseen = own = 0.0
        for engine in self.engines:
            engine.expire(now, sample_seconds)
            unseen, own = unseen + engine.unseen_requests, own + len(engine.jobs)
        self.foreign_share = unseen / (unseen + own + 1)
        if self._failing_until:
            self._failing_until = {pair: until for pair, until in self._failing_until.items() if until > now}

    def decoders(self, job: Job) -> list[Engine]:
        """The engines that may generate the reply. They are of one role: prefill only if no decode engine will do."""
        decode, prefill = self.usable["decode"], self.usable["prefill"]
        if job.revision is not None:
            decode, prefill = ([e for e in role if e.revision == job.revision] for role in (decode, prefill))
        if job.avoid:
            for role in (decode, prefill):
                if others := [engine for engine in role if engine not in job.avoid]:
                    return others
        return decode or prefill

    def prefillers(self, job: Job, decode: Engine) -> list[Engine]:
        """The prefill engines from which `decode` may pull this job."""
        engines = self._prefill_by_revision.get(decode.revision, [])
        if job.avoid or self._failing_until:
            engines = [e for e in engines if e not in job.avoid and (e, decode) not in self._failing_until]
        return [job.prefill_hint] if job.prefill_hint and job.prefill_hint in engines else engines

    def receivers(self, source: Engine) -> list[Engine]:
        """The decode engines that may pull a running request from `source`."""
        return [
            engine
            for engine in self.usable["decode"]
            if engine is not source
            and engine.revision == source.revision
            and (source, engine) not in self._failing_until
        ]

    def why_whole(self, job: Job, decode: Engine, disaggregate: str) -> str | None:
        """Why `decode` would have to serve the job whole, or None if it can be split."""
        if disaggregate == "never":
            return DISABLED
        if job.whole:
            return job.whole
        if decode.role == "prefill":
            return NO_DECODE
        if self.prefillers(job, decode):
            return None
        failing = any(target is decode for _, target in self._failing_until)
        return FAILING_PAIR if failing else NO_PREFILL
