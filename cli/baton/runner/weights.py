"""Keeps a runner's engines on the weights that its pool should have, by the operator's own decisions.

The assignments reach the router in its settings file, so one that restarts still has them.
"""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from baton.runner.engine import directory
from baton.runner.health import router_report
from baton.runner.process import Process
from baton_core.pool.names import ROUTER, Role
from baton_core.pool.spec import PoolSpec
from baton_core.pool.weights import UNASSIGNED, Weights, WeightsStatus
from baton_core.vllm import launch
from baton_operator.apply.loader import Loader
from baton_operator.decide import weights
from baton_operator.decide.assignments import Engine
from baton_operator.events import Verdict
from baton_operator.observe.routers import RouterReport
from baton_operator.report.weights import FAILED, weights_loaded

_BUSY_SECONDS = 0.1
_AT_REST_SECONDS = 1.0


class Updater:
    """It runs on a thread of its own until `stopped` is set. `restart` gets an engine and the reason."""

    def __init__(
        self,
        spec: PoolSpec,
        engines: Sequence[Process],
        admin_url: str,
        router_settings: Path,
        stopped: threading.Event,
        restart: Callable[[Process, str], None],
        on_event: Callable[[str], None],
    ) -> None:
        self._wanted = (spec, 0)  # with its generation
        self._judged: tuple[int, Verdict] | None = None
        self._engines = {engine.name: engine for engine in engines}
        self._admin_url = admin_url
        self._router_settings = router_settings
        self._stopped = stopped
        self._restart = restart
        self._on_event = on_event
        self._assignments = dict.fromkeys(self._engines, UNASSIGNED)
        self._written: object = None
        self._status = WeightsStatus()
        self._loader = Loader()
        self._changed = threading.Event()
        self._write_assignments()

    @property
    def spec(self) -> PoolSpec:
        return self._wanted[0]

    @property
    def verdict(self) -> Verdict | None:
        """What the condition WeightsLoaded would say. None until the present spec has been looked at."""
        judged = self._judged
        return judged[1] if judged and judged[0] == self._wanted[1] else None

    @property
    def last_good(self) -> Weights | None:
        return self._status.last_good

    @property
    def has_ended(self) -> bool:
        """Whether the present spec's weights are loaded, or have failed."""
        return self.verdict is not None and _is_final(self.verdict)

    def change(self, spec: PoolSpec) -> None:
        self._wanted = (spec, self._wanted[1] + 1)
        self._changed.set()

    def start(self) -> None:
        threading.Thread(target=lambda: asyncio.run(self._run()), name="baton-weights", daemon=True).start()

    async def _run(self) -> None:
        while not self._stopped.is_set():
            self._changed.clear()
            spec, generation = self._wanted
            try:
                verdict = self._step(spec, generation, router_report(self._admin_url))
            except Exception as error:  # such as a full disk. Whoever waits is told, and the next step tries again.
                verdict = Verdict(False, FAILED, f"the weights cannot be managed: {error!r}")
            self._conclude(generation, verdict)
            await asyncio.sleep(_BUSY_SECONDS)
            if verdict.holds and not self._loader.loads:  # which would need this loop
                self._changed.wait(_AT_REST_SECONDS)

    def _step(self, spec: PoolSpec, generation: int, report: RouterReport | None) -> Verdict:
        own_path = launch.own_weights_path(spec, directory(spec.model.weights))
        target = weights.Target(spec.model.wanted_weights, generation, len(self._engines), own_path)
        engines = [self._observe(process, report) for process in self._engines.values()]
        update = weights.plan(spec, target, engines, self._status, time.time())

        self._status = update.status
        self._assignments |= update.assign
        self._write_assignments()
        for engine in update.load:
            self._loader.start(engine, own_path, spec.engine.startup_timeout)
        for engine in update.restart:
            self._restart(self._engines[engine.name], "cannot reload its weights")
        self._loader.keep_only(update.engines)
        return weights_loaded(spec, update, target.replicas)

    def _observe(self, process: Process, report: RouterReport | None) -> Engine:
        assignment = self._assignments[process.name]
        identity = f"{process.name}/{process.restarts}"
        return Engine(
            name=process.name,
            role=cast(Role, process.role),
            url=process.url,
            process=identity,
            restarts=process.restarts,
            is_up=process.ready,
            assignment=assignment,
            views={f"the {ROUTER}": [rank for rank in (report.engines if report else ()) if rank.url == process.url]},
            load=self._loader.loads.get((identity, assignment.serial)),
        )

    def _write_assignments(self) -> None:
        by_url = {
            self._engines[name].url: assignment.model_dump(mode="json", exclude_defaults=True)
            for name, assignment in self._assignments.items()
        }
        if by_url == self._written:
            return
        settings = json.loads(self._router_settings.read_text()) | {"assignments": by_url}
        whole = self._router_settings.with_suffix(".new")
        whole.write_text(json.dumps(settings, indent=2))
        whole.replace(self._router_settings)
        self._written = by_url

    def _conclude(self, generation: int, verdict: Verdict) -> None:
        is_news = not self._judged or self._judged[1] != verdict
        self._judged = (generation, verdict)
        if is_news and _is_final(verdict):
            self._on_event(verdict.message)


def _is_final(verdict: Verdict) -> bool:
    return verdict.holds or verdict.reason == FAILED
