import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.calibration.mixed.knapsack import ItemClass, solve_knapsack

SEEDS, FRACTIONS = st.integers(0, 2**32), st.floats(0, 1.1)


def make_problem(seed, fraction, item_counts, option_count, max_size):
    """Returns random classes, and the capacity at ``fraction`` of the range of total sizes."""
    rng, classes = np.random.default_rng(seed), []
    for item_count in item_counts:
        sizes = rng.integers(1, max_size, option_count)
        costs = rng.lognormal(size=(item_count, 1)) * 4.0 ** (-4 * sizes / max_size)
        classes.append(ItemClass(sizes, costs * rng.uniform(0.7, 1.3, costs.shape)))
    lower, upper = (sum(len(c.costs) * int(f(c.sizes)) for c in classes) for f in (min, max))
    return classes, lower + int(fraction * (upper - lower))


def sum_size_and_cost(classes, choices):
    pairs = list(zip(classes, map(np.array, choices), strict=True))
    return (
        sum(c.sizes[indices].sum() for c, indices in pairs),
        sum(c.costs[np.arange(len(indices)), indices].sum() for c, indices in pairs),
    )


@settings(max_examples=30, derandomize=True, deadline=None)
@given(SEEDS, FRACTIONS)
def test_solve_knapsack_equals_exhaustive_search(seed, fraction):
    classes, capacity = make_problem(seed, fraction, (1, 2, 2), 3, 1000)
    all_choices = itertools.product(
        *(itertools.product(range(3), repeat=len(c.costs)) for c in classes)
    )
    totals = (sum_size_and_cost(classes, choices) for choices in all_choices)
    size, cost = sum_size_and_cost(classes, solve_knapsack(classes, capacity, 3))
    assert size <= capacity
    assert cost == pytest.approx(min(cost for size, cost in totals if size <= capacity))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(SEEDS, FRACTIONS, st.integers(1, 3))
def test_solve_knapsack_respects_capacity_and_option_count(seed, fraction, max_option_count):
    classes, capacity = make_problem(seed, fraction, (1, 8, 8), 6, 10**10)
    choices = solve_knapsack(classes, capacity, max_option_count)
    assert sum_size_and_cost(classes, choices)[0] <= capacity
    assert all(len(set(indices)) <= max_option_count for indices in choices)


def test_solve_knapsack_keeps_the_most_useful_options():
    sizes = np.array([2, 3, 4, 8])
    sensitivities = np.array([[4.0**6], [4.0**2], [4], [4], [4], [1]])
    classes = [ItemClass(sizes, sensitivities * 4.0**-sizes)]
    assert solve_knapsack(classes, 23, 4)[0].tolist() == [3, 2, 1, 1, 1, 0]
    assert solve_knapsack(classes, 23, 2)[0].tolist() == [3, 1, 1, 1, 1, 1]
