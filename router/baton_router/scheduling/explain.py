"""The body of the admin port's `/explain`. Its keys are public."""

from typing import Any

from baton_router.scheduling.job import Job, Placement
from baton_router.scheduling.ledger import Engine
from baton_router.scheduling.policies.policy import Figures
from baton_router.scheduling.prefixes import PrefixMatch


def describe_decision(job: Job, placement: Placement | None, policy: str, queued: int) -> dict[str, Any]:
    return {
        "policy": policy,
        "prompt_tokens": job.tokens,
        "queued": queued,
        "prefill": placement.prefill.name if placement and placement.prefill else None,
        "decode": placement.decode.name if placement else None,
        "reason": placement.reason if placement else None,
    }


def describe_candidate(engine: Engine, match: PrefixMatch, figures: Figures) -> dict[str, Any]:
    return {
        "name": engine.name,
        "role": engine.role,
        "in_flight": engine.in_flight,
        "kv_tokens": round(engine.kv_tokens),
        "cached_tokens": match.tokens_on(engine),
        **figures,
    }
