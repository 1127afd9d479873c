import pytest

from baton_core.vllm.metrics import Sample
from baton_router.scheduling.tpot_limit import TpotLimit


@pytest.mark.parametrize("true_over_predicted", [1.25, 1, 0.35])
def test_an_engine_is_filled_to_just_within_the_objective_however_wrong_the_prediction(true_over_predicted):
    limit, before = TpotLimit(), Sample(generated_tokens=0, token_gap_seconds=0)
    for _ in range(200):
        predicted = next(ms / 1000 for ms in range(1, 500) if limit.is_reached(ms / 1000, 0.1))
        tpot = predicted * true_over_predicted
        after = Sample(
            generated_tokens=before.generated_tokens + 50, token_gap_seconds=before.token_gap_seconds + 50 * tpot
        )
        limit.observe(before, after, 0.1)
        before = after

    assert 0.089 < tpot < 0.095
