"""Merges two partial attention results in place, with the arguments of TVM's merge kernel.

One warp handles one row, which is one query head of one token::

    grid    block 0             block 1             ...     rows = tokens * query heads
    block   warp 0 .. warp 3    warp 0 .. warp 3
            row 0  .. row 3     row 4  .. row 7
    warp    lane 0      lane 1      ...  lane 31        lane 0          ...
            cols 0-3    cols 4-7    ...  cols 124-127   cols 128-131    ...
            and the LSE

In TVM 0.26's ``merge_state_inplace``, all threads of a row read its log-sum-exp (LSE) and then
overwrite it, with no barrier in between. That is a data race, and above a head size of 128 the
threads are in different warps. Here every address is accessed by one thread only: lane 0 updates
the LSE and broadcasts the two weights with a shuffle.
"""

import math
from functools import partial

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.registers import allocate_accumulators
from tvm_schedules.cuda.tiling import WARP_SIZE
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    build_prim_func,
    emit_if,
    emit_kernel_body,
    make_constant,
    mark_thread_invariant,
)
from tvm_schedules.versions import PrimFunc, T, emit_unrolled_for, tirx

MERGE_STATE_NAME = "tir_attention_merge_state"
"""The kernel's name in a module, with TVM's own KV cache and with FlashInfer's."""

_WARPS_PER_BLOCK = 4
_MAX_COLUMNS_PER_ACCESS = 4


def build_merge_state(shape: AttentionShape) -> PrimFunc:
    """Returns the kernel ``(output, lse, other_output, other_lse)``, which updates the first two.

    The outputs are [tokens, query_heads, head_dim] of ``shape.dtype``. The LSEs are float32
    [tokens, query_heads], in base 2. Any head size and CUDA architecture is supported. Nothing is
    launched if ``lse`` has no rows, which is how the commands of ``attention.py`` skip the merge.
    """
    return build_prim_func(partial(_emit_merge_state, shape))


def _emit_merge_state(shape: AttentionShape) -> None:
    buffers = paged_kv_args.declare_merge_state_parameters(shape)
    row_count = buffers[0].shape[0] * shape.query_heads
    width = math.gcd(shape.head_dim, _MAX_COLUMNS_PER_ACCESS)
    with emit_kernel_body():
        output, lse, other_output, other_lse = map(Array.view, buffers)
        with (
            emit_if(mark_thread_invariant(lse.shape[0] > 0)),
            T.launch_thread("blockIdx.x", ceil_div(row_count, _WARPS_PER_BLOCK)) as block_index,
            T.launch_thread("threadIdx.x", _WARPS_PER_BLOCK * WARP_SIZE) as thread_index,
        ):
            row = block_index * _WARPS_PER_BLOCK + thread_index // WARP_SIZE
            lane = thread_index % WARP_SIZE
            with emit_if(row < row_count):
                weight, other_weight = _merge_lse(lse, other_lse, row, lane)
                with emit_unrolled_for(ceil_div(shape.head_dim, WARP_SIZE * width)) as iteration:
                    column = (iteration * WARP_SIZE + lane) * width
                    index = row * shape.head_dim + column
                    with emit_if(column < shape.head_dim):
                        values = output.load_floats(index, width) * weight
                        other_values = other_output.load_floats(index, width) * other_weight
                        output.store_floats(index, values + other_values)


def _merge_lse(lse: Array, other_lse: Array, row: Expr, lane: Expr) -> list[Expr]:
    """Updates ``lse[row]`` in lane 0, and returns the two outputs' weights in every lane."""
    weights = allocate_accumulators(2)
    with emit_if(lane == 0):
        lse_values = [bind_value(array[row]) for array in (lse, other_lse)]
        row_max = bind_value(tirx.max(*lse_values))
        first, second = (bind_value(tirx.exp2(value - row_max)) for value in lse_values)
        denominator = bind_value(first + second)
        weights[0], weights[1] = first / denominator, second / denominator
        lse[row] = row_max + tirx.log2(denominator)
    return [
        bind_value(ptx.shuffle(weights[index], make_constant(0, "int32"))) for index in range(2)
    ]
