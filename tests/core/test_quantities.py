import pytest

from baton_core.quantities import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("quantity", "size_bytes", "formatted"),
    [
        ("0", 0, "0"),
        ("1.5Gi", 3 * 2**29, "1536Mi"),
        ("1024Gi", 2**40, "1Ti"),
        ("1.1k", 1100, "1100"),
        ("1500m", 2, "2"),
    ],
)
def test_a_quantity_is_a_whole_number_of_bytes(quantity, size_bytes, formatted):
    assert parse_bytes(quantity) == size_bytes
    assert format_bytes(size_bytes) == formatted


def test_a_size_with_another_unit_is_refused():
    with pytest.raises(ValueError, match="64GB is not a size"):
        parse_bytes("64GB")
