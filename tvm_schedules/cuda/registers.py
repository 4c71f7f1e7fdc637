"""Helpers for per-thread registers that all CUDA kernels use."""

import operator
from collections.abc import Callable, Sequence

from tvm_schedules.cuda import ptx
from tvm_schedules.tir.builder import Array, Expr, bind_value, decode_float_bits, make_constant
from tvm_schedules.versions import emit_unrolled_for, tirx


def allocate_accumulators(count: int, dtype: str = "float32") -> Array:
    """Returns ``count`` registers of ``dtype``, initialized to zero."""
    accumulators = Array.allocate(count, dtype)
    with emit_unrolled_for(count) as index:
        accumulators[index] = make_constant(0, dtype)
    return accumulators


def unpack_pair(word: Expr, dtype: str) -> list[Expr]:
    """Returns the two 16-bit floats of type ``dtype`` in ``word`` as float32, low half first."""
    return [decode_float_bits(word >> 16 * half, dtype) for half in range(2)]


def warp_reduce(value: Expr, width: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Returns, in every lane, the reduction of ``value`` over its ``width`` adjacent lanes.

    ``width`` is a power of two. The whole warp must execute the reduction.
    """
    value = ptx.pin_register(value)
    while (width := width // 2) > 0:
        value = ptx.pin_register(combine(value, bind_value(ptx.shuffle_xor(value, width))))
    return value


def warp_reduce_sum(value: Expr, width: int) -> Expr:
    """Returns ``warp_reduce`` with addition."""
    return warp_reduce(value, width, operator.add)


def warp_reduce_absmax(values: Sequence[Expr], width: int, min_exponent: int) -> Expr:
    """Returns the largest magnitude of the float32 ``values`` in ``width`` adjacent lanes.

    The result is at least ``2^min_exponent``. Bit patterns are compared, so a NaN is the largest.
    """

    def select_larger(*magnitudes: Expr) -> Expr:
        words = [tirx.reinterpret("uint32", magnitude) for magnitude in magnitudes]
        return tirx.reinterpret("float32", tirx.max(*words))

    absmax = Array.allocate_filled(1, make_constant(127 + min_exponent << 23, "uint32"))
    for value in values:
        absmax[0] = tirx.max(absmax[0], tirx.reinterpret("uint32", value) & 0x7FFFFFFF)
    return warp_reduce(tirx.reinterpret("float32", absmax[0]), width, select_larger)
