"""A quantized weight matrix, and the unpacking of its integers from 32-bit words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_ROWS_PER_CHUNK = 2048


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """``weight = (codes - zeros) * scales``, with one scale and zero-point per group of a row."""

    codes: np.ndarray
    """The quantized weights: uint8 [out_features, in_features], from 0 to ``2**bits - 1``."""
    scales: np.ndarray
    """float16 [out_features, num_groups]."""
    zeros: np.ndarray
    """The zero-points: uint8 [out_features, num_groups], from 0 to ``2**bits - 1``."""
    bits: int
    permutation: np.ndarray | None = None
    """int32 [in_features]: the input feature of each column of ``codes``. None means in order."""

    @property
    def group_size(self) -> int:
        """The number of adjacent columns that share a scale and a zero-point."""
        return self.codes.shape[1] // self.scales.shape[1]

    def iter_row_chunks(self) -> Iterator[Self]:
        """Yields views of consecutive rows, to bound the memory of temporary arrays."""
        for start in range(0, len(self.codes), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            yield replace(
                self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows]
            )

    def dequantize(self) -> np.ndarray:
        """Returns the weights as float32 [out_features, in_features], without rounding error."""
        weight = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        weight -= self.zeros[..., None]
        weight *= self.scales[..., None].astype(np.float32)
        return self.restore_column_order(weight.reshape(self.codes.shape))

    def restore_column_order(self, values: np.ndarray) -> np.ndarray:
        """Reorders the last axis of ``values`` from the columns of ``codes`` to input features."""
        if self.permutation is None:
            return values
        return values.take(np.argsort(self.permutation), axis=-1)


def sort_columns_by_group(group_indices: np.ndarray) -> np.ndarray:
    """Returns the int32 permutation that makes each group of ``group_indices`` contiguous."""
    return np.argsort(group_indices, kind="stable").astype(np.int32)


def unpack_rows(packed: np.ndarray, bits: int, column_count: int) -> np.ndarray:
    """Unpacks int32 [row_count, word_count] to uint8 [row_count, column_count].

    Each row of ``packed`` is a little-endian bit stream of ``bits``-bit unsigned integers.
    """
    row_bytes = np.ascontiguousarray(packed, dtype="<i4").view(np.uint8)
    if padding := -row_bytes.shape[1] % bits:
        row_bytes = np.pad(row_bytes, ((0, 0), (0, padding)))
    # Eight values occupy exactly `bits` bytes.
    byte_groups = row_bytes.reshape(-1, bits)
    values = np.empty((len(byte_groups), 8), np.uint8)
    for index in range(8):
        byte_index, shift = divmod(index * bits, 8)
        value = byte_groups[:, byte_index] >> shift
        if shift + bits > 8:
            value |= byte_groups[:, byte_index + 1] << (8 - shift)
        values[:, index] = value
    values &= (1 << bits) - 1
    return values.reshape(len(packed), -1)[:, :column_count]


def unpack_zero_points(packed: np.ndarray | None, bits: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the zero-points of a matrix as uint8 of ``shape``, [out_features, num_groups].

    ``packed`` is int32 [word_count, num_groups], packed along the output channels. It is None for
    symmetric quantization, where every zero-point is ``2 ** (bits - 1)``.
    """
    if packed is None:
        return np.full(shape, 1 << (bits - 1), np.uint8)
    return np.ascontiguousarray(unpack_rows(packed.T, bits, shape[0]).T)
