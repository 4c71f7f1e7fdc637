"""Loads packed weights and dequantizes them into A fragments of ``mma.m16n8k16``.

A warp processes one k-tile at a time. Lane (g, t) = (lane // 4, lane % 4) holds k-block t of weight
rows 2g and 2g + 1, which serve as the instruction's rows g and g + 8::

                  k-block 0  k-block 1  k-block 2  k-block 3
    rows 0, 1     lane 0     lane 1     lane 2     lane 3
    rows 2, 3     lane 4     lane 5     lane 6     lane 7
    ...
    rows 14, 15   lane 28    lane 29    lane 30    lane 31

Each mma consumes one column group (four adjacent columns) from every lane. Any order of columns is
valid if the activations have the same order, which holds when lane (g, t) has k-block t of token g.
The lane's C fragment is then::

    [row 2g, token 2t]  [row 2g, token 2t + 1]  [row 2g + 1, token 2t]  [row 2g + 1, token 2t + 1]

Dequantization avoids integer-to-float conversions with the magic-number method that Marlin also
uses: ORing an integer q into the mantissa of the float ``bias = 2^mantissa_bits`` gives bias + q.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.registers import unpack_pair
from tvm_schedules.cuda.tiling import (
    FRAG_C_SIZE,
    K_BLOCKS_PER_K_TILE,
    VECTOR_WORDS,
    VECTORS_PER_K_BLOCK,
)
from tvm_schedules.layout import BYTE_BROADCAST, expand_words, locate_column_group
from tvm_schedules.tir.builder import Array, Expr, bind_value, cast
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import emit_unrolled_for, tirx

_BOTH_HALVES = 0x00010001
# At this bit width every field is shifted to bit 0, so all fields have the same bias. One extra mma
# then subtracts the bias and the zero-point, instead of four FMAs.
_BITS_WITH_ZERO_POINT_MMA = 6

FragA = list[Expr]
"""A lane's four 32-bit registers of the A operand."""
_RowDequantizer = Callable[[int, int], Expr]
"""Maps (column group, half) to the register that holds those two columns of one row."""


@dataclass(frozen=True)
class _FloatType:
    """A 16-bit floating-point type."""

    name: str
    mantissa_bits: int

    @property
    def bias(self) -> int:
        """The magic number, whose unit in the last place is 1."""
        return 2**self.mantissa_bits

    def encode_pair(self, value: float) -> int:
        """Returns the 32-bit word that has ``value`` in both halves."""
        if self.name == "float16":
            (bits,) = struct.unpack("<H", struct.pack("<e", value))
        else:
            (bits,) = struct.unpack("<H", struct.pack("<f", value)[2:])
        return bits * _BOTH_HALVES


_FLOAT_TYPES = {"float16": _FloatType("float16", 10), "bfloat16": _FloatType("bfloat16", 7)}


class WeightRegisters:
    """The registers in which ``lane`` holds one k-tile of the weight tile ``tile``."""

    def __init__(self, operands: Operands, tile: Expr, lane: Expr) -> None:
        self._operands, self._matrix = operands, operands.op.matrix
        self._tile, self._lane = tile, lane
        self._float_type = _FLOAT_TYPES[operands.op.dtype]
        self._packed = Array.allocate(2 * self._matrix.bits, "uint32")
        if self._matrix.is_quantized:
            self._scales = Array.allocate(1, "uint32")
            self._zero_points = Array.allocate(1, "uint32")

    def load_k_tile(self, k_tile: Expr) -> None:
        """Issues the global loads of the packed weights, scales and zero-points of ``k_tile``.

        Lanes past the last k-block load that k-block again; their activations are zero.
        """
        matrix, row = self._matrix, self._lane // 4 * 2
        k_block = k_tile * K_BLOCKS_PER_K_TILE + self._lane % 4
        if matrix.k_block_count % K_BLOCKS_PER_K_TILE:
            k_block = tirx.min(k_block, matrix.k_block_count - 1)
        source = self._operands["words"].get_address(
            matrix.get_word_offset(self._tile, k_block) + row
        )
        for word in range(matrix.bits):
            ptx.load_streaming(self._packed, 2 * word, source, matrix.get_word_offset(0, 0, word))
        if matrix.is_quantized:
            offset = matrix.get_group_offset(self._tile, k_block // matrix.k_blocks_per_group) + row
            ptx.load_word(self._scales, self._operands["scales"].get_address(offset))
            ptx.load_word(self._zero_points, self._operands["zeros"].get_address(offset // 4))

    def get_scale(self, row: int) -> Expr:
        """Returns the float32 scale of this lane's ``row``, which is 0 or 1."""
        return unpack_pair(self._scales[0], "float16")[row]

    def make_dequantizer(self) -> Callable[[int], FragA]:
        """Returns a function from a column group to the fragment ``(q - zero_point) * scale``."""
        return self._make_fragment_builder("scaled")

    def make_unscaled_dequantizer(self) -> Callable[[int], list[FragA]]:
        """Returns a function from a column group to fragments that sum to ``q - zero_point``."""
        if self._matrix.bits != _BITS_WITH_ZERO_POINT_MMA:
            build_unscaled = self._make_fragment_builder("unscaled")
            return lambda column_group: [build_unscaled(column_group)]
        build_biased = self._make_fragment_builder("biased")
        correction = [self._compute_bias_correction(row) for row in range(2)] * 2
        return lambda column_group: [build_biased(column_group), correction]

    def _make_fragment_builder(
        self, output: Literal["biased", "unscaled", "scaled"]
    ) -> Callable[[int], FragA]:
        rows = [self._make_row_dequantizer(row, output) for row in range(2)]
        return lambda column_group: [
            bind_value(dequantize(column_group, half)) for half in range(2) for dequantize in rows
        ]

    def _compute_bias_correction(self, row: int) -> Expr:
        """Returns ``-(bias + zero_point)`` in both halves of a word.

        Each half is the high byte of ``-bias`` followed by the zero-point's byte.
        """
        high_byte = self._float_type.encode_pair(-self._float_type.bias) >> 24
        return self._broadcast_zero_point(row, high_byte)

    def _broadcast_zero_point(self, row: int, high_byte: int) -> Expr:
        """Returns ``high_byte << 8 | zero_point`` in both halves of a word."""
        zero_point_byte = cast(self._lane // 4 % 2 * 2 + row, "uint32")
        selector, high_bytes = zero_point_byte * 0x0101 + 0x4040, high_byte * BYTE_BROADCAST
        return bind_value(ptx.permute_bytes(self._zero_points[0], high_bytes, selector))

    def _make_row_dequantizer(
        self, row: int, output: Literal["biased", "unscaled", "scaled"]
    ) -> _RowDequantizer:
        bits, float_type = self._matrix.bits, self._float_type
        packed = [self._packed[2 * word + row] for word in range(bits)]
        if not self._matrix.is_quantized:
            return lambda column_group, half: packed[2 * column_group + half]

        words = [bind_value(word) for word in expand_words(packed, bits, ptx.select_bits)]
        if bits > float_type.mantissa_bits:
            extract = self._make_bfloat16_byte_extractor(words, row)
        else:
            extract = self._make_field_extractor(words, row, is_biased=output == "biased")
        if output != "scaled":
            return extract
        scale = self._broadcast_scale(row)
        return lambda column_group, half: ptx.fma_pairs(
            float_type.name, extract(column_group, half), scale, 0
        )

    def _make_bfloat16_byte_extractor(self, words: Sequence[Expr], row: int) -> _RowDequantizer:
        """Returns the function for ``q - zero_point``, where q has 8 bits and the mantissa 7.

        The low 7 bits give ``128 + q % 128``. The highest bit of q coincides with the exponent's
        lowest, and selects -256 or -128. Their sum ``q - 128`` and the result are both exact.
        """
        encode_pair = self._float_type.encode_pair

        def subtract_128(pair: Expr) -> Expr:
            low = ptx.mask_or(pair, 0x7F * _BOTH_HALVES, encode_pair(128))
            high = ptx.mask_xor(pair, 0x80 * _BOTH_HALVES, encode_pair(-256))
            return ptx.fma_pairs("bfloat16", low, encode_pair(1), high)

        zero_point = bind_value(subtract_128(self._broadcast_zero_point(row, high_byte=0)))
        return lambda column_group, half: ptx.fma_pairs(
            "bfloat16", zero_point, encode_pair(-1), subtract_128(words[column_group] >> 8 * half)
        )

    def _make_field_extractor(
        self, words: Sequence[Expr], row: int, is_biased: bool
    ) -> _RowDequantizer:
        """Returns the function for ``q - zero_point``, or for ``bias + q`` if ``is_biased``."""
        bits, float_type = self._matrix.bits, self._float_type
        dtype, bias, encode_pair = float_type.name, float_type.bias, float_type.encode_pair
        shifts = _compute_field_shifts(bits, float_type.mantissa_bits)

        def locate_field(column_group: int, half: int) -> tuple[int, int, int]:
            """Returns the field's word, the shift of that word, and its bit offset afterwards."""
            word, bit = locate_column_group(column_group, bits)
            return word, *shifts[8 * half + bit]

        def extract_biased(column_group: int, half: int) -> Expr:
            """Returns ``bias + q * 2^bit_offset``."""
            word, shift, bit_offset = locate_field(column_group, half)
            mask = (2**bits - 1 << bit_offset) * _BOTH_HALVES
            return ptx.mask_or(words[word] >> shift, mask, encode_pair(bias))

        if is_biased:
            return extract_biased
        # For each bit offset, -(bias / 2^bit_offset + zero_point).
        addends = {0: self._compute_bias_correction(row)}
        for bit_offset in sorted({bit_offset for _, bit_offset in shifts.values()} - {0}):
            adjustment = encode_pair(bias - (bias >> bit_offset))
            addends[bit_offset] = bind_value(
                ptx.fma_pairs(dtype, addends[0], encode_pair(1), adjustment)
            )

        def extract_unscaled(column_group: int, half: int) -> Expr:
            """Returns ``q - zero_point``, without rounding error."""
            *_, bit_offset = locate_field(column_group, half)
            biased, multiplier = extract_biased(column_group, half), encode_pair(2**-bit_offset)
            return ptx.fma_pairs(dtype, biased, multiplier, addends[bit_offset])

        return extract_unscaled

    def _broadcast_scale(self, row: int) -> Expr:
        """Returns the scale of ``row`` in both halves of a word, in the activations' dtype."""
        if self._float_type.name == "float16":
            return bind_value(ptx.permute_bytes(self._scales[0], 0, (0x1010, 0x3232)[row]))
        return bind_value(
            ptx.pack_pair(self._float_type.name, self.get_scale(row), self.get_scale(row))
        )


def _compute_field_shifts(bits: int, mantissa_bits: int) -> dict[int, tuple[int, int]]:
    """Maps each field's lowest bit in a half-word to (right shift, bit offset after the shift).

    A field that is inside the mantissa after the previous field's shift reuses that shift.
    """
    shifts, shift = {}, 0
    for bit in (8 * byte + field * bits for byte in range(2) for field in range(8 // bits)):
        if bit - shift + bits > mantissa_bits or bit == 8:
            shift = bit
        shifts[bit] = (shift, bit - shift)
    return shifts


Stage = Sequence[WeightRegisters]
"""One stage of a warp's weight pipeline: the registers for one k-tile of each of its tiles."""


class WarpTiles:
    """The weight tiles that one warp multiplies, for ``count`` output tiles from ``first_tile``.

    With a gated activation, each output tile has two weight tiles: gate, then up.
    """

    def __init__(self, operands: Operands, first_tile: Expr, count: int, lane: Expr) -> None:
        op = operands.op
        self._operands, self._lane = operands, lane
        # Tiles past the end repeat the last tile, and their results are not stored.
        self._tiles = [
            projection * op.output_tiles + tirx.min(first_tile + index, op.output_tiles - 1)
            for index in range(count)
            for projection in range(op.projection_count)
        ]

    def __len__(self) -> int:
        return len(self._tiles)

    def allocate_stage(self) -> Stage:
        """Returns new registers for one k-tile of each weight tile."""
        return [WeightRegisters(self._operands, tile, self._lane) for tile in self._tiles]


def load_stage(stage: Stage, k_tile: Expr) -> None:
    """Issues the global loads that fill ``stage`` with the weights of ``k_tile``."""
    for registers in stage:
        registers.load_k_tile(k_tile)


def multiply_k_tile(
    dtype: str,
    stage: Stage,
    token_tile_count: int,
    load_vector: Callable[[Expr, int], Expr],
    frag_c: Array,
) -> None:
    """Dequantizes the k-tile in ``stage`` and accumulates its product with the activations.

    Args:
        dtype: The activations' dtype.
        stage: The loaded weights.
        token_tile_count: The number of token tiles, which share the dequantized weights.
        load_vector: Maps (token tile, vector index in the k-block) to this lane's activations.
        frag_c: The accumulators, laid out as [len(stage), token_tile_count, 4].
    """
    dequantizers = [registers.make_dequantizer() for registers in stage]
    for vector in range(VECTORS_PER_K_BLOCK):
        frags_a = [
            [dequantize(2 * vector + half) for dequantize in dequantizers] for half in range(2)
        ]
        with emit_unrolled_for(token_tile_count) as token_tile:
            activations = Array.allocate(VECTOR_WORDS, "uint32")
            activations[0] = load_vector(token_tile, vector)
            for half in range(2):
                for tile, frag_a in enumerate(frags_a[half]):
                    frag_b = (activations[2 * half], activations[2 * half + 1])
                    index = (tile * token_tile_count + token_tile) * FRAG_C_SIZE
                    ptx.mma(dtype, frag_c, index, frag_a, frag_b)
