import pytest

from baton_core.errors import InputError
from baton_core.keys import parse_keys, read_keys


def test_blank_lines_comments_and_surrounding_space_are_skipped():
    assert parse_keys(b"# the team's\r\n  first \r\n\r\nsecond", "keys") == ["first", "second"]


def test_an_empty_file_has_no_keys():
    assert parse_keys(b"", "keys") == []


def test_a_byte_order_mark_is_not_part_of_the_first_key():
    assert parse_keys("first\n".encode("utf-8-sig"), "keys") == ["first"]


@pytest.mark.parametrize("key", ["hunter 2", "hunter\t2", "hunter\u00e9", "hunter\x7f"])
def test_a_bad_key_is_refused_by_its_line_and_never_quoted(key):
    with pytest.raises(InputError, match="keys, line 3: give one key to a line") as refusal:
        parse_keys(f"good\n\n{key}\n".encode(), "keys")
    assert "hunter" not in str(refusal.value)


def test_content_that_is_not_text_is_refused():
    with pytest.raises(InputError, match="keys is not UTF-8 text"):
        parse_keys(b"key\x80\n", "keys")


def test_keys_are_read_from_a_file_as_bytes(tmp_path):
    (tmp_path / "keys").write_text("first\nsecond\n")
    assert read_keys(tmp_path / "keys", "apiKeysFile") == [b"first", b"second"]


def test_a_missing_file_is_blamed_on_the_setting_that_names_it(tmp_path):
    with pytest.raises(InputError, match=r"apiKeysFile: cannot read .*absent: No such file"):
        read_keys(tmp_path / "absent", "apiKeysFile")
