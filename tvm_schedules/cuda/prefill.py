"""The compute-bound GEMM kernel for prefill.

A block's warps split the weight rows. Each warp iterates over all of K, and dequantizes its tiles
once for all of the block's tokens::

                              blockIdx.x = 0      blockIdx.x = 1
                              `tokens` tokens     `tokens` tokens
                            +-------------------+-------------------+
    blockIdx.y = 0  warp 0  | `tiles` x 16 rows |                   |
                    warp 1  | `tiles` x 16 rows |                   |
                    ...     |                   |                   |
                            +-------------------+-------------------+
    blockIdx.y = 1  warp 0  |                   |                   |

    lane (g, t) = (lane // 4, lane % 4): rows 2g, 2g + 1 and tokens 2t, 2t + 1 of each 16 x 8 tile

The warps share the activations, which pass through a ``cp.async`` pipeline of ``stages`` k-tiles
in shared memory. The weights are double-buffered in registers.
"""

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.config import PrefillConfig
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.fragments import Stage, WarpTiles, load_stage, multiply_k_tile
from tvm_schedules.cuda.prologue import get_b_tile_offset, get_vector_offset
from tvm_schedules.cuda.registers import allocate_accumulators
from tvm_schedules.cuda.tiling import (
    B_TILE_WORDS,
    FRAG_C_SIZE,
    TILE_TOKENS,
    VECTOR_WORDS,
    WARP_SIZE,
    count_k_tiles,
)
from tvm_schedules.layout import TILE_ROWS, ceil_div
from tvm_schedules.tir.builder import Array, Expr, emit_if, emit_shared_memory_barrier
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, emit_unrolled_for, tirx


def launch_prefill(operands: Operands, config: PrefillConfig, launch: DependentLaunch) -> None:
    """Emits the kernel, which reads the activations that ``launch_permute`` has written."""
    op, k_tile_count = operands.op, count_k_tiles(operands.op.matrix)
    token_tile_count, thread_count = config.tokens // TILE_TOKENS, config.warps * WARP_SIZE
    stage_words = config.stage_words
    row_block_count = ceil_div(op.output_tiles, config.tiles * config.warps)
    # The token block varies fastest, so concurrent blocks share their weights through L2.
    with (
        T.launch_thread(
            "blockIdx.x", ceil_div(operands.max_token_count, config.tokens)
        ) as token_block,
        T.launch_thread("blockIdx.y", row_block_count) as row_block,
        T.launch_thread("threadIdx.x", thread_count) as thread_index,
    ):
        launch.emit_wait()
        shared = Array.allocate(config.stages * stage_words, "uint32", "shared.dyn")
        lane = thread_index % WARP_SIZE
        first_tile = (row_block * config.warps + thread_index // WARP_SIZE) * config.tiles
        tiles = WarpTiles(operands, first_tile, config.tiles, lane)
        frag_c = allocate_accumulators(len(tiles) * token_tile_count * FRAG_C_SIZE)

        def prefetch_activations(k_tile: Expr) -> None:
            with emit_if(tirx.const(0, "int32") + k_tile < k_tile_count):
                with emit_unrolled_for(stage_words // (thread_count * VECTOR_WORDS)) as iteration:
                    word = (iteration * thread_count + thread_index) * VECTOR_WORDS
                    token_tile = token_block * token_tile_count + word // B_TILE_WORDS
                    source = get_b_tile_offset(op.matrix, token_tile, k_tile) + word % B_TILE_WORDS
                    ptx.cp_async(
                        ptx.get_shared_address(
                            shared.get_address(k_tile % config.stages * stage_words + word)
                        ),
                        ptx.convert_to_integer(operands["permuted_x"].get_address(source)),
                    )
            # Empty groups are committed too, so that `cp_async_wait` can use a constant count.
            ptx.cp_async_commit()

        def process_k_tile(k_tile: Expr, weights: Stage, next_weights: Stage) -> None:
            ptx.cp_async_wait(config.stages - 2)
            # After the barrier, every thread's copies of this k-tile are complete, and no thread
            # still reads the stage that the next prefetch overwrites.
            emit_shared_memory_barrier("shared.dyn")
            prefetch_activations(k_tile + config.stages - 1)
            load_stage(next_weights, tirx.min(k_tile + 1, k_tile_count - 1))

            def load_vector(token_tile: Expr, vector: int) -> Expr:
                offset = k_tile % config.stages * stage_words + token_tile * B_TILE_WORDS
                return shared.load(offset + get_vector_offset(vector, lane), VECTOR_WORDS)

            multiply_k_tile(op.dtype, weights, token_tile_count, load_vector, frag_c)

        for k_tile in range(config.stages - 1):
            prefetch_activations(k_tile)
        even_weights, odd_weights = tiles.allocate_stage(), tiles.allocate_stage()
        load_stage(even_weights, 0)
        with T.serial(k_tile_count // 2, unroll=False) as pair:
            process_k_tile(2 * pair, even_weights, odd_weights)
            process_k_tile(2 * pair + 1, odd_weights, even_weights)
        if k_tile_count % 2:
            process_k_tile(k_tile_count - 1, even_weights, odd_weights)
        _emit_epilogue(operands, config, frag_c, token_block * config.tokens, first_tile, lane)


def _emit_epilogue(
    operands: Operands,
    config: PrefillConfig,
    frag_c: Array,
    first_token: Expr,
    first_tile: Expr,
    lane: Expr,
) -> None:
    """Stores the outputs of ``frag_c``, which is laid out as [weight tile, token tile, 4]."""
    op, tile_size = operands.op, config.tokens // TILE_TOKENS * FRAG_C_SIZE
    with emit_unrolled_for(config.tiles) as tile, emit_unrolled_for(tile_size) as index:
        token = first_token + index // FRAG_C_SIZE * TILE_TOKENS + lane % 4 * 2 + index % 2
        row = (first_tile + tile) * TILE_ROWS + lane // 4 * 2 + index // 2 % 2
        with emit_if(tirx.all(token < operands.token_count, row < op.out_features)):
            accumulators = [
                frag_c[(tile * op.projection_count + projection) * tile_size + index]
                for projection in range(op.projection_count)
            ]
            operands.emit_epilogue(accumulators, token, row)
