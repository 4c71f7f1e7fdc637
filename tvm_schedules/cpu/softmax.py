"""Vectorized replacements for the two CPU kernels of MLC-LLM's softmax with temperature.

The first kernel writes each row's maximum and sum to column 0 of its outputs. Only the second
kernel reads those outputs.
"""

from collections.abc import Callable
from functools import partial

from tvm_schedules.cpu import vectors
from tvm_schedules.cpu.vectors import LANES, Registers
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    broadcast,
    build_prim_func,
    declare_parameter,
    emit_kernel_body,
    get_lane_count,
    make_constant,
    make_size_variable,
    replace_kernels,
)
from tvm_schedules.versions import IRModule, PrimFunc, T, tirx

# At or below this temperature, MLC-LLM divides all probability among the largest logits.
_GREEDY_TEMPERATURE = 1e-5


def replace_softmax_kernels(module: IRModule, active_vocab_size: int | None) -> IRModule:
    """Replaces MLC-LLM's softmax kernels in ``module``, and returns it.

    Token ids from ``active_vocab_size`` on only pad the LM head, and get probability 0.
    """
    return replace_kernels(module, build_softmax_kernels(active_vocab_size))


def build_softmax_kernels(active_vocab_size: int | None) -> dict[str, PrimFunc]:
    """Returns the two kernels by the names of the MLC-LLM kernels whose parameters they have."""
    return {
        "chunk_lse": build_prim_func(partial(_emit_row_statistics, active_vocab_size)),
        "softmax_with_chunked_sum": build_prim_func(
            partial(_emit_probabilities, active_vocab_size)
        ),
    }


class _SoftmaxArguments:
    """Declares the leading parameters of both kernels."""

    def __init__(self, active_vocab_size: int | None) -> None:
        self.batch_size, self.vocab_size, self.chunk_count = map(
            make_size_variable, ("batch_size", "vocab_size", "chunk_count")
        )
        self.buffers = [
            declare_parameter("logits", (self.batch_size, self.vocab_size), "float32"),
            declare_parameter("temperatures", (self.batch_size,), "float32"),
            declare_parameter("row_sums", (self.batch_size, self.chunk_count), "float32"),
            declare_parameter("row_maxima", (self.batch_size, self.chunk_count), "float32"),
        ]
        self.active_size = tirx.min(self.vocab_size, active_vocab_size or self.vocab_size)

    def visit_logits(self, row: Expr, visit: Callable[[Expr, Expr], None]) -> None:
        """Calls ``visit(offset, logits)`` on the row's full vectors, then on the other scalars."""
        logits, start = Array.view(self.buffers[0]), row * self.vocab_size
        with T.serial(self.active_size // LANES) as block:
            visit(start + block * LANES, bind_value(logits.load(start + block * LANES, LANES)))
        with T.serial(self.active_size // LANES * LANES, self.active_size) as column:
            visit(start + column, bind_value(logits[start + column]))


def _compute_weights(logits: Expr, row_max: Expr, temperature: Expr) -> Expr:
    """Returns ``exp((logits - row_max) / temperature)``, and exactly 0 for masked tokens."""
    lanes = get_lane_count(logits)
    scale = tirx.Select(temperature > _GREEDY_TEMPERATURE, vectors.LOG2_E / temperature, 1e38)
    exponents = bind_value((logits - broadcast(row_max, lanes)) * broadcast(scale, lanes))
    is_nonzero = exponents > make_constant(-100, "float32", lanes)
    return tirx.Select(is_nonzero, vectors.exp2(exponents), make_constant(0, "float32", lanes))


def _emit_row_statistics(active_vocab_size: int | None) -> None:
    arguments = _SoftmaxArguments(active_vocab_size)
    with emit_kernel_body(), T.parallel(arguments.batch_size) as row:
        _, temperatures, row_sums, row_maxima = map(Array.view, arguments.buffers)

        def reduce_row(
            combine: Callable[..., Expr], identity: float, transform: Callable[[Expr], Expr]
        ) -> Expr:
            accumulators = Registers([make_constant(identity, "float32", n) for n in (1, LANES)])

            def accumulate(offset: Expr, logits: Expr) -> None:
                index = int(get_lane_count(logits) > 1)
                accumulators[index] = combine(accumulators[index], transform(logits))

            arguments.visit_logits(row, accumulate)
            return bind_value(
                combine(accumulators[0], vectors.reduce_lanes(combine, accumulators[1]))
            )

        row_max = reduce_row(tirx.max, -3.4e38, lambda x: x)
        temperature = bind_value(temperatures[row])
        row_maxima[row * arguments.chunk_count] = row_max
        row_sums[row * arguments.chunk_count] = reduce_row(
            tirx.Add, 0, lambda x: _compute_weights(x, row_max, temperature)
        )


def _emit_probabilities(active_vocab_size: int | None) -> None:
    arguments = _SoftmaxArguments(active_vocab_size)
    shape = arguments.batch_size, arguments.vocab_size
    buffers = *arguments.buffers, declare_parameter("probabilities", shape, "float32")
    with emit_kernel_body(), T.parallel(arguments.batch_size) as row:
        _, temperatures, row_sums, row_maxima, output = map(Array.view, buffers)
        row_max = bind_value(row_maxima[row * arguments.chunk_count])
        temperature = bind_value(temperatures[row])
        inverse_sum = bind_value(1.0 / row_sums[row * arguments.chunk_count])

        def store_probabilities(offset: Expr, logits: Expr) -> None:
            weights = _compute_weights(logits, row_max, temperature)
            output[offset] = weights * broadcast(inverse_sum, get_lane_count(logits))

        arguments.visit_logits(row, store_probabilities)
        with T.serial(arguments.active_size, arguments.vocab_size) as column:
            output[row * arguments.vocab_size + column] = make_constant(0, "float32")
