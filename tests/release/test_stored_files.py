"""The files in `stored/` were written by the last release. They must open whole, so never write them again."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from baton.main import main
from baton_core.documents import read_document
from baton_core.pool.spec import load_pools
from baton_lab.engine.server import SimulatedServer
from baton_lab.measurement import Results
from baton_lab.timing import load_profile
from tests.release.compatibility import lost_values


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


def baton(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_pools_keep_every_field_and_still_render():
    stored = list(YAML(typ="safe").load_all(Path("pools.yaml")))
    opened = [pool.model_dump(mode="json") for pool in load_pools("pools.yaml")]
    assert lost_values(stored, opened) == []
    assert "kind: StatefulSet" in baton("render", "pools.yaml").stdout


def test_a_profile_keeps_every_figure():
    assert lost_values(read_document("profile.yaml"), load_profile("profile.yaml").model_dump(mode="json")) == []


@pytest.mark.parametrize("path", ["bench-results.json", "sweep-results/results.json"])
def test_results_keep_every_figure(path):
    text = Path(path).read_text()
    assert lost_values(json.loads(text), Results.model_validate_json(text).model_dump(mode="json")) == []


def test_a_sweep_resumes_without_measuring_its_finished_point_again():
    [path] = Path("sweep-results/points").glob("*/point.json")
    stored = path.read_text()
    result = baton("sweep", "sweep.yaml", "--on", "simulator", "--profile", "profile.yaml", "--json")
    finished, resumed = json.loads(result.stdout)["points"]
    assert "Resuming: 1 of 2" in result.stderr
    assert path.read_text() == stored
    assert lost_values(json.loads(stored)["points"], [finished]) == []
    assert resumed["summary"]["requests"] == finished["summary"]["requests"]


async def test_a_batch_resumes_with_nothing_lost_or_done_again():
    output = Path("batch-output.jsonl")
    whole_lines, _, cut_line = output.read_text().rpartition("\n")
    assert cut_line
    async with SimulatedServer(None) as engine:
        result = await asyncio.to_thread(baton, "batch", "batch-input.jsonl", "-o", str(output), "--url", engine.url)
    assert "6 succeeded, 0 failed (3 from an earlier run)" in result.stderr
    assert len(engine.received) == 3
    assert output.read_text().startswith(whole_lines)
    assert custom_ids(output) == custom_ids(Path("batch-input.jsonl"))


def custom_ids(path):
    return sorted(str(json.loads(line)["custom_id"]) for line in path.read_text().splitlines())


def test_a_value_that_is_dropped_or_changed_is_noticed_and_a_new_one_is_not():
    stored = {"points": [{"gpus": 2, "rate": None}], "names": ["a", "b"]}
    opened = {"points": [{"gpus": 3}], "names": ["a"], "new": 1}
    assert sorted(lost_values(stored, opened)) == ["/names", "/points/0/gpus", "/points/0/rate"]
