"""The integer dot product of each instruction set. The rest of a CPU kernel is the same for all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm_schedules.cpu.vectors import LANES
from tvm_schedules.tir.builder import (
    Expr,
    call_llvm_intrinsic,
    cast,
    concat_vectors,
    make_constant,
    make_vector_dtype,
    shuffle_lanes,
    sum_exprs,
)
from tvm_schedules.versions import Target, codegen, tirx

OperandPairs = Sequence[tuple[Expr, Expr]]
"""Pairs of (quantized weights, activations): uint32 vectors with four bytes in each lane.

The weights are unsigned, less ``InstructionSet.get_weight_offset``. The activations are signed.
"""
INT8_MAX = 127


@dataclass(frozen=True)
class InstructionSet:
    """The dot product instructions of a CPU."""

    lanes: int
    """The number of 32-bit lanes in one register."""
    native_dot: Callable[[OperandPairs, int, int], Expr]
    """Maps (pairs of one register each, ``lanes``, bits per weight) to an int32 vector."""
    token_block_size: int
    """The tokens that share one unpacking of the weights. Their accumulators fit in registers."""
    has_signed_weights: bool = False
    """Whether ``native_dot`` reads 8-bit weights as int8 instead of uint8."""

    def get_weight_offset(self, bits: int) -> int:
        """Returns what to subtract from weights of ``bits`` bits, so that they fit the operand."""
        return 128 if self.has_signed_weights and bits == 8 else 0

    def compute_dot(self, pairs: OperandPairs, bits: int) -> Expr:
        """Returns, for each of 16 lanes, the int32 sum of the byte products of all ``pairs``."""

        def slice_register(vector: Expr, start: int) -> Expr:
            if self.lanes == LANES:
                return vector
            return shuffle_lanes([vector], range(start, start + self.lanes))

        results = []
        for start in range(0, LANES, self.lanes):
            registers = [(slice_register(w, start), slice_register(x, start)) for w, x in pairs]
            results.append(self.native_dot(registers, self.lanes, bits))
        return concat_vectors(results)


def select_instruction_set(target: Target) -> InstructionSet:
    """Returns the fastest dot product that the LLVM ``target`` supports."""

    def has_feature(feature: str) -> bool:
        return bool(codegen.target_has_features(feature, target))

    triple = str(target.attrs.get("mtriple", "")) or codegen.llvm_get_system_triple()
    if triple.startswith("x86_64"):
        if has_feature("avx512vnni"):
            return InstructionSet(16, partial(_compute_vnni_dot, "llvm.x86.avx512.vpdpbusd.512"), 8)
        if has_feature("avxvnni"):
            return InstructionSet(8, partial(_compute_vnni_dot, "llvm.x86.avx512.vpdpbusd.256"), 4)
        if has_feature("avx2"):
            return InstructionSet(8, _compute_avx2_dot, 4, has_signed_weights=True)
    elif triple.startswith(("aarch64", "arm64")) and has_feature("dotprod"):
        return InstructionSet(4, _compute_neon_dot, 4, has_signed_weights=True)
    return InstructionSet(16, _compute_generic_dot, 4)


def _reinterpret_as_bytes(pair: tuple[Expr, Expr], lanes: int) -> list[Expr]:
    return [tirx.reinterpret(f"int8x{4 * lanes}", vector) for vector in pair]


def _compute_vnni_dot(intrinsic: str, pairs: OperandPairs, lanes: int, bits: int) -> Expr:
    result_dtype = make_vector_dtype("int32", lanes)
    # LLVM 22 changed the type of these operands from int32 to int8 vectors.
    operand_dtype = f"int8x{4 * lanes}" if codegen.llvm_version_major() >= 22 else result_dtype
    accumulator = make_constant(0, "int32", lanes)
    for pair in pairs:
        operands = (tirx.reinterpret(operand_dtype, vector) for vector in pair)
        accumulator = call_llvm_intrinsic(result_dtype, intrinsic, accumulator, *operands)
    return accumulator


def _compute_avx2_dot(pairs: OperandPairs, lanes: int, bits: int) -> Expr:
    operands = [_reinterpret_as_bytes(pair, lanes) for pair in pairs]
    max_weight = 2**bits - 1
    if bits == 8:
        # `vpmaddubsw` would saturate on weights up to 255. They are signed here, and moving their
        # signs to the activations leaves magnitudes up to 128.
        apply_sign = partial(call_llvm_intrinsic, "int8x32", "llvm.x86.avx2.psign.b")
        operands, max_weight = [[apply_sign(w, w), apply_sign(x, w)] for w, x in operands], 128
    products = [
        call_llvm_intrinsic("int16x16", "llvm.x86.avx2.pmadd.ub.sw", *pair) for pair in operands
    ]
    # This many products can be added in int16 without overflow.
    term_count = 32767 // (2 * INT8_MAX * max_weight)
    int16_sums = [
        sum_exprs(products[i : i + term_count]) for i in range(0, len(products), term_count)
    ]
    ones = make_constant(1, "int16", 16)
    return sum_exprs(
        [call_llvm_intrinsic("int32x8", "llvm.x86.avx2.pmadd.wd", x, ones) for x in int16_sums]
    )


def _compute_neon_dot(pairs: OperandPairs, lanes: int, bits: int) -> Expr:
    accumulator = make_constant(0, "int32", lanes)
    for pair in pairs:
        accumulator = call_llvm_intrinsic(
            "int32x4", "llvm.aarch64.neon.sdot", accumulator, *_reinterpret_as_bytes(pair, lanes)
        )
    return accumulator


def _compute_generic_dot(pairs: OperandPairs, lanes: int, bits: int) -> Expr:
    def multiply_bytes(weights: Expr, activations: Expr, byte_index: int) -> Expr:
        weight = cast(weights << 24 - 8 * byte_index >> 24, "int32")
        return weight * (cast(activations << 24 - 8 * byte_index, "int32") >> 24)

    return sum_exprs([multiply_bytes(w, x, i) for w, x in pairs for i in range(4)])
