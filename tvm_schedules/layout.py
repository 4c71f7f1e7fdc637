"""The packed weight layout, which is the same for every target.

A matrix is divided into *tiles* of 16 rows and *k-blocks* of 32 columns. One row of a k-block fills
exactly ``bits`` 32-bit words, and the 16 rows of a tile are the innermost axis::

    words   uint32  [tiles, k_blocks, bits, 16]
    scales  float16 [tiles, groups, 16]
    zeros   uint32  [tiles, groups, 4]          one byte per row

- On a CPU, 16 consecutive words are one vector with a row in each lane.
- On a GPU, lane (g, t) of a warp reads rows 2g and 2g + 1 of k-block t in 8-byte loads, which is an
  A operand of ``mma.m16n8k16``.
- Matrices are concatenated and split along axis 0 (at tiles) or axis 1 (at quantization groups).

A *column group* is four adjacent columns. It occupies the same bit field in each of a word's four
bytes, in column order 0, 2, 1, 3. One mask then gives a CPU four bytes for a dot product, and a GPU
two adjacent columns in the halves of a register. With 3 and 6 bits, two bits of each byte are
spare; those of three stored words form a fourth word::

    stored byte    word 0: a a . . . . . .    word 1: b b . . . . . .    word 2: c c . . . . . .
    fourth word            - - c c b b a a

16-bit matrices use the same tiles with two floats per word, and have no scales or zero points.

The columns of a matrix from GPTQ with ``desc_act`` are sorted by quantization group. Its array
``permutation`` gives the input feature that each stored column multiplies.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

LAYOUT_VERSION = 1
"""Stored with converted weights and compiled libraries. Increment it when the layout changes."""

TILE_ROWS = 16
K_BLOCK_SIZE = 32
"""The number of columns in a k-block."""
COLUMN_GROUPS = K_BLOCK_SIZE // 4
"""The number of column groups in a k-block."""
COLUMN_OF_BYTE = (0, 2, 1, 3)
"""For each byte of a word, the column of a column group that it holds."""
FLOAT_BITS = 16
INTEGER_BITS = (2, 3, 4, 6, 8)
BYTE_BROADCAST = 0x01010101
"""Multiplying a byte by this repeats it in the four bytes of a word."""


def to_numpy_dtype(dtype: str) -> np.dtype:
    """Returns the NumPy dtype for a TVM dtype name, including ``bfloat16``."""
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def count_array_bytes(shape: Sequence[int], dtype: str) -> int:
    """Returns the size in bytes of an array of ``shape`` and ``dtype``."""
    return math.prod(shape) * to_numpy_dtype(dtype).itemsize


def ceil_div(value: Any, divisor: int) -> Any:
    """Returns ``value / divisor`` rounded up, for an integer or a TensorIR expression."""
    return (value + (divisor - 1)) // divisor


@dataclass(frozen=True)
class MatrixFormat:
    """The shape and quantization of a packed weight matrix.

    Attributes:
        rows: The number of output features.
        columns: The number of input features.
        bits: The bits per weight: one of ``INTEGER_BITS``, or ``FLOAT_BITS``.
        group_size: The number of columns that share a scale and a zero point.
        permutation_count: 0 if the columns are in the order of the input features. Otherwise the
            number of equal row ranges that have their own order: 1, or one for each expert.
    """

    rows: int
    columns: int
    bits: int
    group_size: int
    permutation_count: int = 0

    def __post_init__(self) -> None:
        if self.bits not in (supported_bits := (*INTEGER_BITS, FLOAT_BITS)):
            raise ValueError(f"No kernel for {self.bits}-bit weights; use one of {supported_bits}.")
        if self.group_size % K_BLOCK_SIZE or self.columns % self.group_size:
            raise ValueError(
                f"Invalid group_size {self.group_size}; use a multiple of {K_BLOCK_SIZE} "
                f"that divides the {self.columns} columns."
            )
        if self.is_permuted and not self.is_quantized:
            raise ValueError("No kernel permutes the columns of 16-bit weights; reorder them.")

    @classmethod
    def make_float_format(cls, rows: int, columns: int) -> "MatrixFormat":
        """Returns the format of a [rows, columns] matrix of 16-bit floats."""
        return cls(rows, columns, FLOAT_BITS, columns)

    @property
    def is_quantized(self) -> bool:
        """Whether the weights are integers with scales and zero points."""
        return self.bits != FLOAT_BITS

    @property
    def is_permuted(self) -> bool:
        """Whether the kernels gather their input through the array ``permutation``."""
        return self.permutation_count > 0

    @property
    def tile_count(self) -> int:
        """The number of tiles. The last one may be padded."""
        return ceil_div(self.rows, TILE_ROWS)

    @property
    def k_block_count(self) -> int:
        """The number of k-blocks in a row."""
        return self.columns // K_BLOCK_SIZE

    @property
    def group_count(self) -> int:
        """The number of quantization groups in a row."""
        return self.columns // self.group_size

    @property
    def k_blocks_per_group(self) -> int:
        """The number of k-blocks in a quantization group."""
        return self.group_size // K_BLOCK_SIZE

    @property
    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each packed array, in the order of the kernels' parameters."""
        arrays: dict[str, tuple[tuple[int, ...], str]] = {
            "words": ((self.tile_count, self.k_block_count, self.bits, TILE_ROWS), "uint32")
        }
        if self.is_quantized:
            arrays["scales"] = ((self.tile_count, self.group_count, TILE_ROWS), "float16")
            arrays["zeros"] = ((self.tile_count, self.group_count, TILE_ROWS // 4), "uint32")
        if self.is_permuted:
            arrays["permutation"] = ((self.permutation_count, self.columns), "int32")
        return arrays

    @property
    def nbytes(self) -> int:
        """The total size of the packed arrays."""
        return sum(count_array_bytes(*spec) for spec in self.arrays.values())

    def stack_experts(self, expert_count: int) -> "MatrixFormat":
        """Returns the format of ``expert_count`` such matrices, concatenated along the rows."""
        permutation_count = self.permutation_count * expert_count
        return replace(self, rows=self.rows * expert_count, permutation_count=permutation_count)

    def split_experts(self, expert_count: int) -> "MatrixFormat":
        """Returns the format of one of the ``expert_count`` matrices that this one concatenates."""
        return replace(
            self, rows=self.rows // expert_count, permutation_count=int(self.is_permuted)
        )

    def get_word_offset(self, tile: Any, k_block: Any, word_index: Any = 0) -> Any:
        """Returns the flat offset of ``words[tile, k_block, word_index, 0]``."""
        return ((tile * self.k_block_count + k_block) * self.bits + word_index) * TILE_ROWS

    def get_group_offset(self, tile: Any, group: Any) -> Any:
        """Returns the flat offset of ``scales[tile, group, 0]``; in ``zeros``, it counts bytes."""
        return (tile * self.group_count + group) * TILE_ROWS


def locate_column_group(column_group: Any, bits: int) -> tuple[Any, Any]:
    """Returns where a column group is: an index into ``expand_words``, and a shift in bits."""
    fields_per_byte = 8 // bits
    return column_group // fields_per_byte, column_group % fields_per_byte * bits


def expand_words(stored_words: Sequence[Any], bits: int, select: Callable[..., Any]) -> list[Any]:
    """Returns the stored words of one k-block row, and those assembled from their spare bits.

    Args:
        stored_words: ``bits`` uint32 values.
        bits: The bits per weight.
        select: ``select(mask, a, b)`` takes the bits of ``mask`` from a and the others from b.
    """
    if not _has_spare_bits(bits):
        return list(stored_words)
    words = []
    for start in range(0, bits, 3):
        a, b, c = stored_words[start : start + 3]
        fourth = select(
            0x0F * BYTE_BROADCAST, select(0x03 * BYTE_BROADCAST, a >> 6, b >> 4), c >> 2
        )
        words += [a, b, c, fourth]
    return words


def pack_quantized(
    qweight: np.ndarray, scales: np.ndarray, zeros: np.ndarray, bits: int
) -> dict[str, np.ndarray]:
    """Packs the matrix ``(qweight - zeros) * scales`` into the arrays of its ``MatrixFormat``.

    Args:
        qweight: The quantized weights, uint8 [rows, columns].
        scales: float16 [rows, groups].
        zeros: The zero points, uint8 [rows, groups].
        bits: The bits per weight.

    Raises:
        ValueError: A quantized weight or a zero point needs more than ``bits`` bits.
        TypeError: ``scales`` or ``zeros`` has a dtype that would be rounded.
    """
    if (max_value := int(max(qweight.max(), zeros.max()))) >> bits:
        raise ValueError(
            f"The quantized weight or zero point {max_value} does not fit {bits} bits; "
            "pass the bit width that the matrix was quantized with."
        )
    row_count = qweight.shape[0]
    column_groups = np.ascontiguousarray(qweight, np.uint8).view("<u4")
    middle_bytes_swapped = (
        column_groups & 0xFF0000FF
        | column_groups >> 8 & 0x0000FF00
        | column_groups << 8 & 0x00FF0000
    )
    fields = middle_bytes_swapped.reshape(row_count, -1, 8 // bits)
    words = fields[..., 0].copy()
    for field in range(1, 8 // bits):
        words |= fields[..., field] << field * bits
    if _has_spare_bits(bits):
        # Distributes every fourth word over the spare bits of the three before it.
        words = words.reshape(row_count, -1, 4)
        spare_mask = 0xC0 * BYTE_BROADCAST
        words = np.stack(
            [words[..., i] | words[..., 3] << 6 - 2 * i & spare_mask for i in range(3)], -1
        )
    return {
        "words": _tile_rows(words.reshape(row_count, -1, bits)),
        "scales": _tile_rows(scales.astype(np.float16, casting="safe")),
        "zeros": _tile_rows(zeros.astype(np.uint8, casting="safe")).view("<u4"),
    }


def pack_floats(weight: np.ndarray) -> dict[str, np.ndarray]:
    """Packs ``weight`` [rows, columns], which must have the activations' 16-bit dtype."""
    pairs = np.ascontiguousarray(weight).view("<u4")
    return {"words": _tile_rows(pairs.reshape(len(weight), -1, FLOAT_BITS))}


def _has_spare_bits(bits: int) -> bool:
    return 8 % bits != 0


def _tile_rows(array: np.ndarray) -> np.ndarray:
    """Rearranges [rows, ...] to [tiles, ..., 16], padding the last tile with zeros."""
    padding_rows = -len(array) % TILE_ROWS
    if padding_rows:
        array = np.concatenate([array, np.zeros((padding_rows, *array.shape[1:]), array.dtype)])
    tiled = array.reshape(-1, TILE_ROWS, *array.shape[1:])
    return np.ascontiguousarray(np.moveaxis(tiled, 1, -1))
