import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from baton_core.errors import BatonError
from baton_lab.progress import Progress
from baton_lab.results import Record, Run
from baton_lab.sweep.deployer import TeardownError
from baton_lab.sweep.runner import Sweep

GRID = {"decode.replicas": [1, 2], "workload.concurrency": [1, 2]}


class ScriptedDeployer:
    """Pools are known by their number of decode engines."""

    where = fingerprint = "a test"
    gpus = 2

    def __init__(self, *, broken=None, failing=None, hanging=None, stuck=None):
        self.broken, self.failing, self.hanging, self.stuck = broken, failing, hanging, stuck
        self.events, self.hangs = [], asyncio.Event()

    def is_simulated(self, pool):
        return False

    @asynccontextmanager
    async def deploy(self, pool, logs, progress):
        self.size = pool.spec.decode.replicas
        if self.size == self.broken:
            raise BatonError("out of memory")
        self.events.append(f"up {self.size}")
        try:
            yield self
        finally:
            self.events.append(f"down {self.size}")
        if self.size == self.stuck:
            raise TeardownError("still there")

    async def play(self, requests, seed, progress):
        if self.size == self.hanging:
            self.hangs.set()
            await asyncio.Event().wait()
        return Run([Record(0, 5, 5, 0.1, 0.2, error="HTTP 500" if self.size == self.failing else None)])

    async def save_logs(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "engine.log").touch()


@pytest.fixture
def sweep(grid_of, tmp_path):
    async def sweep(deployer, grid=GRID, **fields):
        sweep = Sweep(grid_of(grid, **fields), deployer, tmp_path / "out")
        await sweep.run(Progress())
        return sweep.results

    return sweep


async def test_each_point_gets_a_folder_and_each_pool_one_deployment(sweep, tmp_path):
    results = await sweep(deployer := ScriptedDeployer(), rounds=3)
    assert deployer.events == ["up 1", "down 1", "up 2", "down 2"]
    assert len({point.folder for point in results.points}) == 4
    for point in results.points:
        assert len(point.rounds) == 3
        files = {path.name for path in (tmp_path / "out" / point.folder).rglob("*.*")}
        assert files == {"pool.yaml", "point.json", "requests.csv", "engine.log"}


async def test_it_goes_on_past_a_pool_that_does_not_start_and_retries_only_that(sweep):
    results = await sweep(ScriptedDeployer(broken=1))
    assert [point.error for point in results.points] == ["out of memory", "out of memory", None, None]
    results = await sweep(deployer := ScriptedDeployer())
    assert deployer.events == ["up 1", "down 1"]
    assert not any(point.error for point in results.points)


async def test_a_pool_that_failed_requests_is_not_used_for_the_next_point(sweep):
    results = await sweep(deployer := ScriptedDeployer(failing=1))
    assert deployer.events == ["up 1", "down 1"] * 2 + ["up 2", "down 2"]
    assert results.points[0].error == "no request succeeded: HTTP 500"


async def test_cancelling_tears_down_and_the_next_run_resumes(sweep, tmp_path):
    running = asyncio.create_task(sweep(deployer := ScriptedDeployer(hanging=2)))
    await deployer.hangs.wait()
    with pytest.raises(BatonError, match="another sweep is running"):
        await sweep(ScriptedDeployer())
    running.cancel()
    await asyncio.wait([running])
    assert deployer.events[-1] == "down 2"
    saved = json.loads((tmp_path / "out/results.json").read_text())
    assert (saved["complete"], len(saved["points"])) == (False, 2)

    results = await sweep(deployer := ScriptedDeployer())
    assert deployer.events == ["up 2", "down 2"]
    assert (results.complete, len(results.points)) == (True, 4)


async def test_only_points_whose_inputs_changed_are_measured_again(sweep, tmp_path):
    trace = tmp_path / "t.jsonl"
    trace.write_text('{"timestamp": 0, "input_length": 5, "output_length": 5}')
    await sweep(ScriptedDeployer(), workload={"trace": "t.jsonl"})
    wider = GRID | {"decode.replicas": [1, 2, 3], "prefill.tensorParallel": 1}
    await sweep(deployer := ScriptedDeployer(), wider, workload={"trace": "t.jsonl"})
    assert deployer.events == ["up 3", "down 3"]
    trace.write_text('{"timestamp": 0, "input_length": 6, "output_length": 5}')
    await sweep(deployer := ScriptedDeployer(), workload={"trace": "t.jsonl"})
    assert len(deployer.events) == 4


async def test_a_change_to_one_session_of_a_folder_is_measured_again(sweep, tmp_path):
    (tmp_path / "sessions").mkdir()
    deployments = []
    for tokens in (5, 5, 6):
        session = f'{{"block_size": 64, "requests": [{{"in": {tokens}, "out": 5}}]}}'
        (tmp_path / "sessions/a.json").write_text(session)
        deployer = ScriptedDeployer()
        await sweep(deployer, workload={"trace": "sessions"})
        deployments.append(len(deployer.events))
    assert deployments == [4, 0, 4]


async def test_it_stops_when_a_pool_cannot_be_removed(sweep):
    with pytest.raises(TeardownError):
        await sweep(deployer := ScriptedDeployer(stuck=1))
    assert deployer.events == ["up 1", "down 1"]
