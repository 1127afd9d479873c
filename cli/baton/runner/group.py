"""Runs several pools side by side, each on GPUs of its own, and joins those that share an endpoint."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from baton.runner import Runner, layout
from baton.runner.health import pools_known
from baton.runner.machine import Ports, require_free
from baton.runner.site import Site
from baton_core.errors import BatonError, InputError
from baton_core.pool.endpoint import Peer, SharedEndpoint
from baton_core.pool.spec import InferencePool

_MEETING_SECONDS = 30.0
_POLL_SECONDS = 0.1


class Group:
    """An address is an endpoint, or a pool that has none. They take `port` and those after it, or with 0 any."""

    def __init__(
        self,
        pools: Sequence[InferencePool],
        *,
        port: int,
        site: Site,
        simulate: bool,
        log_dir: Path | None,
        on_event: Callable[[str], None],
    ) -> None:
        self.addresses = _by_address(pools)
        self.endpoint_urls: dict[str, str] = {}
        self.runners: dict[str, Runner] = {}
        fixed_ports = range(port, port + len(self.addresses)) if port else range(0)
        self._ports = Ports(avoid=fixed_ports)
        placements: dict[str, dict[str, Any]] = {}
        for index, (name, members) in enumerate(self.addresses.items()):
            placements |= self._place(name, members, fixed_ports[index] if port else None)

        is_alone = len(pools) == 1
        for pool in pools:
            name = pool.metadata.name
            self.runners[name] = Runner(
                pool,
                site=site,
                simulate=simulate,
                log_dir=log_dir if is_alone or not log_dir else log_dir / name,
                on_event=on_event if is_alone else partial(_tell, on_event, name),
                **placements[name],
            )

    def start(self) -> None:
        """Returns once every pool serves at its address. If one fails, nothing is left running."""
        with ThreadPoolExecutor(len(self.runners)) as threads:
            try:
                for name, runner in self.runners.items():  # in order, and before any engine starts
                    with self._naming(name):
                        runner.plan()
                starts = {threads.submit(runner.start): name for name, runner in self.runners.items()}
                for start in as_completed(starts):
                    with self._naming(starts[start]):
                        start.result()
                self._wait_for_endpoints()
            except BaseException:
                self.stop()
                raise

    def serve(self) -> NoReturn:
        """Waits for an interrupt, or raises once there is nothing left to serve with."""
        while True:
            time.sleep(_POLL_SECONDS)
            causes = [runner.why_lost or "" for runner in self.runners.values()]
            if all(causes):
                raise BatonError(f"no engine is left: {'; '.join(dict.fromkeys(causes))}")

    def drain(self) -> None:
        """Returns once the requests under way have finished, or have had their pool's `drainTimeout`."""
        for runner in self.runners.values():
            runner.begin_drain()
        while any(runner.is_draining for runner in self.runners.values()):
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        for runner in self.runners.values():
            runner.stop()
        self._ports.release()

    @contextmanager
    def _naming(self, pool: str) -> Iterator[None]:
        """Among several pools, an error says which one it is about."""
        try:
            yield
        except BatonError as error:
            if len(self.runners) == 1:
                raise
            raise BatonError(f"pool {pool}: {error}") from None

    def _place(self, name: str, pools: list[InferencePool], port: int | None) -> dict[str, dict[str, Any]]:
        """The ports of each pool at one address. With no Service here, the first pool's router takes the clients."""
        if not pools[0].spec.endpoint:
            return {name: {"port": port}}
        if port:
            require_free(port)
        port = port or self._ports.take()
        self.endpoint_urls[name], _ = layout.router_urls(port, 0)
        placements: dict[str, dict[str, Any]] = {}
        peers = []
        for pool in pools:
            own_port = self._ports.take()
            admin_port = self._ports.take()
            url, admin_url = layout.router_urls(own_port, admin_port)
            peers.append(Peer(pool=pool.metadata.name, url=url, admin_url=admin_url))
            placements[pool.metadata.name] = {"port": own_port, "admin_port": admin_port}
        for pool in pools:
            assert pool.spec.endpoint
            placements[pool.metadata.name]["shared"] = SharedEndpoint(
                **pool.spec.endpoint.model_dump(),
                pool=pool.metadata.name,
                port=port if pool is pools[0] else self._ports.take(),
                peers=tuple(peers),
            )
        return placements

    def _wait_for_endpoints(self) -> None:
        deadline = time.monotonic() + _MEETING_SECONDS
        for endpoint in self.endpoint_urls:
            names = [pool.metadata.name for pool in self.addresses[endpoint]]
            while pools_known(self.runners[names[0]].admin_url) != set(names):
                if time.monotonic() > deadline:
                    raise BatonError(f"the routers of the endpoint {endpoint} do not reach each other")
                time.sleep(_POLL_SECONDS)


def _by_address(pools: Sequence[InferencePool]) -> dict[str, list[InferencePool]]:
    names = [pool.metadata.name for pool in pools]
    addresses: dict[str, list[InferencePool]] = {}
    for pool in pools:
        name = pool.metadata.name
        endpoint = pool.spec.endpoint
        if names.count(name) > 1:
            raise InputError(f"metadata.name: two pools are named {name}")
        if endpoint and endpoint.name in names:
            raise InputError(f"pool {name}: spec.endpoint.name: {endpoint.name} is the name of a pool")
        addresses.setdefault(endpoint.name if endpoint else name, []).append(pool)
    return addresses


def _tell(on_event: Callable[[str], None], pool: str, event: str) -> None:
    on_event(f"{pool}: {event}")
