"""Runs the checks, from the installation to the bytes on the wire."""

from collections.abc import Callable

from baton.diagnosis.access import ClusterAccess, PoolAccess, SlurmAccess
from baton.diagnosis.checks import engines, history, installation, machines, service
from baton.diagnosis.checks.bandwidth import check_bandwidth
from baton.diagnosis.checks.side_channels import check_side_channels
from baton.diagnosis.checks.transfers import check_transfers
from baton.diagnosis.client import PoolClient
from baton.diagnosis.facts import gather_facts
from baton.diagnosis.findings import Finding, not_checked
from baton.diagnosis.snapshot import NoRouterError, Snapshot, take_snapshot
from baton_operator.kinds import Object

_TRANSFER_CHECKS = ("transfer", "transfer speed")
_HANDOFF_CHECKS = ("layout", "fallbacks", "leases", "side channel", *_TRANSFER_CHECKS)
_ENGINE_CHECKS = ("revisions", "version", "/dev/shm", *_HANDOFF_CHECKS, "request")


async def diagnose(
    access: PoolAccess, client_key: str | None, engine_key: str | None, on_progress: Callable[[str], None]
) -> list[Finding]:
    findings: list[Finding] = []
    pool: Object = {}
    if isinstance(access, ClusterAccess):
        on_progress("Checking the installation")
        findings += await installation.check_crd(access.cluster)
        if _has_failed(findings):
            return findings + not_checked(["operator", "RBAC", "pods", "engines", *_ENGINE_CHECKS], "there is no CRD")
        await access.refresh()
        findings += await installation.check_operator(access) + await installation.check_pods(access)
        pool = access.pool

    on_progress("Looking at the engines")
    client = PoolClient(access)
    async with client.http:
        try:
            snapshot = await take_snapshot(client)
        except NoRouterError as error:
            if error.forbidden:
                return findings + not_checked(["engines", *_ENGINE_CHECKS], str(error))
            failure = Finding("router", "failed", str(error), "Start the router, or give the URL of its admin port.")
            return [*findings, failure, *not_checked(["engines", *_ENGINE_CHECKS], "no router answers")]
        findings += service.check_routers(snapshot) + engines.check_engines(snapshot)
        if not any(engine.ready for engine in snapshot.engines):
            return findings + not_checked(_ENGINE_CHECKS, "no engine is ready")
        if isinstance(access, SlurmAccess):
            await access.find_engines(engine.url for engine in snapshot.engines if engine.ready)
        wants_rdma = "rdma" in pool.get("spec", {}).get("engine", {})
        findings += await _check_ready_engines(client, snapshot, engine_key, wants_rdma, on_progress)
    # The router would try a handoff that is known to fail, at the cost of an engine or of a lease.
    if _has_failed([finding for finding in findings if finding.check in ("layout", "side channel")]):
        return findings + not_checked(["request"], "a handoff cannot work")
    on_progress("Sending a request")
    return findings + await service.check_request(access, snapshot, client_key)


def exit_status(findings: list[Finding]) -> int:
    """Zero must mean that the pool serves and that its KV caches move, so not knowing that has a status of its own."""
    if _has_failed(findings):
        return 1
    unchecked = {finding.check for finding in findings if finding.outcome == "not checked"}
    return 3 if unchecked & {"engines", "transfer"} else 0


def _has_failed(findings: list[Finding]) -> bool:
    return any(finding.outcome == "failed" for finding in findings)


async def _check_ready_engines(
    client: PoolClient, snapshot: Snapshot, engine_key: str | None, wants_rdma: bool, on_progress: Callable[[str], None]
) -> list[Finding]:
    facts = await gather_facts(client, snapshot, engine_key)
    findings = engines.check_revisions(facts) + engines.check_versions(facts)
    findings += machines.check_shared_memory(facts) + machines.check_experts(facts)
    if snapshot.aggregated:
        return findings
    layout = engines.check_layout(facts)
    findings += layout + history.check_fallbacks(snapshot) + history.check_leases(snapshot)
    on_progress("Dialling the side channels")
    channels, blocked = await check_side_channels(facts)
    if _has_failed(layout):  # a bad handoff can kill a decode engine
        return findings + channels + not_checked(_TRANSFER_CHECKS, "the layouts do not fit")
    on_progress("Moving KV caches")
    transfers, working = await check_transfers(facts, blocked, on_progress)
    speeds = await check_bandwidth(facts, working, wants_rdma=wants_rdma, on_progress=on_progress)
    return findings + channels + transfers + speeds
