import pytest

from baton_core.documents import parse
from baton_core.errors import InputError
from baton_core.pool.kubernetes import Resources


@pytest.mark.parametrize(("value", "words"), [(0.5, 'in quotes: write "0.5"'), ("16GB", "not a Kubernetes quantity")])
def test_a_refused_quantity_says_how_to_write_it(value, words):
    with pytest.raises(InputError, match=words):
        parse(Resources, {"requests": {"cpu": value}}, "pool")
