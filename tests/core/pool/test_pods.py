import pytest

from baton_core.pool.pods import is_drained, is_paused


@pytest.mark.parametrize(("value", "expected"), [("true", True), ("True", True), ("false", False), ("", False)])
def test_an_annotation_is_set_by_true_in_any_case(value, expected):
    assert is_paused({"metadata": {"annotations": {"baton.dev/paused": value}}}) is expected
    assert is_drained({"metadata": {"annotations": {"baton.dev/drain": value}}}) is expected


def test_an_object_without_annotations_is_neither_paused_nor_drained():
    assert not is_paused({"metadata": {}})
    assert not is_drained({"metadata": {}})
