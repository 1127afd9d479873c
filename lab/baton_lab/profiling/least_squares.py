"""Finds the costs that explain a set of times."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_NO_GAIN = 1e-10


def fit_costs(terms: Array, times: Array) -> Array:
    """Least relative squares with no cost below zero, by Lawson and Hanson's method.

    `terms` has a row for each time, which says how often it pays each cost.
    """
    relative = terms / times[:, None]
    scale = np.maximum(relative.max(axis=0), 1e-30)
    matrix = relative / scale
    costs = np.zeros(len(scale))
    for _ in range(10 * len(costs)):  # it needs about one round for each cost
        gains = np.where(costs > 0, 0, matrix.T @ (1 - matrix @ costs))
        if gains.max() < _NO_GAIN:
            break
        costs = _refit(matrix, costs, int(gains.argmax()))
    costs /= scale
    return costs


def _refit(matrix: Array, costs: Array, added: int) -> Array:
    """Moves towards the best fit with one more cost, and leaves out each cost that reaches zero on the way."""
    used = costs > 0
    used[added] = True
    while True:
        target = np.zeros(len(costs))
        target[used] = np.linalg.lstsq(matrix[:, used], np.ones(len(matrix)), rcond=None)[0]
        falling = np.flatnonzero(target < 0)
        if not falling.size:
            return target
        shares_of_the_way = costs[falling] / (costs[falling] - target[falling])
        costs = costs + shares_of_the_way.min() * (target - costs)
        used[falling[shares_of_the_way.argmin()]] = False
