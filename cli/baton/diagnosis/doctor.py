"""Runs the checks, from the installation to the bytes on the wire."""

from collections.abc import Callable

from baton.diagnosis.checks import engines, history, installation, machines
from baton.diagnosis.checks.side_channels import check_side_channels
from baton.diagnosis.checks.transfers import check_transfers
from baton.diagnosis.examination import examine
from baton.diagnosis.findings import Finding, not_checked
from baton.diagnosis.fleet import Caller, Fleet, NoRouterError, read_fleet
from baton.diagnosis.sites import ClusterSite, Site
from baton_operator.kinds import Object

_TRANSFER_CHECKS = ("transfer", "transfer speed")
_ENGINE_CHECKS = ("revisions", "/dev/shm", "layout", "fallbacks", "leases", "side channel", *_TRANSFER_CHECKS)


async def diagnose(site: Site, engine_key: str | None, on_progress: Callable[[str], None]) -> list[Finding]:
    findings: list[Finding] = []
    pool: Object = {}
    if isinstance(site, ClusterSite):
        on_progress("Checking the installation")
        findings += await installation.check_crd(site.cluster)
        if _has_failed(findings):
            return findings + not_checked(["operator", "RBAC", "pods", "engines", *_ENGINE_CHECKS], "there is no CRD")
        await site.refresh()
        findings += await installation.check_operator(site) + await installation.check_pods(site)
        pool = site.pool

    on_progress("Looking at the engines")
    caller = Caller(site)
    async with caller.http:
        try:
            fleet = await read_fleet(caller)
        except NoRouterError as error:
            if error.forbidden:
                return findings + not_checked(["engines", *_ENGINE_CHECKS], str(error))
            failure = Finding("router", "failed", str(error), "Start the router, or give the URL of its admin port.")
            return [*findings, failure, *not_checked(["engines", *_ENGINE_CHECKS], "no router answers")]
        asleep = any(each["reason"] == "ScaledToZero" for each in pool.get("status", {}).get("conditions", []))
        findings += engines.check_engines(fleet, asleep=asleep)
        if not any(engine.ready for engine in fleet.engines):
            return findings + not_checked(_ENGINE_CHECKS, "no engine is ready")
        wants_rdma = "rdma" in pool.get("spec", {}).get("engine", {})
        return findings + await _check_fleet(caller, fleet, engine_key, wants_rdma, on_progress)


def exit_status(findings: list[Finding]) -> int:
    """Zero must mean that the pool serves and that its KV caches move, so not knowing that has a status of its own."""
    unknown = any(each.outcome == "not checked" and each.check in ("engines", "transfer") for each in findings)
    return 1 if _has_failed(findings) else 3 if unknown else 0


def _has_failed(findings: list[Finding]) -> bool:
    return any(finding.outcome == "failed" for finding in findings)


async def _check_fleet(
    caller: Caller, fleet: Fleet, engine_key: str | None, wants_rdma: bool, on_progress: Callable[[str], None]
) -> list[Finding]:
    seen = await examine(caller, fleet, engine_key)
    findings = engines.check_revisions(seen) + machines.check_shared_memory(seen) + machines.check_experts(seen)
    if fleet.aggregated:
        return findings
    layout = engines.check_layout(seen)
    findings += layout + history.check_fallbacks(fleet) + history.check_leases(fleet)
    on_progress("Dialling the side channels")
    channels, blocked = await check_side_channels(seen)
    if _has_failed(layout):  # a bad handoff can kill a decode engine
        return findings + channels + not_checked(_TRANSFER_CHECKS, "the layouts do not fit")
    on_progress("Moving KV caches")
    return findings + channels + await check_transfers(seen, blocked, wants_rdma=wants_rdma, on_progress=on_progress)
