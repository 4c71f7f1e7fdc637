"""An attention head as a list of float32 vectors: its load, its store, and RoPE."""

import math
from collections.abc import Sequence

from tvm.relax.frontend.nn.llm.position_embedding import switch_rope_freq_func

from tvm_schedules.cpu.vectors import LANES
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    bind_variable,
    cast,
    emit_if,
    get_lane_count,
    make_constant,
)
from tvm_schedules.versions import T


def get_head_lanes(shape: AttentionShape) -> int:
    """Returns the lanes of a head's vectors: the most that divide half of ``head_dim``."""
    return math.gcd(LANES, shape.head_dim // 2)


def load_head(shape: AttentionShape, array: Array, offset: Expr) -> list[Expr]:
    """Returns the ``head_dim`` elements of ``array`` from ``offset`` on, as float32 vectors."""
    lanes = get_head_lanes(shape)
    return [
        bind_value(array.load_floats(offset + start, lanes))
        for start in range(0, shape.head_dim, lanes)
    ]


def store_head(array: Array, offset: Expr, head: Sequence[Expr]) -> None:
    """Stores the float32 vectors of ``head`` in ``array``, from ``offset`` on."""
    for index, vector in enumerate(head):
        array.store_floats(offset + index * get_lane_count(vector), vector)


class RotaryEmbedding:
    """RoPE at ``position * scale``, with TVM's frequency formulas for the base ``theta``.

    The constructor computes the cosines and sines once for all heads. If ``is_enabled`` is false at
    run time, ``apply`` is the identity.
    """

    def __init__(
        self, shape: AttentionShape, is_enabled: Expr, position: Expr, theta: Expr, scale: Expr
    ) -> None:
        pair_count, self._lanes = shape.head_dim // 2, get_head_lanes(shape)
        self._cos, self._sin = (Array.allocate_workspace(pair_count, "float32") for _ in range(2))
        for start in range(0, pair_count, self._lanes):
            self._cos[start] = make_constant(1, "float32", self._lanes)
            self._sin[start] = make_constant(0, "float32", self._lanes)
        with emit_if(is_enabled), T.serial(pair_count) as pair:
            cos, sin, definitions = switch_rope_freq_func(dict(shape.rope_scaling))(
                cast(position, "float32") * scale, pair, shape.head_dim, theta, "float32"
            )
            for variable, value in reversed(definitions.items()):
                bind_variable(variable, value)
            self._cos[pair], self._sin[pair] = cos, sin

    def apply(self, head: Sequence[Expr]) -> list[Expr]:
        """Returns ``head`` with each channel i rotated with channel ``i + head_dim / 2``."""
        middle = len(head) // 2
        first_half, second_half = [], []
        for index, (x, y) in enumerate(zip(head[:middle], head[middle:], strict=True)):
            cos = self._cos.load(index * self._lanes, self._lanes)
            sin = self._sin.load(index * self._lanes, self._lanes)
            first_half.append(bind_value(x * cos - y * sin))
            second_half.append(bind_value(y * cos + x * sin))
        return first_half + second_half
