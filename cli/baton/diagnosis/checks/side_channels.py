"""Whether each rank's NIXL side channel can be reached from the engines that would pull from it.

An engine answers /health whatever the state of its side channel, so nothing else notices this until a transfer fails.
"""

import httpx

from baton.diagnosis.concurrency import gather_by_key
from baton.diagnosis.facts import EngineFacts
from baton.diagnosis.findings import Check, Finding
from baton.diagnosis.snapshot import EngineStatus
from baton_core.addresses import is_loopback

UNREACHABLE_FIX = (
    "Let engines reach each other on every TCP port (NetworkPolicy, firewall, service mesh), and check "
    "VLLM_NIXL_SIDE_CHANNEL_HOST. If nothing listens there, restart the engine."
)


def unreachable(host: str, port: int, cause: str) -> str:
    return f"answers /health, but its side channel at {host}:{port} is unreachable ({cause})"


async def check_side_channels(facts: EngineFacts) -> tuple[list[Finding], set[tuple[str, str]]]:
    """Also returns the ways that are blocked, as the name of a rank and the server that cannot reach it."""
    check = Check("side channel")
    addresses = _addresses(facts, check)
    channels = list(addresses)

    async def dial_from(origin: EngineStatus) -> list[str]:
        return await facts.dial(origin, [addresses[engine] for engine in channels])

    # Only decode engines pull, from prefill engines and, for migration, from each other.
    origins = facts.servers("decode") or facts.servers()[:1]
    dialled, undialled = await gather_by_key(origins if channels else [], dial_from)
    for origin, reason in undialled.items():
        check.skip(origin.name, reason)
    blocked = set()
    for origin, causes in dialled.items():
        for index, (engine, cause) in enumerate(zip(channels, causes, strict=True)):
            if cause:
                blocked.add((engine.name, origin.url))
                everywhere = all(others[index] for others in dialled.values())
                where = "" if everywhere else f" from {origin.name}"
                check.fail(engine.name, unreachable(*addresses[engine], cause + where), UNREACHABLE_FIX)
    return check.conclude(f"all {len(channels)} ranks answer, from every decode engine"), blocked


def _addresses(facts: EngineFacts, check: Check) -> dict[EngineStatus, tuple[str, int]]:
    addresses = {}
    for engine in facts.ready():
        if facts.snapshot.lacks_connector(engine):
            check.fail(engine.name, "runs without NixlConnector", "Start it with --kv-transfer-config.")
            continue
        hosts = facts.hosts.get(engine.url)
        if not hosts:
            check.skip(engine.name, facts.probe_errors[engine.url])
            continue
        ranks = max(hosts[0].data_parallel, engine.rank + 1)
        host = hosts[engine.rank * len(hosts) // ranks]
        address = host.side_channel_host
        engine_is_remote = not is_loopback(httpx.URL(engine.url).host)
        address_is_local = is_loopback(address) or address in ("0.0.0.0", "::")
        if engine_is_remote and address_is_local:
            cause = f"advertises {address} as its side channel, so the engine that pulls would dial itself"
            check.fail(engine.name, cause, "Set VLLM_NIXL_SIDE_CHANNEL_HOST to the engine's own address.")
        else:
            addresses[engine] = address, host.side_channel_port + engine.rank
    return addresses
