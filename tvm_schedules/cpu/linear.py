"""The fused linear kernel for CPUs: a tile's 16 rows are vector lanes, and threads split tiles."""

from collections.abc import Callable
from functools import partial

from tvm_schedules.cpu import vectors
from tvm_schedules.cpu.activations import FloatActivations, InputRow, Int8Activations, Int8Blocks
from tvm_schedules.cpu.dot import InstructionSet, select_instruction_set
from tvm_schedules.cpu.vectors import LANES, Registers
from tvm_schedules.layout import (
    BYTE_BROADCAST,
    COLUMN_GROUPS,
    TILE_ROWS,
    ceil_div,
    expand_words,
    locate_column_group,
)
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    broadcast,
    cast,
    decode_float_bits,
    emit_cpu_prefetch,
    emit_if,
    emit_if_else,
    make_constant,
    select_bits,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, Target, tirx

# The tokens whose activations stay in the L2 cache during one pass over the weights.
_PANEL_TOKENS = 64
# The software prefetch distance. The hardware prefetcher stops at page boundaries.
_PREFETCH_WORDS = 640

_TileMatmul = Callable[[Expr, Expr, int], list[Expr]]
"""Maps (tile, first token in the panel, token count) to one float32 vector for each token."""


def emit_linear(operands: Operands, target: Target) -> None:
    """Emits the kernel's body with the dot product instructions of the LLVM ``target``."""
    instruction_set = select_instruction_set(target)
    is_one_token = isinstance(operands.token_count, int) and operands.token_count == 1
    token_capacity = 1 if is_one_token else _PANEL_TOKENS
    activations: FloatActivations | Int8Activations
    if operands.op.matrix.is_quantized:
        activations = Int8Activations(operands, token_capacity)
        matmul = partial(_emit_int8_matmul, operands, activations, instruction_set)
    else:
        activations = FloatActivations(operands, token_capacity)
        matmul = partial(_emit_float_matmul, operands, activations)

    if is_one_token:
        activations.store_token(0, InputRow(operands, 0))
        with T.parallel(operands.op.output_tiles) as tile:
            _emit_output_tile(operands, matmul, tile, 0, 0, 1)
        return

    block_size = instruction_set.token_block_size
    with T.serial(ceil_div(operands.token_count, _PANEL_TOKENS)) as panel:
        panel_start = panel * _PANEL_TOKENS
        token_count = bind_value(tirx.min(operands.token_count - panel_start, _PANEL_TOKENS))
        with T.parallel(token_count) as token:
            activations.store_token(token, InputRow(operands, panel_start + token))
        with T.parallel(operands.op.output_tiles) as tile:
            emit_tokens = partial(_emit_output_tile, operands, matmul, tile, panel_start)
            with T.serial(token_count // block_size) as index:
                emit_tokens(index * block_size, block_size)
            with T.serial(token_count % block_size) as index:
                emit_tokens(token_count - 1 - index, 1)


def _emit_output_tile(
    operands: Operands,
    matmul: _TileMatmul,
    tile: Expr,
    panel_start: Expr,
    first_token: Expr,
    token_count: int,
) -> None:
    """Computes and stores ``tile`` for ``token_count`` tokens from ``first_token`` of the panel."""
    op = operands.op
    results = Array.allocate_workspace(op.projection_count * token_count * LANES, "float32")
    with T.serial(op.projection_count) as projection:
        weight_tile = projection * op.output_tiles + tile
        for index, vector in enumerate(matmul(weight_tile, first_token, token_count)):
            results[(projection * token_count + index) * LANES] = vector

    with T.serial(token_count) as index:

        def store_lanes(first_lane: Expr, lanes: int) -> None:
            accumulators = [
                results.load((projection * token_count + index) * LANES + first_lane, lanes)
                for projection in range(op.projection_count)
            ]
            token = panel_start + first_token + index
            operands.emit_epilogue(accumulators, token, tile * TILE_ROWS + first_lane, vectors.exp)

        def store_partial_tile() -> None:
            with T.serial(op.out_features % TILE_ROWS) as lane:
                store_lanes(lane, 1)

        is_full_tile = op.out_features % TILE_ROWS == 0 or tile < op.out_features // TILE_ROWS
        emit_if_else(is_full_tile, lambda: store_lanes(0, LANES), store_partial_tile)


def _emit_int8_matmul(
    operands: Operands,
    activations: Int8Activations,
    instruction_set: InstructionSet,
    tile: Expr,
    first_token: Expr,
    token_count: int,
) -> list[Expr]:
    matrix = operands.op.matrix
    weight_offset = instruction_set.get_weight_offset(matrix.bits)
    accumulators = Registers([vectors.make_zero_vector()] * token_count)
    with T.serial(matrix.group_count) as group:
        offset = matrix.get_group_offset(tile, group)
        zero_points = tirx.reinterpret("uint8x16", operands["zeros"].load(offset // 4, LANES // 4))
        negated_zero_points = bind_value(
            cast(
                make_constant(weight_offset, "int32", LANES) - cast(zero_points, "int32"), "float32"
            )
        )
        group_sums = (
            activations.group_sums[(first_token + token) * matrix.group_count + group]
            for token in range(token_count)
        )
        unscaled = Registers([negated_zero_points * broadcast(x, LANES) for x in group_sums])
        with T.serial(matrix.k_blocks_per_group) as index_in_group:
            k_block = group * matrix.k_blocks_per_group + index_in_group
            qweights = _unpack_k_block(operands, tile, k_block)
            if weight_offset:
                # Inverting a byte's highest bit subtracts 128 and gives the two's complement.
                sign_bits = make_constant(weight_offset * BYTE_BROADCAST, "uint32", LANES)
                qweights = [bind_value(qweight ^ sign_bits) for qweight in qweights]

            def accumulate(blocks: Int8Blocks) -> None:
                for token in range(token_count):
                    index = (first_token + token) * matrix.k_block_count + k_block
                    pairs = [
                        (qweight, broadcast(blocks.column_groups[index * COLUMN_GROUPS + i], LANES))
                        for i, qweight in enumerate(qweights)
                    ]
                    dot = cast(instruction_set.compute_dot(pairs, matrix.bits), "float32")
                    unscaled[token] += dot * broadcast(blocks.scales[index], LANES)

            accumulate(activations.primary)
            with emit_if(activations.has_correction(k_block, first_token, token_count)):
                accumulate(activations.correction)
        scales = bind_value(operands["scales"].load_floats(offset, LANES))
        for token in range(token_count):
            accumulators[token] += unscaled[token] * scales
    return [accumulators[token] for token in range(token_count)]


def _unpack_k_block(operands: Operands, tile: Expr, k_block: Expr) -> list[Expr]:
    """Returns one vector for each column group, with a quantized weight in each byte."""
    matrix = operands.op.matrix
    stored_words = [
        load_with_prefetch(operands["words"], matrix.get_word_offset(tile, k_block, word_index))
        for word_index in range(matrix.bits)
    ]
    words = [bind_value(word) for word in expand_words(stored_words, matrix.bits, select_bits)]
    mask = make_constant((2**matrix.bits - 1) * BYTE_BROADCAST, "uint32", LANES)
    locations = (
        locate_column_group(column_group, matrix.bits) for column_group in range(COLUMN_GROUPS)
    )
    return [bind_value(words[word_index] >> shift & mask) for word_index, shift in locations]


def _emit_float_matmul(
    operands: Operands,
    activations: FloatActivations,
    tile: Expr,
    first_token: Expr,
    token_count: int,
) -> list[Expr]:
    matrix = operands.op.matrix
    # For each token, one accumulator for the even columns and one for the odd columns.
    accumulators = Registers([vectors.make_zero_vector()] * 2 * token_count)
    with T.serial(matrix.columns // 2) as pair:
        words = load_with_prefetch(operands["words"], matrix.get_word_offset(tile, 0, pair))
        for half in range(2):
            weights = bind_value(decode_float_bits(words >> 16 * half, operands.op.dtype))
            for token in range(token_count):
                x = activations.values[(first_token + token) * matrix.columns + 2 * pair + half]
                accumulators[2 * token + half] += weights * broadcast(x, LANES)
    return [accumulators[2 * token] + accumulators[2 * token + 1] for token in range(token_count)]


def load_with_prefetch(words: Array, offset: Expr) -> Expr:
    """Returns the 16 words (one cache line) at ``offset``, and prefetches a later cache line."""
    emit_cpu_prefetch(words.get_address(offset + _PREFETCH_WORDS))
    return bind_value(words.load(offset, LANES))
