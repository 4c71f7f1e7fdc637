"""Tile sizes of the CUDA linear kernels.

The kernels compute ``C = A @ B`` with ``mma.m16n8k16``. A is the weight matrix, so M counts output
features, K input features and N tokens::

    tile        16 weight rows, the M of one mma
    token tile  8 tokens, the N of one mma
    k-block     32 columns, the unit of the weight layout; one lane holds it for two rows
    k-tile      4 k-blocks, one for each lane of a quad; a warp's main loop takes one at a time
    slab        a tile's two k-tiles, the unit of the GEMV kernel
    vector      one 16-byte access: 4 32-bit words, or 8 activations
"""

from tvm_schedules.layout import COLUMN_GROUPS, K_BLOCK_SIZE, TILE_ROWS, MatrixFormat, ceil_div

WARP_SIZE = 32
TILE_TOKENS = 8
K_BLOCKS_PER_K_TILE = 4
VECTOR_WORDS = 4
VECTOR_COLUMNS = 2 * VECTOR_WORDS
VECTORS_PER_K_BLOCK = COLUMN_GROUPS // 2
"""Each vector of activations is a lane's B fragment for two mma instructions."""
VECTORS_PER_K_TILE = K_BLOCKS_PER_K_TILE * VECTORS_PER_K_BLOCK
K_TILE_WORDS = VECTORS_PER_K_TILE * VECTOR_WORDS
"""The 32-bit words of one token's activations in one k-tile."""
B_TILE_WORDS = TILE_TOKENS * K_TILE_WORDS
"""The 32-bit words of one token tile's activations in one k-tile."""
FRAG_C_SIZE = 4
"""The float32 accumulators that each lane holds for one mma."""
K_TILES_PER_SLAB = 2
K_BLOCKS_PER_SLAB = K_TILES_PER_SLAB * K_BLOCKS_PER_K_TILE
SLAB_COLUMNS = K_BLOCKS_PER_SLAB * K_BLOCK_SIZE
SLAB_PLANE_WORDS = SLAB_COLUMNS // 2
"""The 32-bit words of one slab's activations, as two int8 planes."""
SCHEDULE_STEP_WORDS = 2
"""The 32-bit words of one step in a warp's schedule of slabs."""


def count_k_tiles(matrix: MatrixFormat) -> int:
    """Returns the number of k-tiles in a row of ``matrix``. The last one may be partial."""
    return ceil_div(matrix.k_block_count, K_BLOCKS_PER_K_TILE)


def count_slabs(matrix: MatrixFormat) -> int:
    """Returns the number of slabs in a tile of ``matrix``. The last one may be partial."""
    return ceil_div(matrix.k_block_count, K_BLOCKS_PER_SLAB)


def count_slab_groups(matrix: MatrixFormat) -> int:
    """Returns the largest number of quantization groups that one slab of ``matrix`` overlaps."""
    size = matrix.k_blocks_per_group
    return max(
        ceil_div(min(start + K_BLOCKS_PER_SLAB, matrix.k_block_count), size) - start // size
        for start in range(0, matrix.k_block_count, K_BLOCKS_PER_SLAB)
    )


def count_stage_words(matrix: MatrixFormat) -> int:
    """Returns the 32-bit words of a slab's weights, float16 scales and one-byte zero-points."""
    metadata_words = count_slab_groups(matrix) * TILE_ROWS * 3 // 4
    return matrix.get_word_offset(0, K_BLOCKS_PER_SLAB) + metadata_words
