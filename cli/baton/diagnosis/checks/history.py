"""What the counters say of the traffic so far. They cover each process's whole life, so they only ever warn."""

from collections import Counter

from baton.diagnosis.findings import Check, Finding
from baton.diagnosis.snapshot import Snapshot
from baton_core.prometheus import series, total

_FREQUENT = 0.05
_FREQUENT_EXPIRY = 0.01
_ENOUGH_EVENTS = 5
_BROKEN_TRANSFERS = "If the transfer check passes now, look in the decode engines' logs for what failed."
# The other reasons are the router's own choice, or the kind of request.
_FIXES = {
    "transfer-failed": _BROKEN_TRANSFERS,
    "failing-pair": _BROKEN_TRANSFERS,
    "no-handoff": "Start the prefill engines with NixlConnector in --kv-transfer-config.",
    "no-prefill": "Find out why prefill engines were missing, or run more than one.",
    "no-decode": "Find out why decode engines were missing, or run more than one.",
}


def check_fallbacks(snapshot: Snapshot) -> list[Finding]:
    check = Check("fallbacks")
    reasons: Counter[str] = Counter()
    for page in snapshot.router_metrics.values():
        for labels, count in series(page, "baton_fallbacks_total"):
            reasons[labels.get("reason", "")] += round(count)
    handoffs = sum(total(page, "baton_handoffs_total") or 0 for page in snapshot.router_metrics.values())
    requests = reasons.total() + round(handoffs)
    faults = {reason: reasons[reason] for reason in _FIXES if reasons[reason]}
    if not requests:
        check.skip("", "the routers have had no request yet")
    elif sum(faults.values()) >= max(_ENOUGH_EVENTS, _FREQUENT * requests):
        for reason, count in faults.items():
            check.warn("", f"{count:,} of {requests:,} requests were served whole, for reason {reason}", _FIXES[reason])
    return check.conclude(f"{sum(faults.values()):,} of {requests:,} requests were served whole because of a fault")


def check_leases(snapshot: Snapshot) -> list[Finding]:
    check = Check("leases")
    expired = 0.0
    for engine in snapshot.engines:
        if not engine.ready:
            continue
        count = snapshot.metric(engine, "nixl_num_kv_expired_reqs_total")
        if count is None:
            check.skip(engine.name, "it gives no NIXL metrics")
            continue
        expired += count
        requests = snapshot.metric(engine, "request_success_total") or 0
        if count >= max(_ENOUGH_EVENTS, _FREQUENT_EXPIRY * requests):
            cause = (
                f"{count:,.0f} leases of {requests:,.0f} requests expired unclaimed, each holding KV room until then"
            )
            fix = (
                "Look for failing transfers, restarts of decode engines or routers, and clients that bypass the router."
            )
            check.warn(engine.name, cause, fix)
    return check.conclude(f"{expired:,.0f} expired unclaimed")
