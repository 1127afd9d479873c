"""Whatever was public at the last release still is. Additions pass."""

import pytest

from tests.release.compatibility import breaking_changes, pinned
from tests.release.interfaces import INTERFACES


@pytest.mark.parametrize("describe", INTERFACES, ids=lambda describe: describe.__name__)
def test_nothing_that_was_released_has_gone_or_changed(describe):
    assert breaking_changes(pinned(describe.__name__), describe()) == []


@pytest.mark.parametrize(
    ("interface", "path", "facts", "complaint"),
    [
        ("crd", "v1alpha1/spec/model/revision", None, "is gone"),
        ("crd", "v1alpha1/spec/model/revision", {"types": ["integer"]}, "types were"),
        ("crd", "v1alpha1/spec/model/revision", {"choices": ["main"]}, "newly limited"),
        ("crd", "v1alpha1/spec/model/revision", {"required": True}, "newly required"),
        ("crd", "v1alpha1/spec/model/owner", {"required": True}, "newly required"),
        ("crd", "v1alpha1/spec/topology", {"choices": ["Disaggregated"]}, "choices were"),
        ("chart_values", "values/crd/install", {"default": False}, "default was True"),
        ("router_settings", "BATON_SCRAPE_INTERVAL", None, "is gone"),
        ("commands", "batch/-o", None, "is gone"),
        ("commands", "operator/--image", {"variable": "IMAGE"}, "variable was"),
        ("python_api", "Pool/generate/prompts", {"position": 1}, "position was 0"),
        ("python_api", "Output/text", {"callable": True}, "callable was False"),
        ("router", "POST /generate", {"status": 404}, "status was 200"),
        ("router", "a stream: x-baton-prefill", None, "is gone"),
        ("router", "baton_requests_total/outcome", None, "is gone"),
    ],
)
def test_a_breaking_change_is_noticed(interface, path, facts, complaint):
    changed = pinned(interface)
    before = changed.pop(path, {})
    if facts is not None:
        changed[path] = before | facts
    [change] = breaking_changes(pinned(interface), changed)
    assert change.startswith(path)
    assert complaint in change


def test_additions_and_looser_rules_pass():
    grown = pinned("crd")
    grown["v1alpha1/spec/owner"] = {"types": ["object"]}
    grown["v1alpha1/spec/owner/name"] = {"types": ["string"], "required": True}
    grown["v1alpha1/spec/topology"]["choices"].append("Other")
    del grown["v1alpha1/spec/model/name"]["required"]
    assert breaking_changes(pinned("crd"), grown) == []
