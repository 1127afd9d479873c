import itertools

import numpy as np
import pytest

from baton_lab.profiling.least_squares import fit_costs


def residual(terms, times, costs):
    return np.sum((terms @ costs / times - 1) ** 2)


@pytest.mark.parametrize("seed", range(20))
def test_no_choice_of_costs_to_leave_out_fits_better(seed):
    rng = np.random.default_rng(seed)
    terms = rng.random((12, 4)) * [1, 1e3, 1e6, 1]
    times = abs(terms @ (rng.normal(size=4) / [1, 1e3, 1e6, 1])) + 0.1
    fits = []
    for used in itertools.product((0, 1), repeat=4):
        costs = np.linalg.lstsq(terms * used / times[:, None], np.ones(12), rcond=None)[0] * used
        if costs.min() >= 0:
            fits.append(residual(terms, times, costs))
    found = fit_costs(terms, times)

    assert found.min() >= 0
    assert residual(terms, times, found) == pytest.approx(min(fits))
