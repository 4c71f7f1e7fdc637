"""The prologue of the CPU linear kernel: the norm, the gather, and conversion to int8 or float."""

from collections.abc import Callable

from tvm_schedules.cpu import vectors
from tvm_schedules.cpu.dot import INT8_MAX
from tvm_schedules.cpu.vectors import Registers
from tvm_schedules.layout import COLUMN_GROUPS, COLUMN_OF_BYTE, K_BLOCK_SIZE
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    broadcast,
    cast,
    emit_if_else,
    make_constant,
    shuffle_lanes,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, tirx

# A k-block has an outlier if its absmax exceeds the token's geometric mean absmax by this factor.
_OUTLIER_RATIO = 2.0


class InputRow:
    """The input of one ``token`` after the op's norm, in the order of the matrix's columns."""

    def __init__(self, operands: Operands, token: Expr) -> None:
        self._operands, op = operands, operands.op
        self._start = operands.get_input_offset(token)
        self._mean = self._inverse_rms = None
        if op.layer_norm:
            self._mean, self._inverse_rms = operands.compute_layer_norm_statistics(
                self._sum_row(lambda x: x), self._sum_row(lambda x: x * x)
            )
        elif op.norm_eps is not None:
            self._inverse_rms = operands.compute_inverse_rms(self._sum_row(lambda x: x * x))
        self._gathered = self._gather_columns() if op.matrix.is_permuted else None

    def _load_input(self, name: str, k_block: Expr) -> Expr:
        start = self._start if name == "x" else 0
        return self._operands[name].load_floats(start + k_block * K_BLOCK_SIZE, K_BLOCK_SIZE)

    def _sum_row(self, compute_term: Callable[[Expr], Expr]) -> Expr:
        sums = Registers([make_constant(0, "float32", K_BLOCK_SIZE)])
        with T.serial(self._operands.op.matrix.k_block_count) as k_block:
            sums[0] += compute_term(bind_value(self._load_input("x", k_block)))
        return vectors.sum_lanes(sums[0])

    def _load_normalized(self, k_block: Expr) -> Expr:
        x = self._load_input("x", k_block)
        if self._inverse_rms is None:
            return x
        factor = broadcast(self._inverse_rms, K_BLOCK_SIZE)
        weight = self._load_input("norm_weight", k_block)
        if self._mean is None:
            return x * weight * factor
        centered = x - broadcast(self._mean, K_BLOCK_SIZE)
        return centered * weight * factor + self._load_input("norm_bias", k_block)

    def _gather_columns(self) -> Array:
        """Returns the normalized row as float32, in the order of the matrix's permutation."""
        matrix = self._operands.op.matrix
        # One allocation holds the result and then the unpermuted row, so TVM cannot overlay them.
        rows = Array.allocate_workspace(2 * matrix.columns, "float32")
        with T.serial(matrix.k_block_count) as k_block:
            rows[matrix.columns + k_block * K_BLOCK_SIZE] = self._load_normalized(k_block)
        with T.serial(matrix.columns) as column:
            rows[column] = rows[matrix.columns + self._operands["permutation"][column]]
        return rows

    def load_k_block(self, k_block: Expr) -> Expr:
        """Returns the 32 columns of ``k_block`` as a float32 vector."""
        if self._gathered is None:
            return bind_value(self._load_normalized(k_block))
        return bind_value(self._gathered.load(k_block * K_BLOCK_SIZE, K_BLOCK_SIZE))


class FloatActivations:
    """A workspace of float32 activations [token_capacity, columns], for 16-bit weights."""

    def __init__(self, operands: Operands, token_capacity: int) -> None:
        self._matrix = operands.op.matrix
        self.values = Array.allocate_workspace(token_capacity * self._matrix.columns, "float32")

    def store_token(self, token: Expr, input_row: InputRow) -> None:
        """Copies ``input_row`` to row ``token`` of the workspace."""
        with T.serial(self._matrix.k_block_count) as k_block:
            offset = token * self._matrix.columns + k_block * K_BLOCK_SIZE
            self.values[offset] = input_row.load_k_block(k_block)


class Int8Blocks:
    """A workspace of ``k_block_count`` symmetrically quantized k-blocks.

    Attributes:
        column_groups: Four int8 values per word, in the weights' byte order; [k_block_count, 8].
        scales: float32 [k_block_count].
    """

    def __init__(self, k_block_count: int) -> None:
        self.column_groups = Array.allocate_workspace(k_block_count * COLUMN_GROUPS, "uint32")
        self.scales = Array.allocate_workspace(k_block_count, "float32")

    def quantize(self, index: Expr, x: Expr, absmax: Expr) -> Expr:
        """Stores the vector ``x`` as k-block ``index``, and returns its dequantized value."""
        scale = bind_value(absmax * (1 / INT8_MAX))
        rounded = bind_value(tirx.nearbyint(x * broadcast(INT8_MAX / absmax, K_BLOCK_SIZE)))
        order = [4 * group + column for group in range(COLUMN_GROUPS) for column in COLUMN_OF_BYTE]
        int8_values = shuffle_lanes([cast(cast(rounded, "int32"), "int8")], order)
        self.column_groups[index * COLUMN_GROUPS] = tirx.reinterpret(
            f"uint32x{COLUMN_GROUPS}", int8_values
        )
        self.scales[index] = scale
        return bind_value(rounded * broadcast(scale, K_BLOCK_SIZE))


class Int8Activations:
    """A workspace of int8 activations for ``token_capacity`` tokens, for integer dot products.

    A k-block with an outlier has a large scale, and a few such k-blocks cause most of the error.
    Their rounding error is therefore quantized as a *correction*, which is multiplied too. If the
    op feeds a router, every k-block has a correction.

    Attributes:
        primary: The quantized activations, [token_capacity, k_blocks].
        correction: The quantized rounding errors, with a scale of 0 where there is no correction.
        group_sums: The factor of each zero point, [token_capacity, groups]. It sums the rounded
            activations, so that its rounding error cancels that of the dot products.
    """

    def __init__(self, operands: Operands, token_capacity: int) -> None:
        self._matrix, self._token_capacity = operands.op.matrix, token_capacity
        self._outlier_ratio = 0.0 if operands.op.feeds_router else _OUTLIER_RATIO
        k_block_count = token_capacity * self._matrix.k_block_count
        self.primary, self.correction = Int8Blocks(k_block_count), Int8Blocks(k_block_count)
        self._outlier_flags = Array.allocate_workspace(k_block_count, "uint8")
        self.group_sums = Array.allocate_workspace(
            token_capacity * self._matrix.group_count, "float32"
        )

    def has_correction(self, k_block: Expr, first_token: Expr, token_count: int) -> Expr:
        """Returns whether ``k_block`` has a correction in any of ``token_count`` tokens.

        The other tokens' corrections add exactly 0, so no token's result depends on its batch.
        """
        flags = self._outlier_flags.load(k_block * self._token_capacity + first_token, token_count)
        return tirx.reinterpret(f"uint{8 * token_count}", flags) != 0

    def store_token(self, token: Expr, input_row: InputRow) -> None:
        """Quantizes ``input_row`` into row ``token`` of the workspace."""
        matrix = self._matrix
        absmax_values, outlier_threshold = self._compute_absmax(input_row)
        with T.serial(matrix.group_count) as group:
            group_sum = Registers([make_constant(0, "float32", K_BLOCK_SIZE)])
            with T.serial(matrix.k_blocks_per_group) as index_in_group:
                k_block = group * matrix.k_blocks_per_group + index_in_group
                x, absmax = input_row.load_k_block(k_block), bind_value(absmax_values[k_block])
                index = token * matrix.k_block_count + k_block
                has_outlier = absmax > outlier_threshold
                dequantized = self.primary.quantize(index, x, absmax)
                group_sum[0] += dequantized
                flag_index = k_block * self._token_capacity + token
                self._outlier_flags[flag_index] = cast(has_outlier, "uint8")

                def store_correction() -> None:
                    # Slightly more than half the scale, because the subtraction rounds too.
                    max_error = absmax * (0.501 / INT8_MAX)
                    group_sum[0] += self.correction.quantize(index, x - dequantized, max_error)

                def clear_correction() -> None:
                    self.correction.scales[index] = make_constant(0, "float32")

                emit_if_else(has_outlier, store_correction, clear_correction)
            self.group_sums[token * matrix.group_count + group] = vectors.sum_lanes(group_sum[0])

    def _compute_absmax(self, input_row: InputRow) -> tuple[Array, Expr]:
        """Returns each k-block's absmax, and the absmax above which a k-block has an outlier."""
        k_block_count = self._matrix.k_block_count
        absmax_values = Array.allocate_workspace(k_block_count, "float32")
        # A float's bit pattern approximates its logarithm, so the mean gives the geometric mean.
        bits_sum = Registers([make_constant(0, "int32")])
        with T.serial(k_block_count) as k_block:
            absmax = vectors.reduce_lanes(tirx.max, tirx.abs(input_row.load_k_block(k_block)))
            absmax_values[k_block] = tirx.max(absmax, 1e-20)
            bits_sum[0] += tirx.reinterpret("int32", absmax_values[k_block]) >> 16
        mean_bits = tirx.truncdiv(bits_sum[0], k_block_count) << 16
        return absmax_values, bind_value(
            tirx.reinterpret("float32", mean_bits) * self._outlier_ratio
        )
