"""Greedy token selection on the GPU, so that only the token id is copied to the host."""

from dataclasses import dataclass
from typing import ClassVar

from tvm.relax.frontend import nn

from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.placeholder import StandalonePlaceholder
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    build_prim_func,
    declare_parameter,
    emit_if,
    emit_kernel_body,
    emit_shared_memory_barrier,
    make_constant,
)
from tvm_schedules.versions import PrimFunc, T, Target, emit_unrolled_for, tirx

_REDUCTION_WIDTH = 32
_THREAD_COUNT = _REDUCTION_WIDTH**2
_LOADS_IN_FLIGHT = 8
_INFINITY_BITS = 0x7F800000


@dataclass(frozen=True)
class Argmax(StandalonePlaceholder):
    """The index of the first largest logit, or -1 if that is infinite or any logit is NaN."""

    name: ClassVar[str] = "omniquant_argmax"
    vocab_size: int

    def __call__(self, logits: nn.Tensor) -> nn.Tensor:
        """Maps float32 ``logits`` [1, 1, vocab_size] to int32 [1]."""
        return self.emit_call([logits], ((1,), "int32"))

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel ``(logits, token_id)``, which has one block."""
        return build_prim_func(self._emit)

    def _emit(self) -> None:
        logits_buffer = declare_parameter("logits", (1, 1, self.vocab_size), "float32")
        output_buffer = declare_parameter("token_id", (1,), "int32")
        with (
            emit_kernel_body(),
            T.launch_thread("blockIdx.x", 1),
            T.launch_thread("threadIdx.x", _THREAD_COUNT) as thread_index,
        ):
            logits, best = Array.view(logits_buffer), _Maximum()
            iteration_count = ceil_div(self.vocab_size, _THREAD_COUNT * _LOADS_IN_FLIGHT)
            with (
                T.serial(iteration_count, unroll=False) as iteration,
                emit_unrolled_for(_LOADS_IN_FLIGHT) as load,
            ):
                index = (iteration * _LOADS_IN_FLIGHT + load) * _THREAD_COUNT + thread_index
                index = tirx.min(index, self.vocab_size - 1)
                best.update(_convert_to_ordered_key(logits[index]), index)

            # 1,024 candidates become 32, and then one.
            for candidate_count in (_THREAD_COUNT, _REDUCTION_WIDTH):
                keys, indices = (Array.allocate(candidate_count, "int32", "shared") for _ in "ki")
                with emit_if(thread_index < candidate_count):
                    keys[thread_index], indices[thread_index] = best.key[0], best.index[0]
                emit_shared_memory_barrier()
                stride = candidate_count // _REDUCTION_WIDTH
                with emit_if(thread_index < stride), emit_unrolled_for(_REDUCTION_WIDTH) as row:
                    candidate = row * stride + thread_index
                    best.update(keys[candidate], indices[candidate])
            with emit_if(thread_index == 0):
                is_finite = tirx.abs(best.key[0]) < _INFINITY_BITS
                Array.view(output_buffer)[0] = tirx.Select(is_finite, best.index[0], -1)


class _Maximum:
    """A thread's largest key so far, and the lowest index at which it occurred."""

    def __init__(self) -> None:
        self.key = Array.allocate_filled(1, make_constant(-_INFINITY_BITS, "int32"))
        self.index = Array.allocate_filled(1, make_constant(0, "int32"))

    def update(self, key: Expr, index: Expr) -> None:
        key, index = bind_value(key), bind_value(index)
        is_earlier_tie = tirx.all(key == self.key[0], index < self.index[0])
        self.index[0] = tirx.Select(
            tirx.any(key > self.key[0], is_earlier_tie), index, self.index[0]
        )
        self.key[0] = tirx.max(self.key[0], key)


def _convert_to_ordered_key(value: Expr) -> Expr:
    """Returns an int32 in the order of the float32 ``value``. A NaN is above infinity."""
    value = bind_value(value)
    magnitude = tirx.reinterpret("int32", tirx.abs(value))
    return tirx.Select(value < 0, -magnitude, magnitude)
