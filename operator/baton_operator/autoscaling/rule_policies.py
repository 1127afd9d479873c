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
    waiting += _paused_sessions(situation, role)
    return _step(situation, role, 1 if waiting else -1, f"{waiting:.0f} requests are waiting")


def thresholds_rule(situation: Situation, role: Role) -> Need:
    """Add an engine above the high threshold. Remove one below the low, unless the rest would then pass the high."""
    thresholds = situation.settings.thresholds
    demand = demand_of(situation.snapshot)
    ranks = [sample for engine in situation.snapshot.of(role, "ready") for sample in engine.samples]
    ready = len(situation.snapshot.of(role, "ready"))
    if not ranks:
        return _step(situation, role, 0, "no engine is ready")
    paused = _paused_sessions(situation, role)
    if paused:
        return _step(situation, role, 1, f"{paused:.0f} sessions are paused")
    low: float
    high: float
    if role == "prefill":
        low = thresholds.prefill_low_tokens
        high = thresholds.prefill_high_tokens
        loads = _spread(demand.prefill_waiting_tokens, ranks)
    else:
        low = thresholds.decode_low_usage
        high = thresholds.decode_high_usage
        loads = [_kv_needed(rank, demand.decode_queued_tokens / len(ranks)) for rank in ranks]
    load = max(loads) if thresholds.load == "max" else fmean(loads)
    can_shrink = load < low and load * ready < high * (ready - 1)
    figure = f"{load:,.0f} prompt tokens waiting" if role == "prefill" else f"{load:.0%} of its KV cache needed"
    engine = "busiest" if thresholds.load == "max" else "average"
    reason = f"the {engine} engine has {figure}"
    if load >= high:
        return _step(situation, role, 1, reason)
    return _step(situation, role, -1 if can_shrink else 0, reason)


def _paused_sessions(situation: Situation, role: Role) -> float:
    """Pausing keeps the queues short and the KV cache from filling, so the rules would otherwise shrink the pool."""
    return demand_of(situation.snapshot).paused_sessions if role == situation.spec.history_role else 0


def _spread(tokens: float, ranks: list[Sample]) -> list[float]:
    """Engines count requests, not tokens, so the routers' tokens are shared out by those counts."""
    requests = [1 + (rank.waiting or 0) for rank in ranks]
    return [tokens * count / sum(requests) for count in requests]


def _kv_needed(rank: Sample, queued_tokens: float) -> float:
    """The share of a rank's KV cache that its running and waiting requests need."""
    usage = rank.kv_usage or 0
    waiting = usage * (rank.waiting or 0) / max(rank.running or 0, 1)
    queued = queued_tokens / rank.kv_capacity_tokens if rank.kv_capacity_tokens else 0
    return usage + waiting + queued


def _step(situation: Situation, role: Role, change: int, reason: str) -> Need:
    replicas = situation.replicas[role]
    ready = len(situation.snapshot.of(role, "ready"))
    # An engine that is still starting is the answer to this shortage already.
    wanted = max(replicas, ready + 1) if change > 0 else replicas + change
    return Need(wanted, wanted, reason)
