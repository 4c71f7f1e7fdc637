"""The embedding lookup on packed weights, for every target."""

from tvm import te

from tvm_schedules.layout import TILE_ROWS, MatrixFormat
from tvm_schedules.portable.linear import ElementLoader, dequantize_weight
from tvm_schedules.tir.builder import Expr, cast


def lookup_embedding(
    matrix: MatrixFormat, dtype: str, token_ids: te.Tensor, *packed_arrays: te.Tensor
) -> te.Tensor:
    """Returns the dequantized rows ``token_ids`` [...] as [..., columns] of ``dtype``.

    ``packed_arrays`` are in the order of the format. The target's default schedule applies.
    """

    def make_loader(array: te.Tensor) -> ElementLoader:
        if len(array.shape) == 3:
            return array
        return lambda tile, k_block, i: array[tile, k_block, i // TILE_ROWS, i % TILE_ROWS]

    loaders = dict(zip(matrix.arrays, map(make_loader, packed_arrays), strict=True))

    def compute_element(*indices: Expr) -> Expr:
        row, column = token_ids[indices[:-1]], cast(indices[-1], "int32")
        return cast(dequantize_weight(matrix, dtype, loaders, row, column), dtype)

    shape = (*token_ids.shape, matrix.columns)
    return te.compute(shape, compute_element, name="omniquant_embedding")
