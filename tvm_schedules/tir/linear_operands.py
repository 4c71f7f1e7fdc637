"""The operands, expert loop and epilogue that the linear kernels of all targets share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm_schedules.ops.linear import ROUTING_HEADER_SIZE, Activation, LinearOp
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    apply_softcap,
    bind_value,
    cast,
    emit_if,
    get_lane_count,
    make_constant,
    mark_thread_invariant,
)
from tvm_schedules.versions import T, tirx

# erfc(z) is within 1.5e-7 of t * polynomial(t) * exp(-z^2), where t = 1 / (1 + _ERFC_FACTOR * z).
# See Abramowitz and Stegun, Handbook of Mathematical Functions, formula 7.1.26.
_ERFC_FACTOR = 0.3275911
_ERFC_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


@dataclass(frozen=True)
class Operands:
    """The arguments of the linear kernel that is being built. ``operands[name]`` is one array."""

    op: LinearOp
    arrays: dict[str, Array]
    token_count: Expr
    """The number of tokens."""
    max_token_count: Expr
    """An upper bound of the token count that the host knows, for the size of the launch grid."""
    assignments_offset: Expr = None
    """Inside ``iterate_experts``, the offset of the row's assignments in the routing metadata."""

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    @contextmanager
    def iterate_experts(self, gpu_axis: str | None) -> Iterator["Operands"]:
        """Loops over the rows of the routing metadata, and yields each as a dense matmul.

        Without experts it yields these operands and emits no loop.

        Args:
            gpu_axis: The thread axis to bind the loop to, or None for a serial loop.
        """
        if self.op.routing is None:
            yield self
            return
        metadata = self["routing_metadata"]
        row_count, row_length = cast(metadata.shape[0], "int32"), int(metadata.shape[1])
        with T.launch_thread(gpu_axis, row_count) if gpu_axis else T.serial(row_count) as row:
            is_one_token = row_length == ROUTING_HEADER_SIZE + 1
            token_count = 1 if is_one_token else bind_value(metadata[row * row_length + 1])
            is_used = token_count > 0
            if gpu_axis and not is_one_token:
                is_used = mark_thread_invariant(is_used)
            with emit_if(is_used):
                arrays = self._slice_arrays(bind_value(metadata[row * row_length]), row)
                offset = row * row_length + ROUTING_HEADER_SIZE
                yield Operands(self.op, arrays, token_count, self.max_token_count, offset)

    def _slice_arrays(self, expert: Expr, row: Expr) -> dict[str, Array]:
        """Returns the arrays with the weights of ``expert`` and the scratch memory of ``row``."""
        arrays = dict(self.arrays)
        for name, (shape, _) in self.op.matrix.arrays.items():
            arrays[name] = self[name].with_offset(expert * math.prod(shape))
        # Every other parameter is a scratch buffer of shape [metadata rows, size].
        for name in self.arrays.keys() - {*self.op.get_input_signature([1]), "output"}:
            arrays[name] = self[name].with_offset(row * int(self[name].shape[1]))
        return arrays

    def get_input_offset(self, token: Expr) -> Expr:
        """Returns the offset in ``x`` of the input row of ``token``."""
        row, routing = self._get_output_row(token), self.op.routing
        # TVM cannot prove that a loaded row is nonnegative, and would lower a floor division to
        # int64 arithmetic, which WebGPU lacks.
        input_row = (
            tirx.truncdiv(row, routing.top_k // routing.inputs_per_token) if routing else row
        )
        return input_row * self.op.matrix.columns

    def _get_output_row(self, token: Expr) -> Expr:
        if self.assignments_offset is None:
            return token
        return self["routing_metadata"][self.assignments_offset + token]

    def compute_inverse_rms(self, sum_of_squares: Expr) -> Expr:
        """Returns RMSNorm's factor for an input row with this ``sum_of_squares``."""
        mean_square = sum_of_squares * (1 / self.op.matrix.columns)
        return bind_value(tirx.rsqrt(mean_square + self.op.norm_eps))

    def compute_layer_norm_statistics(self, total: Expr, sum_of_squares: Expr) -> tuple[Expr, Expr]:
        """Returns the mean and LayerNorm's factor, for an input row with these two sums."""
        mean = bind_value(total * (1 / self.op.matrix.columns))
        return mean, self.compute_inverse_rms(tirx.max(sum_of_squares - total * mean, 0.0))

    def emit_epilogue(
        self,
        accumulators: Sequence[Expr],
        token: Expr,
        row: Expr,
        exp: Callable[[Expr], Expr] = tirx.exp,
        residual: Expr = None,
    ) -> None:
        """Applies the bias, activation, softcap and residual, and stores the result.

        Args:
            accumulators: For each projection, the matmul's result as a float32 scalar or vector.
            token: The index of the token.
            row: The output feature of the first lane.
            exp: The implementation of the exponential function.
            residual: The float32 residual, if the kernel has already loaded it.
        """
        op, lanes = self.op, get_lane_count(accumulators[0])
        if op.bias:
            accumulators = [
                value + self["bias"].load_floats(projection * op.out_features + row, lanes)
                for projection, value in enumerate(accumulators)
            ]
        value = accumulators[0]
        if op.gate:
            value = _apply_activation(op.gate, value, exp) * accumulators[1]
        elif op.activation:
            value = _apply_activation(op.activation, value, exp)
        value = apply_softcap(value, op.softcap, exp)
        offset = self._get_output_row(token) * op.out_features + row
        if op.residual:
            value += self["residual"].load_floats(offset, lanes) if residual is None else residual
        self["output"].store_floats(offset, value)


def _apply_activation(activation: Activation, x: Expr, exp: Callable[[Expr], Expr]) -> Expr:
    x, lanes = bind_value(x), get_lane_count(x)
    one = make_constant(1, "float32", lanes)
    if activation == "silu":
        return x / (one + exp(x * -one))
    if activation == "gelu_tanh":
        return x / (one + exp(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)) * -one))
    magnitude = bind_value(tirx.abs(x))
    # Unlike a maximum, this keeps a NaN.
    rectified = bind_value((x + magnitude) * 0.5)
    if activation != "gelu":
        return rectified if activation == "relu" else rectified * rectified
    t = bind_value(one / (one + magnitude * (_ERFC_FACTOR / math.sqrt(2))))
    series = make_constant(0, "float32", lanes)
    for coefficient in reversed(_ERFC_COEFFICIENTS):
        series = (series + coefficient) * t
    return rectified - magnitude * series * exp(x * x * -0.5) * 0.5
