"""The multiple-choice knapsack problem: one option per item, at the least cost within a size."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The number of capacities in the dynamic program. Each item wastes less than one step between them.
_MAX_CAPACITY_STEPS = 2**16
# The range of the Lagrange multiplier's base-2 logarithm, and the steps of the bisection over it.
_LOG_MULTIPLIER_RANGE, _BISECTION_STEPS = (-200.0, 200.0), 24


@dataclass(frozen=True)
class ItemClass:
    """Items that have the same options."""

    sizes: np.ndarray
    """The size of each option, int64 [option_count]."""
    costs: np.ndarray
    """Finite float64 [item_count, option_count]."""


def solve_knapsack(
    classes: Sequence[ItemClass], capacity: int, max_option_count: int
) -> list[np.ndarray]:
    """Selects an option for each item, so that the total size is at most ``capacity``.

    The total cost is minimal, up to the resolution of the sizes, unless ``max_option_count`` binds.

    Args:
        classes: All items.
        capacity: At least the sum of each item's smallest size.
        max_option_count: The most distinct options that the items of one class may use.

    Returns:
        For each class, the option index of each item, [item_count].
    """
    choices = _solve_by_dynamic_programming(classes, [_list_options(c) for c in classes], capacity)
    if all(len(set(indices)) <= max_option_count for indices in choices):
        return choices
    # A class of few items, such as an embedding, can be too coarse for a Lagrangian relaxation.
    large_classes, remaining_capacity = {}, capacity
    for index, (item_class, indices) in enumerate(zip(classes, choices, strict=True)):
        if len(indices) > max_option_count:
            large_classes[index] = item_class
        else:
            remaining_capacity -= int(item_class.sizes[indices].sum())
    subsets = _select_subsets(list(large_classes.values()), remaining_capacity, max_option_count)
    subset_by_index = dict(zip(large_classes, subsets, strict=True))
    options = [subset_by_index.get(index, _list_options(c)) for index, c in enumerate(classes)]
    return _solve_by_dynamic_programming(classes, options, capacity)


def _list_options(item_class: ItemClass) -> np.ndarray:
    """Returns the option indices by increasing size, so that a tie selects the smaller option."""
    return item_class.sizes.argsort(kind="stable")


def _solve_by_dynamic_programming(
    classes: Sequence[ItemClass], options: Sequence[np.ndarray], capacity: int
) -> list[np.ndarray]:
    """Solves the problem with only the ``options`` of each class, which are sorted by size."""
    items = []
    spare_size, max_spare_size = capacity, 0
    for item_class, indices in zip(classes, options, strict=True):
        sizes = item_class.sizes[indices]
        items += [(indices, sizes - sizes[0], costs[indices]) for costs in item_class.costs]
        spare_size -= len(item_class.costs) * int(sizes[0])
        max_spare_size += len(item_class.costs) * int(sizes[-1] - sizes[0])
    if spare_size < 0:
        raise ValueError(f"capacity {capacity} is {-spare_size} below the smallest total size.")
    if spare_size >= max_spare_size:
        choices = [indices[costs.argmin()] for indices, _, costs in items]
    else:
        # Sizes are rounded up to whole steps, so the solution never exceeds the capacity.
        step_size = max(1, math.ceil(spare_size / _MAX_CAPACITY_STEPS))
        step_count = spare_size // step_size
        min_costs, tables = np.zeros(step_count + 1), []
        for indices, extra_sizes, costs in items:
            steps = -(-extra_sizes // step_size)
            totals = np.full((len(indices), step_count + 1), np.inf)
            for row, offset, cost in zip(totals, steps, costs, strict=True):
                row[offset:] = min_costs[: len(row[offset:])] + cost
            min_costs = totals.min(0)
            tables.append((indices, steps, totals.argmin(0).astype(np.uint8)))
        choices = []
        for indices, steps, best_rows in reversed(tables):
            choices.insert(0, indices[best_rows[step_count]])
            step_count -= steps[best_rows[step_count]]
    return np.split(np.array(choices), np.cumsum([len(c.costs) for c in classes])[:-1])


def _select_subsets(
    classes: Sequence[ItemClass], capacity: int, max_option_count: int
) -> list[np.ndarray]:
    """Returns at most ``max_option_count`` options per class, with which ``capacity`` suffices.

    Minimizing ``cost + multiplier * size`` is independent between the classes. A bisection finds
    the least multiplier whose solution fits.
    """
    candidates = [
        np.array(list(itertools.combinations(options, min(max_option_count, len(options)))))
        for options in map(_list_options, classes)
    ]
    fitting_subsets = [subsets[0] for subsets in candidates]  # They have the smallest options.
    lower, upper = _LOG_MULTIPLIER_RANGE
    for _ in range(_BISECTION_STEPS):
        middle, total_size, best_subsets = (lower + upper) / 2, 0, []
        for item_class, subsets in zip(classes, candidates, strict=True):
            lagrangians = item_class.costs + 2**middle * item_class.sizes
            subset = subsets[lagrangians[:, subsets].min(2).sum(0).argmin()]
            total_size += item_class.sizes[subset[lagrangians[:, subset].argmin(1)]].sum()
            best_subsets.append(subset)
        if total_size <= capacity:
            upper, fitting_subsets = middle, best_subsets
        else:
            lower = middle
    return fitting_subsets
