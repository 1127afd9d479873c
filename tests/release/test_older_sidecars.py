"""A sidecar keeps its image when Baton is upgraded, and goes on reading what the operator writes."""

import json
from pathlib import Path

from baton_core.documents import read_document
from baton_core.pool.routing import LATER_SETTINGS, RouterSettings
from baton_router.config import load_config
from tests.operator.manifests.test_manifests import objects

PINNED = json.loads((Path(__file__).parent / "pinned/router_settings.json").read_text())


def test_every_setting_is_released_or_goes_in_the_second_file():
    names = {field.alias for field in RouterSettings.model_fields.values()}
    assert {name for name in names if f"settings/{name}" not in PINNED} <= LATER_SETTINGS


def test_a_released_router_knows_all_of_its_file_and_this_one_reads_both(tmp_path):
    rendered = objects(model={"name": "m", "aliases": ["default"]}, engine={"args": ["--tool-call-parser=hermes"]})
    for name, text in rendered["ConfigMap/p-router"]["data"].items():
        (tmp_path / name).write_text(text)
    assert read_document(tmp_path / "router.yaml") == {"parsers": True, "pool": "p"}
    with (tmp_path / "router.yaml.later").open("a") as later:
        later.write("\nfromTheNextRelease: true\n")
    settings = load_config(tmp_path / "router.yaml", {}).settings
    assert (settings.tool_call_parser, settings.aliases) == ("hermes", {"default": "m"})
