"""The fused linear kernel for GPUs that have no specialized one. It is not tuned."""

from collections.abc import Callable, Mapping, Sequence

from tvm_schedules.layout import (
    COLUMN_OF_BYTE,
    K_BLOCK_SIZE,
    TILE_ROWS,
    MatrixFormat,
    expand_words,
    locate_column_group,
)
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    cast,
    decode_float_bits,
    emit_if,
    emit_shared_memory_barrier,
    make_constant,
    select_bits,
    sum_exprs,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, tirx

# The threads that split one row's columns. With 16 rows, a block has the 128 threads that every
# target allows.
_K_SPLITS = 8
_THREAD_COUNT = _K_SPLITS * TILE_ROWS

ElementLoader = Callable[[Expr, Expr, Expr], Expr]
"""Maps (tile, k-block or group, flat index inside it) to an element of a packed array."""


def dequantize_weight(
    matrix: MatrixFormat, dtype: str, loaders: Mapping[str, ElementLoader], row: Expr, column: Expr
) -> Expr:
    """Returns ``weight[row, column]`` in float32.

    Args:
        matrix: The format of the packed arrays.
        dtype: The dtype of the weights if they are not quantized.
        loaders: The loader of each packed array, by array name.
        row: The output feature.
        column: The input feature.
    """
    tile, tile_row = row // TILE_ROWS, row % TILE_ROWS
    k_block, block_column = column // K_BLOCK_SIZE, column % K_BLOCK_SIZE

    def load_word(index: Expr) -> Expr:
        return loaders["words"](tile, k_block, index * TILE_ROWS + tile_row)

    if not matrix.is_quantized:
        return _decode_half(load_word(block_column // 2), block_column % 2, dtype)

    bits = matrix.bits
    words = expand_words([load_word(index) for index in range(bits)], bits, select_bits)
    word_index, shift = locate_column_group(block_column // 4, bits)
    byte_of_column = [COLUMN_OF_BYTE.index(index) for index in range(4)]
    shift = shift + 8 * _select_by_index(byte_of_column, block_column % 4)
    mask = make_constant(2**bits - 1, "uint32")
    qweight = _select_by_index(words, word_index) >> cast(shift, "uint32") & mask
    group = column // matrix.group_size
    zeros_word = loaders["zeros"](tile, group, tile_row // 4)
    zero_point = zeros_word >> cast(tile_row % 4 * 8, "uint32") & 0xFF
    centered = cast(cast(qweight, "int32") - cast(zero_point, "int32"), "float32")
    return centered * cast(loaders["scales"](tile, group, tile_row), "float32")


def _select_by_index(options: Sequence[Expr], index: Expr) -> Expr:
    selected = options[0]
    for option_index, option in enumerate(options[1:], 1):
        selected = tirx.Select(index == option_index, option, selected)
    return selected


def _decode_half(word: Expr, half_index: Expr, dtype: str) -> Expr:
    """Converts one half of ``word`` to float32. Some targets have no integers below 32 bits."""
    bits = word >> cast(half_index * 16, "uint32")
    if dtype == "bfloat16":
        return decode_float_bits(bits, dtype)
    sign = tirx.Select((bits & 0x8000) != 0, -1.0, 1.0)
    exponent, fraction = bits >> 10 & 0x1F, bits & 0x3FF
    normal = tirx.reinterpret("float32", (exponent + 112) << 23 | fraction << 13)
    return sign * tirx.Select(exponent == 0, cast(fraction, "float32") * 2.0**-24, normal)


def emit_linear(operands: Operands) -> None:
    """Emits the kernel's body, with one block per tile and token (or row of routing metadata)."""
    # WebGPU leaves a kernel only two grid axes.
    with (
        operands.iterate_experts("blockIdx.y") as expert_operands,
        T.launch_thread("blockIdx.x", operands.op.output_tiles) as tile,
        T.launch_thread("threadIdx.x", _THREAD_COUNT) as thread,
    ):
        if operands.op.routing is None:
            with T.launch_thread("blockIdx.y", expert_operands.token_count) as token:
                _emit_tile(expert_operands, tile, token, thread)
        else:
            with T.serial(expert_operands.token_count) as token:
                _emit_tile(expert_operands, tile, token, thread)
                emit_shared_memory_barrier()


def _compute_layer_norm_statistics(
    operands: Operands, token: Expr, thread: Expr
) -> tuple[Expr, Expr]:
    """Returns, in every thread, the mean of the input of ``token`` and LayerNorm's factor."""
    # Thread i sums column i of every k-block, and then the squares.
    lane_sums = Array.allocate(2 * K_BLOCK_SIZE, "float32", "shared")
    with emit_if(thread < K_BLOCK_SIZE):
        sums = Array.allocate_filled(2, make_constant(0, "float32"))
        with T.serial(operands.op.matrix.k_block_count) as k_block:
            offset = operands.get_input_offset(token) + k_block * K_BLOCK_SIZE + thread
            x = bind_value(operands["x"].load_floats(offset))
            sums[0] += x
            sums[1] += x * x
        lane_sums[thread], lane_sums[K_BLOCK_SIZE + thread] = sums[0], sums[1]
    emit_shared_memory_barrier()
    total, sum_of_squares = (
        bind_value(sum_exprs([lane_sums[start + lane] for lane in range(K_BLOCK_SIZE)]))
        for start in (0, K_BLOCK_SIZE)
    )
    return operands.compute_layer_norm_statistics(total, sum_of_squares)


def _emit_tile(operands: Operands, tile: Expr, token: Expr, thread: Expr) -> None:
    op, matrix = operands.op, operands.op.matrix
    loaders: dict[str, ElementLoader] = {
        "words": lambda tile, k_block, i: operands["words"][
            matrix.get_word_offset(tile, k_block) + i
        ],
        "scales": lambda tile, group, i: operands["scales"][
            matrix.get_group_offset(tile, group) + i
        ],
        "zeros": lambda tile, group, i: operands["zeros"][
            matrix.get_group_offset(tile, group) // 4 + i
        ],
    }
    if op.layer_norm:
        mean, inverse_deviation = _compute_layer_norm_statistics(operands, token, thread)
    has_rms_norm = op.norm_eps is not None and not op.layer_norm
    # One accumulator for each projection, then one for the RMSNorm's sum of squares.
    accumulator_count = op.projection_count + has_rms_norm
    partial_sums = Array.allocate(accumulator_count * _THREAD_COUNT, "float32", "shared")
    accumulators = Array.allocate_filled(accumulator_count, make_constant(0, "float32"))
    row, k_split = tile * TILE_ROWS + thread % TILE_ROWS, thread // TILE_ROWS
    with T.serial((matrix.k_block_count - k_split + _K_SPLITS - 1) // _K_SPLITS) as iteration:
        with T.unroll(K_BLOCK_SIZE) as block_column:
            column = (iteration * _K_SPLITS + k_split) * K_BLOCK_SIZE + block_column
            feature = bind_value(operands["permutation"][column]) if matrix.is_permuted else column
            x = bind_value(operands["x"].load_floats(operands.get_input_offset(token) + feature))
            if op.layer_norm:
                x = (x - mean) * inverse_deviation * operands["norm_weight"].load_floats(feature)
                x = x + operands["norm_bias"].load_floats(feature)
            elif has_rms_norm:
                accumulators[op.projection_count] += x * x
                x = x * operands["norm_weight"].load_floats(feature)
            for projection in range(op.projection_count):
                weight_row = projection * op.out_features + row
                weight = dequantize_weight(matrix, op.dtype, loaders, weight_row, column)
                accumulators[projection] += x * weight
    for index in range(accumulator_count):
        partial_sums[index * _THREAD_COUNT + thread] = accumulators[index]
    emit_shared_memory_barrier()
    with emit_if(tirx.all(k_split == 0, row < op.out_features)):
        results = [
            sum_exprs(
                [partial_sums[start + split * TILE_ROWS + thread] for split in range(_K_SPLITS)]
            )
            for start in range(0, accumulator_count * _THREAD_COUNT, _THREAD_COUNT)
        ]
        if has_rms_norm:
            inverse_rms = operands.compute_inverse_rms(results.pop())
            results = [value * inverse_rms for value in results]
        operands.emit_epilogue(results, token, row)
