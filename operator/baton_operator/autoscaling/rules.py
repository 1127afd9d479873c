"""The simple policies, which add or remove one engine at a time. Both count the router's queue as the engines' own."""

from statistics import fmean

from baton_core.pool.names import Role
from baton_core.vllm.metrics import Sample
from baton_operator.autoscaling.history import demand_of
from baton_operator.autoscaling.policy import Need, Situation


def queue_rule(situation: Situation, role: Role) -> Need:
    """Add an engine to a role that has a queue, and remove one from a role that has none."""
    queues = situation.periods[-1].queued
    waiting = queues[role] if situation.spec.disaggregated else sum(queues.values())
    return _step(situation, role, 1 if waiting else -1, f"{waiting:.0f} requests are waiting")


def thresholds_rule(situation: Situation, role: Role) -> Need:
    """Add an engine above the high mark. Remove one below the low mark, unless the rest would then pass the high."""
    marks, demand = situation.settings.thresholds, demand_of(situation.snapshot)
    ranks = [sample for engine in situation.snapshot.of(role, "ready") for sample in engine.samples]
    ready = len(situation.snapshot.of(role, "ready"))
    if not ranks:
        return _step(situation, role, 0, "no engine is ready")
    low: float
    high: float
    if role == "prefill":
        low, high = marks.prefill_low_tokens, marks.prefill_high_tokens
        loads = _spread(demand.prefill_waiting_tokens, ranks)
    else:
        low, high = marks.decode_low_usage, marks.decode_high_usage
        loads = [_kv_needed(rank, demand.decode_queued_tokens / len(ranks)) for rank in ranks]
    load = max(loads) if marks.load == "max" else fmean(loads)
    can_shrink = load < low and load * ready < high * (ready - 1)
    figure = f"{load:,.0f} prompt tokens waiting" if role == "prefill" else f"{load:.0%} of its KV cache needed"
    engine = "busiest" if marks.load == "max" else "average"
    return _step(situation, role, 1 if load >= high else -1 if can_shrink else 0, f"the {engine} engine has {figure}")


def _spread(tokens: float, ranks: list[Sample]) -> list[float]:
    """Engines count requests, not tokens, so the routers' tokens are shared out by those counts."""
    requests = [1 + (rank.waiting or 0) for rank in ranks]
    return [tokens * count / sum(requests) for count in requests]


def _kv_needed(rank: Sample, queued_tokens: float) -> float:
    """The share of a rank's KV cache that its running and waiting requests need."""
    usage = rank.kv_usage or 0
    waiting = usage * (rank.waiting or 0) / max(rank.running or 0, 1)
    return usage + waiting + (queued_tokens / rank.kv_capacity_tokens if rank.kv_capacity_tokens else 0)


def _step(situation: Situation, role: Role, change: int, reason: str) -> Need:
    replicas, ready = situation.replicas[role], len(situation.snapshot.of(role, "ready"))
    # An engine that is still starting is the answer to this shortage already.
    wanted = max(replicas, ready + 1) if change > 0 else replicas + change
    return Need(wanted, wanted, reason)
