"""The ring of ``cp.async`` stages through which a warp of the GEMV kernel streams its weights.

A stage holds one slab: 16 rows by 8 k-blocks, then its scales, then its zero-points. The weights
are moved in *sectors* of 32 bytes, each one word of 8 rows::

    global memory   [k-block 8, word, row half 2]
    shared memory   [word, k-tile 2, row half 2, k-block 4], with k-block ^ 2 in row half 1

Each copy instruction moves one word of all k-blocks, so a lane's copies differ by constants, as do
its reads. Half a warp reads four sectors in different banks, and a quarter warp writes four such.
"""

from dataclasses import dataclass

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.config import GemvConfig, SharedLayout
from tvm_schedules.cuda.tiling import (
    K_BLOCKS_PER_K_TILE,
    K_BLOCKS_PER_SLAB,
    SCHEDULE_STEP_WORDS,
    WARP_SIZE,
    count_slab_groups,
    count_slabs,
    count_stage_words,
)
from tvm_schedules.layout import TILE_ROWS, MatrixFormat, ceil_div
from tvm_schedules.tir.builder import Array, Expr, cast, emit_if, make_constant
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, emit_unrolled_for, tirx

_VECTOR_BYTES = 16
_SECTOR_BYTES = 32
_COPY_BYTES = WARP_SIZE * _VECTOR_BYTES
# One quantization group's scales and zero-points in a tile.
_SCALE_BYTES = 2 * TILE_ROWS
_ZERO_POINT_BYTES = TILE_ROWS


@dataclass(frozen=True)
class KTileWeights:
    """A lane's k-block of two weight rows. Each list has an entry for each row."""

    words: list[list[Expr]]
    """The ``bits`` stored words."""
    scales: Expr
    """Both float16 scales, in one word."""
    zero_points: list[Expr]


def _get_sector_offset(k_block: Expr, row_half: Expr) -> Expr:
    """Returns the byte offset in a stage of a sector of word 0. ``k_block`` is within the slab."""
    line = k_block // K_BLOCKS_PER_K_TILE * 2 + row_half
    position = k_block % K_BLOCKS_PER_K_TILE ^ 2 * row_half
    return (line * K_BLOCKS_PER_K_TILE + position) * _SECTOR_BYTES


def _get_first_group(matrix: MatrixFormat, slab: Expr) -> Expr:
    return tirx.truncdiv(slab * K_BLOCKS_PER_SLAB, matrix.k_blocks_per_group)


class _SlabCopier:
    """A lane's part of the copies from global memory. ``ring_address`` is that of stage 0.

    A slab that extends past its row repeats the last k-block, where the activations are zero.
    """

    def __init__(self, operands: Operands, ring_address: Expr, lane: Expr) -> None:
        self._operands, self._lane = operands, lane
        self._matrix = matrix = operands.op.matrix
        self._group_count = count_slab_groups(matrix)
        self._has_whole_slabs = matrix.k_block_count % K_BLOCKS_PER_SLAB == 0
        self._has_whole_groups = (
            self._has_whole_slabs and K_BLOCKS_PER_SLAB % matrix.k_blocks_per_group == 0
        )
        offset = _get_sector_offset(lane // 4, lane // 2 % 2) + lane % 2 * _VECTOR_BYTES
        self._destination = ptx.pin_register(ring_address + offset)
        k_block = lane // 4 if self._has_whole_slabs else 0
        word_offset = 4 * matrix.get_word_offset(0, k_block) + lane % 4 * _VECTOR_BYTES
        self._words_address = self._pin_address("words", word_offset)

        # The metadata shares the destination register: a lane copies the vector at its offset.
        vector = ptx.pin_register(offset // _VECTOR_BYTES)
        # One comparison then tests the lane and the slab. nvcc would branch on a nested one.
        self._metadata_threshold = ptx.pin_register(
            tirx.Select(vector < 3 * self._group_count, -1, 2**31 - 1)
        )
        is_scale = vector < 2 * self._group_count
        self._group = tirx.Select(is_scale, vector >> 1, vector - 2 * self._group_count)
        group_bytes = tirx.Select(is_scale, _SCALE_BYTES, _ZERO_POINT_BYTES)
        group_offset = self._group * group_bytes if self._has_whole_groups else 0
        # A group's scales take twice the bytes of its zero-points.
        self._metadata_shift = ptx.pin_register(cast(is_scale, "int32"))
        scales_address = self._pin_address("scales", group_offset + lane % 2 * _VECTOR_BYTES)
        self._metadata_address = ptx.pin_register(
            tirx.Select(is_scale, scales_address, self._pin_address("zeros", group_offset))
        )

    def _pin_address(self, name: str, offset: Expr) -> Expr:
        start = ptx.convert_to_integer(self._operands[name].get_address(0))
        return ptx.pin_register(ptx.multiply_add_wide(offset, 1, start))

    def copy_slab(self, slab_index: Expr, stage_offset: Expr) -> None:
        """Starts copying slab ``tile * count_slabs + slab`` to the stage at ``stage_offset``.

        A negative ``slab_index`` copies nothing.
        """
        matrix = self._matrix
        destination = ptx.pin_register(self._destination + stage_offset)
        tile = cast(cast(slab_index, "uint32") // count_slabs(matrix), "int32")
        slab = slab_index - tile * count_slabs(matrix)
        if self._has_whole_slabs:
            index, stride = slab_index, matrix.bits * _COPY_BYTES
        else:
            k_block = tirx.min(slab * K_BLOCKS_PER_SLAB + self._lane // 4, matrix.k_block_count - 1)
            index, stride = tile * matrix.k_block_count + k_block, 4 * matrix.get_word_offset(0, 1)
        source = ptx.multiply_add_wide(index, stride, self._words_address)
        with emit_if(slab_index >= 0):
            for word in range(matrix.bits):
                distance = 4 * matrix.get_word_offset(0, 0, word)
                ptx.cp_async(destination + word * _COPY_BYTES, source + distance)
        if self._has_whole_groups:
            index = slab_index
        elif matrix.group_count == 1:
            index = tile
        else:
            group = tirx.min(_get_first_group(matrix, slab) + self._group, matrix.group_count - 1)
            index = tile * matrix.group_count + group
        stride = _ZERO_POINT_BYTES * (self._group_count if self._has_whole_groups else 1)
        source = ptx.multiply_add_wide(
            index << self._metadata_shift, stride, self._metadata_address
        )
        with emit_if(slab_index > self._metadata_threshold):
            ptx.cp_async(destination + matrix.bits * _COPY_BYTES, source)


class WeightRing:
    """One warp's ring. The constructor starts the copies into all stages.

    The warp takes one *step* for each slab, in the order [K iteration, output tile, projection].
    A schedule in shared memory lists the slab and the next stage of each step, which keeps the
    index arithmetic and its registers out of the main loop.

    Args:
        operands: The kernel's arguments.
        config: The kernel's configuration.
        layout: The block's shared memory.
        warp: The warp's index in the block.
        lane: The lane index.
        first_tile: The block's first output tile.
        tile_count: The block's number of weight tiles, in all projections together.
    """

    def __init__(
        self,
        operands: Operands,
        config: GemvConfig,
        layout: SharedLayout,
        warp: Expr,
        lane: Expr,
        first_tile: Expr,
        tile_count: Expr,
    ) -> None:
        self._op, self._config, self._lane = operands.op, config, lane
        self._stage_bytes = 4 * count_stage_words(self._op.matrix)
        self._ring_address = layout.get_address("stages", warp)
        self._copier = _SlabCopier(operands, self._ring_address, lane)
        self._stage_offset = Array.allocate_filled(1, make_constant(0, "int32"))
        self._schedule_address = Array.allocate_filled(1, layout.get_address("schedule", warp))
        g, t = lane // 4, lane % 4
        self._source = ptx.pin_register(
            self._ring_address + _get_sector_offset(t, g // 4) + g % 4 * 8
        )
        self._write_schedule(warp, first_tile, tile_count)
        with emit_unrolled_for(config.stages):
            self.refill_stage()

    def _write_schedule(self, warp: Expr, first_tile: Expr, tile_count: Expr) -> None:
        """Writes every step, and then a step without a slab for each stage."""
        op, config, slab_count = self._op, self._config, count_slabs(self._op.matrix)

        def write_step(step: Expr, slab_index: Expr) -> None:
            next_stage = tirx.truncmod(step + 1, config.stages) * self._stage_bytes
            for word, value in enumerate((slab_index, next_stage)):
                offset = self._schedule_address[0] + (step * SCHEDULE_STEP_WORDS + word) * 4
                ptx.store_shared(offset, cast(ptx.pin_register(value), "uint32"))

        with (
            T.serial(config.count_iterations(op), unroll=False) as iteration,
            emit_unrolled_for(ceil_div(config.count_weight_tiles(op), WARP_SIZE)) as part,
            emit_if((index := part * WARP_SIZE + self._lane) < tile_count),
        ):
            projection, tile = index % op.projection_count, index // op.projection_count
            slab = iteration * config.warps + warp
            slab_index = (projection * op.output_tiles + first_tile + tile) * slab_count + slab
            write_step(
                iteration * tile_count + index, tirx.Select(slab < slab_count, slab_index, -1)
            )
        with emit_if(self._lane < config.stages):
            step = config.count_iterations(op) * tile_count + self._lane
            write_step(step, make_constant(-1, "int32"))
        ptx.sync_warp()

    def refill_stage(self) -> None:
        """Starts copying the next slab, if any, into the current stage, and leaves that stage."""
        step = Array.allocate(SCHEDULE_STEP_WORDS, "uint32")
        ptx.load_shared_words(step, 0, SCHEDULE_STEP_WORDS, self._schedule_address[0])
        slab_index = ptx.pin_register(cast(step[0], "int32"))
        self._copier.copy_slab(slab_index, self._stage_offset[0])
        # Empty groups are committed too, so that `wait_for_stage` can use a constant count.
        ptx.cp_async_commit()
        self._schedule_address[0] += 4 * SCHEDULE_STEP_WORDS
        self._stage_offset[0] = cast(step[1], "int32")

    def locate_groups(self, slab: Expr) -> list[tuple[Expr, Expr]]:
        """Returns the offsets in stage 0 of this lane's scales and zero-points, for each k-tile."""
        matrix, g, t = self._op.matrix, self._lane // 4, self._lane % 4
        size, group_count = matrix.k_blocks_per_group, count_slab_groups(matrix)
        scales_offset = self._ring_address + matrix.bits * _COPY_BYTES
        zero_points_offset = scales_offset + group_count * _SCALE_BYTES

        def locate(group: Expr) -> tuple[Expr, Expr]:
            return (
                ptx.pin_register(scales_offset + group * _SCALE_BYTES + 4 * g),
                ptx.pin_register(zero_points_offset + group * _ZERO_POINT_BYTES + 2 * g),
            )

        if group_count == 1:
            return [locate(0)] * 2
        if group_count * size == K_BLOCKS_PER_SLAB and K_BLOCKS_PER_K_TILE % size == 0:
            scales, zero_points = locate(t // size)
            distance = K_BLOCKS_PER_K_TILE // size
            return [
                (scales, zero_points),
                (scales + distance * _SCALE_BYTES, zero_points + distance * _ZERO_POINT_BYTES),
            ]
        k_blocks = [slab * K_BLOCKS_PER_SLAB + start + t for start in (0, K_BLOCKS_PER_K_TILE)]
        return [
            locate(
                tirx.truncdiv(tirx.min(k_block, matrix.k_block_count - 1), size)
                - _get_first_group(matrix, slab)
            )
            for k_block in k_blocks
        ]

    def wait_for_stage(self) -> None:
        """Waits until the whole warp's copies into the current stage are complete."""
        ptx.cp_async_wait(self._config.stages - 1)
        ptx.sync_warp()

    def load_k_tile(self, k_tile: int, group_offsets: tuple[Expr, Expr]) -> KTileWeights:
        """Reads k-tile 0 or 1 of the current stage, with its entry of ``locate_groups``."""
        bits, stage = self._op.matrix.bits, self._stage_offset[0]
        registers = Array.allocate(2 * bits, "uint32")
        offset = stage + self._source + _get_sector_offset(k_tile * K_BLOCKS_PER_K_TILE, 0)
        for word in range(bits):
            ptx.load_shared_words(registers, 2 * word, 2, offset + word * _COPY_BYTES)
        scales, zero_points = group_offsets
        return KTileWeights(
            [[registers[2 * word + row] for word in range(bits)] for row in range(2)],
            ptx.load_shared(stage + scales, "uint32"),
            [ptx.load_shared(stage + zero_points + row, "uint8") for row in range(2)],
        )
