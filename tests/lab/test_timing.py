import pytest

from baton_core.documents import parse
from baton_core.errors import InputError
from baton_lab.timing import StepTime, load_profile

CURVED = StepTime(base_ms=5, prefill_pair_ms=1e-6, decode_context_ms=1e-5, batch_ms=(0, 2, 3, 5))


@pytest.mark.parametrize(("tokens", "ms"), [(0, 0), (1, 0), (2, 2), (3, 2.5), (8, 5), (108, 55)])
def test_the_batch_curve_joins_its_points_and_goes_on(tokens, ms):
    assert 1000 * CURVED.seconds(decoding=tokens) == pytest.approx(5 + ms)


def test_a_mixed_step_pays_the_curve_once():
    assert CURVED.seconds(prefill_tokens=2, decoding=2) == CURVED.seconds(decoding=4)


def test_a_curve_that_falls_is_refused():
    with pytest.raises(InputError, match="batchMs: a larger step cannot be faster"):
        parse(StepTime, {"baseMs": 1, "batchMs": [0, 2, 1]}, "profile.yaml")


@pytest.mark.parametrize("step", [CURVED, load_profile().step])
def test_heavier_tokens_make_a_smaller_step_as_long_and_slowing_makes_any_longer(step):
    assert step.with_heavier_tokens(4).seconds(1, 50, 1, 900) == pytest.approx(step.seconds(4, 200, 4, 3600))
    assert step.slowed(3).seconds(1, 50, 2, 900) == pytest.approx(3 * step.seconds(1, 50, 2, 900))
