"""The memory-bound kernels on the float tensor cores, for one token and for a small batch.

A block computes ``tiles`` output tiles. Its warps split K, taking k-tiles round-robin, and reduce
their partial sums through shared memory::

                                  k-tile 0   k-tile 1   ...   k-tile `warps`   ...
                                +----------+----------+-----+----------------+----
    block 0, `tiles` x 16 rows  |  warp 0  |  warp 1  | ... |     warp 0     |
                                +----------+----------+-----+----------------+----
    block 1, `tiles` x 16 rows  |  warp 0  |  warp 1  | ... |     warp 0     |

    lane (g, t) = (lane // 4, lane % 4): rows 2g and 2g + 1, k-block t of the warp's k-tile

Each warp keeps ``depth`` k-tiles of weights in flight, in registers. The small-batch kernel
repeats these blocks for every 8, 16 or 32 tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.config import MAX_DIRECT_TOKENS, SplitKConfig, reads_input_directly
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.fragments import Stage, WarpTiles, load_stage, multiply_k_tile
from tvm_schedules.cuda.prologue import (
    DirectActivations,
    SharedActivations,
    get_b_tile_offset,
    get_vector_offset,
)
from tvm_schedules.cuda.registers import allocate_accumulators, warp_reduce_sum
from tvm_schedules.cuda.tiling import (
    FRAG_C_SIZE,
    K_BLOCKS_PER_K_TILE,
    TILE_TOKENS,
    VECTOR_WORDS,
    VECTORS_PER_K_BLOCK,
    WARP_SIZE,
    count_k_tiles,
)
from tvm_schedules.layout import COLUMN_GROUPS, TILE_ROWS, ceil_div
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    emit_if,
    emit_shared_memory_barrier,
    make_constant,
    sum_exprs,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, emit_unrolled_for, launch_with_bounds, tirx


class _SplitKBlock:
    """The weight pipeline and the cross-warp reduction, which both kernels use.

    With ``defers_norm``, the epilogue applies RMSNorm's factor.
    """

    def __init__(
        self,
        operands: Operands,
        config: SplitKConfig,
        row_block: Expr,
        thread_index: Expr,
        token_count: int,
        defers_norm: bool = False,
    ) -> None:
        self._defers_norm = defers_norm
        self._operands, self._config, self._token_count = operands, config, token_count
        self._first_tile = row_block * config.tiles
        self._k_tile_count = count_k_tiles(operands.op.matrix)
        self._iteration_count = ceil_div(self._k_tile_count, config.warps)
        self._thread_index, self._warp = thread_index, thread_index // WARP_SIZE
        self.lane = thread_index % WARP_SIZE
        self.tiles = WarpTiles(operands, self._first_tile, config.tiles, self.lane)
        # A kernel has one dynamic allocation, which the one-token kernel uses for the activations.
        self._scope = "shared" if token_count == 1 else "shared.dyn"
        # Every dynamic allocation is uint32: extern arrays with the same name must have the same
        # type, and TVM chooses the names for each kernel independently.
        self._squares_offset = config.count_partial_sums(operands.op, token_count)
        square_count = config.warps * token_count if defers_norm else 0
        self._partial_sums = Array.allocate(
            self._squares_offset + square_count, "uint32", self._scope
        )
        self.k_tiles = [index * config.warps + self._warp for index in range(self._iteration_count)]
        # The weight loads do not depend on the activations, so the first ones are issued here.
        stage_count = min(config.depth, self._iteration_count)
        self._stages = [self.tiles.allocate_stage() for _ in range(stage_count)]
        for iteration, stage in enumerate(self._stages):
            with self._guard_k_tile(iteration) as k_tile:
                load_stage(stage, k_tile)

    @contextmanager
    def _guard_k_tile(self, iteration: Expr) -> Iterator[Expr]:
        """Yields this warp's k-tile for ``iteration``, under a bounds check."""
        k_tile = iteration * self._config.warps + self._warp
        with emit_if(k_tile < self._k_tile_count):
            yield k_tile

    def emit_main_loop(self, multiply_stage: Callable[[Stage, Expr], None]) -> None:
        """Calls ``multiply_stage(stage, k_tile)`` for each k-tile, then reloads that stage."""
        stage_count, warp_count = len(self._stages), self._config.warps
        # In these rounds every warp has a k-tile for every stage, so no mma needs a bounds check.
        round_count = self._k_tile_count // (stage_count * warp_count)
        if round_count:
            with T.serial(round_count, unroll=False) as round_index:
                for index, stage in enumerate(self._stages):
                    iteration = round_index * stage_count + index
                    multiply_stage(stage, iteration * warp_count + self._warp)
                    if index + stage_count < self._iteration_count:
                        with self._guard_k_tile((round_index + 1) * stage_count + index) as k_tile:
                            load_stage(stage, k_tile)
        tail_iterations = range(round_count * stage_count, self._iteration_count)
        for iteration, stage in zip(tail_iterations, self._stages, strict=False):
            with self._guard_k_tile(iteration) as k_tile:
                multiply_stage(stage, k_tile)

    def _get_partial_sum_index(self, warp: Expr, tile: Expr, token: Expr, row: Expr) -> Expr:
        index = ((warp * len(self.tiles) + tile) * self._token_count + token) * TILE_ROWS + row
        if self._token_count == 1:
            return index
        # A warp stores every second row of every second token. The swizzle avoids bank conflicts.
        return index ^ (token // 2 % 2 * TILE_ROWS + token // 4 % 2)

    def store_partial_sum(self, tile: Expr, token: Expr, lane_row: Expr, value: Expr) -> None:
        """Stores this warp's float32 ``value``. ``lane_row`` selects the lane's row 0 or 1."""
        index = self._get_partial_sum_index(self._warp, tile, token, self.lane // 4 * 2 + lane_row)
        self._partial_sums[index] = tirx.reinterpret("uint32", value)

    def _get_square_index(self, warp: Expr, token: Expr) -> Expr:
        return self._squares_offset + warp * self._token_count + token

    def store_sum_of_squares(self, token: Expr, value: Expr) -> None:
        """Stores this warp's float32 part of the squared norm of ``token``'s input."""
        index = self._get_square_index(self._warp, token)
        self._partial_sums[index] = tirx.reinterpret("uint32", value)

    def _reduce_warps(self, get_index: Callable[..., Expr], *coordinates: Expr) -> Expr:
        words = [
            self._partial_sums[get_index(warp, *coordinates)] for warp in range(self._config.warps)
        ]
        return sum_exprs([tirx.reinterpret("float32", word) for word in words])

    def emit_epilogue(self, first_token: Expr) -> None:
        """Reduces the partial sums and stores the outputs of the tokens from ``first_token``."""
        op, thread_count = self._operands.op, self._config.warps * WARP_SIZE
        output_count = self._config.tiles * self._token_count * TILE_ROWS
        emit_shared_memory_barrier(self._scope)
        with emit_unrolled_for(ceil_div(output_count, thread_count)) as iteration:
            index = iteration * thread_count + self._thread_index
            row, token = index % TILE_ROWS, index // TILE_ROWS % self._token_count
            tile = index // (TILE_ROWS * self._token_count)
            output_row = (self._first_tile + tile) * TILE_ROWS + row
            is_valid_token = first_token + token < self._operands.token_count
            with emit_if(
                tirx.all(index < output_count, output_row < op.out_features, is_valid_token)
            ):
                accumulators = [
                    self._reduce_warps(
                        self._get_partial_sum_index,
                        tile * op.projection_count + projection,
                        token,
                        row,
                    )
                    for projection in range(op.projection_count)
                ]
                if self._defers_norm:
                    sum_of_squares = self._reduce_warps(self._get_square_index, token)
                    factor = self._operands.compute_inverse_rms(sum_of_squares)
                    accumulators = [value * factor for value in accumulators]
                self._operands.emit_epilogue(accumulators, first_token + token, output_row)


def launch_float_one_token(
    operands: Operands, config: SplitKConfig, launch: DependentLaunch
) -> None:
    """Emits the one-token kernel for 16-bit weights, which includes the RMSNorm.

    For quantized weights it is a tuning candidate beside ``launch_gemv``.

    The mma has eight token columns but there is only one token, so k-block t is placed in column 2t
    of B and the rest is zero. After a k-tile, each lane then holds the dot product of its own
    k-block, and scales it in float32. That costs two multiplications a k-tile for any group size,
    instead of one for each pair of weights.
    """
    op = operands.op
    with launch_with_bounds(
        block_count=ceil_div(op.output_tiles, config.tiles),
        thread_count=config.warps * WARP_SIZE,
        min_blocks_per_sm=config.get_min_blocks_per_sm(op),
        dependent_launch=launch.is_enabled,
    ) as (row_block, thread_index):
        launch.emit_trigger()
        # The activations are requested first, unless they must be waited for.
        if not launch.is_enabled:
            activations = SharedActivations(operands, thread_index, config)
        block = _SplitKBlock(operands, config, row_block, thread_index, token_count=1)
        if launch.is_enabled:
            launch.emit_wait()
            activations = SharedActivations(operands, thread_index, config)
        lane = block.lane
        activations.wait_and_normalize()
        frags_b = Array.allocate_filled(
            VECTORS_PER_K_BLOCK * VECTOR_WORDS, make_constant(0, "uint32")
        )
        accumulators = allocate_accumulators(2 * len(block.tiles))

        def multiply_stage(stage: Stage, k_tile: Expr) -> None:
            with emit_if(lane // 4 == lane % 4 * 2):
                for vector in range(VECTORS_PER_K_BLOCK):
                    words = activations.load_vector(k_tile, lane % 4, vector)
                    frags_b[vector * VECTOR_WORDS] = words
            for tile, weights in enumerate(stage):
                frag_c = allocate_accumulators(FRAG_C_SIZE)
                dequantize = weights.make_unscaled_dequantizer()
                for column_group in range(COLUMN_GROUPS):
                    frag_b = (frags_b[2 * column_group], frags_b[2 * column_group + 1])
                    for frag_a in dequantize(column_group):
                        ptx.mma(op.dtype, frag_c, 0, frag_a, frag_b)
                for row in range(2):
                    scale = weights.get_scale(row) if op.matrix.is_quantized else 1.0
                    accumulators[2 * tile + row] += frag_c[2 * row] * scale

        block.emit_main_loop(multiply_stage)
        with emit_unrolled_for(2 * len(block.tiles)) as index:
            row_sum = warp_reduce_sum(accumulators[index], K_BLOCKS_PER_K_TILE)
            with emit_if(lane % 4 == 0):
                block.store_partial_sum(index // 2, 0, index % 2, row_sum)
        block.emit_epilogue(0)


def launch_batch(
    operands: Operands, config: SplitKConfig, block_tokens: int, launch: DependentLaunch
) -> None:
    """Emits the small-batch kernel, with ``block_tokens`` tokens in each block.

    Unless ``reads_input_directly``, it reads the activations that ``launch_permute`` has written.
    """
    op = operands.op
    # The host does not know an expert's token count, so a block loops over its token blocks.
    token_block_count = 1
    if op.routing is None and block_tokens > MAX_DIRECT_TOKENS:
        token_block_count = ceil_div(operands.token_count, block_tokens)
    row_block_count = ceil_div(op.output_tiles, config.tiles)
    with launch_with_bounds(
        row_block_count * token_block_count, config.warps * WARP_SIZE, None, launch.is_enabled
    ) as (block_index, thread_index):
        row_block, token_block = block_index % row_block_count, block_index // row_block_count
        launch.emit_trigger()

        def emit_token_block(index: Expr) -> None:
            defers_norm = reads_input_directly(op, block_tokens) and op.norm_eps is not None
            block = _SplitKBlock(
                operands, config, row_block, thread_index, block_tokens, defers_norm
            )
            _emit_batch_block(operands, block, index * block_tokens, block_tokens, launch)

        if op.routing is None:
            emit_token_block(token_block)
            return
        with T.serial(ceil_div(operands.token_count, block_tokens), unroll=False) as index:
            emit_token_block(index)
            emit_shared_memory_barrier("shared.dyn")


def _emit_batch_block(
    operands: Operands,
    block: _SplitKBlock,
    first_token: Expr,
    block_tokens: int,
    launch: DependentLaunch,
) -> None:
    op, token_tile_count = operands.op, block_tokens // TILE_TOKENS
    direct = None
    if reads_input_directly(op, block_tokens):
        direct = DirectActivations(
            operands, first_token, token_tile_count, block.k_tiles, block.lane
        )
    accumulator_count = len(block.tiles) * token_tile_count * FRAG_C_SIZE
    frag_c = allocate_accumulators(accumulator_count)
    launch.emit_wait()

    def multiply_stage(stage: Stage, k_tile: Expr) -> None:
        fragments = direct.load_k_tile(k_tile) if direct else None

        def load_vector(token_tile: Expr, vector: int) -> Expr:
            if fragments:
                index = token_tile * VECTORS_PER_K_BLOCK + vector
                return fragments.load(index * VECTOR_WORDS, VECTOR_WORDS)
            offset = get_b_tile_offset(op.matrix, first_token // TILE_TOKENS + token_tile, k_tile)
            words = Array.allocate(VECTOR_WORDS, "uint32")
            offset += get_vector_offset(vector, block.lane)
            ptx.load_vector(words, 0, operands["permuted_x"].get_address(offset))
            return words.load(0, VECTOR_WORDS)

        multiply_k_tile(op.dtype, stage, token_tile_count, load_vector, frag_c)

    block.emit_main_loop(multiply_stage)
    with emit_unrolled_for(accumulator_count) as index:
        tile = index // (FRAG_C_SIZE * token_tile_count)
        token_tile = index // FRAG_C_SIZE % token_tile_count
        token = token_tile * TILE_TOKENS + block.lane % 4 * 2 + index % 2
        value = frag_c[index]
        if direct and direct.output_scale is not None:
            value *= direct.output_scale
        block.store_partial_sum(tile, token, index // 2 % 2, value)
    if direct and op.norm_eps is not None:
        direct.store_sums_of_squares(block.store_sum_of_squares)
    block.emit_epilogue(first_token)
