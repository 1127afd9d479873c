import pytest

from baton_router.streams.rebuild.schemas import is_valid

COUNT = {"type": "object", "properties": {"pattern": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"maximum": 3}}}


def test_text_is_checked_against_its_schema():
    assert is_valid('{"pattern": 3}', COUNT)
    assert not is_valid('{"pattern": 4}', COUNT)
    assert not is_valid('{"pattern": 3} and so on', COUNT)
    assert not is_valid('"yesterday"', {"format": "date"})
    assert not is_valid("NaN", {"type": "number"})


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "^a"},
        {"additionalProperties": False, "patternProperties": {"^a": {}}},
        {"$ref": "other.json"},
        {"type": 7},
    ],
)
def test_what_cannot_be_checked_cheaply_is_not_shown_valid(schema):
    assert not is_valid('"a"', schema)


def test_a_check_that_would_take_for_ever_is_given_up():
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    levels = {str(level): draft | {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    assert not is_valid("1", {"$ref": "#/$defs/0", "$defs": levels | {"40": {}}})
