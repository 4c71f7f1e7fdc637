"""Arithmetic on vectors of 16 floats. LLVM splits them where the registers are narrower."""

import math
from collections.abc import Callable, Sequence

from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    cast,
    get_dtype,
    get_lane_count,
    make_constant,
    make_vector_dtype,
    shuffle_lanes,
)
from tvm_schedules.versions import tirx

LANES = 16
LOG2_E = math.log2(math.e)


class Registers:
    """Mutable variables that stay in registers, indexed by a Python integer.

    Each is a small array on the stack, from where LLVM promotes it.
    """

    def __init__(self, initial_values: Sequence[Expr]) -> None:
        # The arrays hold scalars: TVM may merge arrays, and miscompiles vectors of two widths then.
        self._lane_counts = [get_lane_count(value) for value in initial_values]
        self._arrays = [
            Array.allocate_workspace(get_lane_count(value), get_dtype(value).partition("x")[0])
            for value in initial_values
        ]
        for index, value in enumerate(initial_values):
            self[index] = value

    def __getitem__(self, index: int) -> Expr:
        return self._arrays[index].load(0, self._lane_counts[index])

    def __setitem__(self, index: int, value: Expr) -> None:
        self._arrays[index][0] = value


def make_zero_vector() -> Expr:
    """Returns a float32 vector of ``LANES`` zeros."""
    return make_constant(0, "float32", LANES)


def reduce_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Reduces the lanes of ``vector`` to a scalar with the binary operator ``combine``."""
    vector = bind_value(vector)
    while (lanes := get_lane_count(vector)) > 1:
        low = shuffle_lanes([vector], range(lanes // 2))
        high = shuffle_lanes([vector], range(lanes // 2, lanes))
        vector = bind_value(combine(low, high))
    return vector


def sum_lanes(vector: Expr) -> Expr:
    """Returns the sum of the lanes of ``vector``."""
    return reduce_lanes(tirx.Add, vector)


def sum_segments(vectors: Sequence[Expr]) -> Expr:
    """Splits n concatenated vectors into 16 segments of n lanes, and returns their 16 sums.

    This takes 3 operations per vector, where ``sum_lanes`` takes 8.
    """
    even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            bind_value(shuffle_lanes(pair, even) + shuffle_lanes(pair, odd)) for pair in pairs
        ]
    return vectors[0]


def exp2(x: Expr) -> Expr:
    """Returns ``2 ** x`` within 3e-6, with ``x`` clamped to ±126.

    LLVM's intrinsic would call the C library once per lane.
    """
    lanes = get_lane_count(x)
    max_exponent = make_constant(126, "float32", lanes)
    x = bind_value(tirx.max(tirx.min(x, max_exponent), make_constant(-126, "float32", lanes)))
    integer_part = bind_value(tirx.nearbyint(x))
    fraction = bind_value(x - integer_part)
    series = make_constant(0, "float32", lanes)
    for power in reversed(range(6)):
        coefficient = make_constant(math.log(2) ** power / math.factorial(power), "float32", lanes)
        series = series * fraction + coefficient
    exponent_bits = (cast(integer_part, "int32") + 127) << 23
    return series * tirx.reinterpret(make_vector_dtype("float32", lanes), exponent_bits)


def exp(x: Expr) -> Expr:
    """Returns ``e ** x``, computed with ``exp2``."""
    return exp2(x * LOG2_E)
