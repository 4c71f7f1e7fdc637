"""The one-token kernel for quantized weights, on the integer tensor cores.

The blocks divide the output tiles evenly. A block's warps split K, taking slabs round-robin, and
each keeps its slab's activations in registers for all of the block's tiles::

                         slab 0    slab 1    ...   slab `warps`   ...
                       +---------+---------+-----+--------------+----
    block 0   tile 0   |  warp 0 |  warp 1 | ... |    warp 0    |
              tile 1   |    |    |    |    |     |      |       |
              ...      |    v    |    v    |     |      v       |
                       +---------+---------+-----+--------------+----
    block 1   ...

    lane (g, t) = (lane // 4, lane % 4): rows 2g and 2g + 1, k-block t of each of the two k-tiles

Warps share nothing until the final reduction, so no block barrier precedes the matmul. RMSNorm's
factor commutes with the matmul, and the epilogue applies it. Only a LayerNorm needs a barrier
first, for its mean.

One mask of a stored word leaves four weights in four bytes, which is an A operand of
``mma.m16n8k32.u8.s8``. Each k-block of activations becomes 16-bit fixed point, split into two int8
*planes*. Its planes are columns 2t and 2t + 1 of B, which are zero in all other k-blocks::

              column  0     1     2     3     4     5     6     7
    k-block 0         high  low
    k-block 1                     high  low
    k-block 2                                 high  low
    k-block 3                                             high  low

A lane's C fragment is then the exact dot product of its own k-block, for any group size. The
zero-point is subtracted through the k-block's sum of activations.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.config import GemvConfig
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.prologue import load_input_vector
from tvm_schedules.cuda.registers import (
    allocate_accumulators,
    unpack_pair,
    warp_reduce_absmax,
    warp_reduce_sum,
)
from tvm_schedules.cuda.tiling import (
    FRAG_C_SIZE,
    K_BLOCKS_PER_K_TILE,
    K_TILES_PER_SLAB,
    SLAB_COLUMNS,
    VECTOR_COLUMNS,
    VECTOR_WORDS,
    WARP_SIZE,
    count_slabs,
)
from tvm_schedules.cuda.weight_ring import KTileWeights, WeightRing
from tvm_schedules.layout import (
    BYTE_BROADCAST,
    COLUMN_GROUPS,
    TILE_ROWS,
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
    sum_exprs,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, emit_unrolled_for, launch_with_bounds, tirx

# The largest fixed-point magnitude. Its high plane is 127.
_FIXED_POINT_MAX = 127 * 256
# Adding 1.5 * 2^23 rounds a float32 to an integer, which is then in the low bits of the mantissa.
# With 128 more, its second byte is the high plane, and its first is the low plane plus 128.
_ROUNDING_BIAS = 1.5 * 2**23 + 128
_ROUNDING_BIAS_BITS = 0x4B400080
# Keeps the inverse of a k-block's scale finite.
_MIN_ABSMAX_EXPONENT = -100


class _SlabActivations:
    """A slab's activations as B fragments, with the scales and sums of the lane's k-blocks.

    Args:
        values: The lane's 8 consecutive columns, as float32.
        address: The warp's shared buffer, laid out as [column group % 2, plane, lane].
        lane: The lane index.
    """

    def __init__(self, values: Sequence[Expr], address: Expr, lane: Expr) -> None:
        g, t = lane // 4, lane % 4
        absmax = warp_reduce_absmax(values, K_BLOCKS_PER_K_TILE, _MIN_ABSMAX_EXPONENT)
        inverse_scale = ptx.pin_register(make_constant(_FIXED_POINT_MAX, "float32") / absmax)
        rounded = [
            tirx.reinterpret("uint32", ptx.pin_register(value * inverse_scale + _ROUNDING_BIAS))
            for value in values
        ]
        bias_sum = make_constant(len(rounded) * _ROUNDING_BIAS_BITS % 2**32, "uint32")
        negated_sum = cast(cast(bias_sum - sum_exprs(rounded), "int32"), "float32")
        negated_sum = warp_reduce_sum(negated_sum, K_BLOCKS_PER_K_TILE)
        for parity in range(2):
            for plane, word in enumerate(_split_planes(rounded[4 * parity : 4 * parity + 4])):
                destination = address + ((2 * parity + plane) * WARP_SIZE + lane) * 4
                ptx.store_shared(destination, word)
        ptx.sync_warp()
        self._frags_b = allocate_accumulators(K_TILES_PER_SLAB * COLUMN_GROUPS, "uint32")
        with emit_if(g // 2 == t):
            for k_tile, parity in itertools.product(range(K_TILES_PER_SLAB), range(2)):
                k_block = k_tile * K_BLOCKS_PER_K_TILE + t
                source = address + ((2 * parity + g % 2) * WARP_SIZE + k_block * VECTOR_WORDS) * 4
                index = (2 * k_tile + parity) * VECTOR_WORDS
                ptx.load_shared_words(self._frags_b, index, VECTOR_WORDS, source)
        source_lanes = [
            (k_tile * K_BLOCKS_PER_K_TILE + t) * 4 for k_tile in range(K_TILES_PER_SLAB)
        ]
        scale = bind_value(absmax * (1 / _FIXED_POINT_MAX))
        self.scales = [bind_value(ptx.shuffle(scale, source)) for source in source_lanes]
        self.negated_sums = [
            bind_value(cast(ptx.shuffle(negated_sum, source), "int32")) for source in source_lanes
        ]

    def get_fragment(self, k_tile: int, column_group: int) -> Expr:
        """Returns the lane's B register. The two of one mma are adjacent, which avoids moves."""
        return self._frags_b[(2 * k_tile + column_group % 2) * VECTOR_WORDS + column_group // 2]


def _split_planes(rounded: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Returns the high and the low plane of a column group, in the layout's order 0, 2, 1, 3."""
    even = bind_value(ptx.permute_bytes(rounded[0], rounded[2], 0x5140))
    odd = bind_value(ptx.permute_bytes(rounded[1], rounded[3], 0x5140))
    sign_bits = make_constant(0x80 * BYTE_BROADCAST, "uint32")
    return ptx.permute_bytes(even, odd, 0x7632), ptx.permute_bytes(even, odd, 0x5410) ^ sign_bits


def _multiply_k_tile(
    bits: int, weights: KTileWeights, activations: _SlabActivations, k_tile: int
) -> list[Expr]:
    """Returns the float32 dot products of the lane's k-block, for its two rows.

    The odd column groups are multiplied where they lie, ``bits`` above the even ones. Shifting
    their sums takes fewer instructions than shifting their weights, and is exact.
    """
    rows = [
        [bind_value(word) for word in expand_words(stored, bits, ptx.select_bits)]
        for stored in weights.words
    ]
    frag_c = Array.allocate_filled(FRAG_C_SIZE, make_constant(0, "int32"))
    for first_group in (1, 0):
        bit_offset = locate_column_group(first_group, bits)[1]
        mask = make_constant((2**bits - 1 << bit_offset) * BYTE_BROADCAST, "uint32")
        for start in range(first_group, COLUMN_GROUPS, 4):
            fields = [locate_column_group(group, bits) for group in (start, start + 2)]
            frag_a = [
                row[word] >> shift - bit_offset & mask for word, shift in fields for row in rows
            ]
            frag_b = [activations.get_fragment(k_tile, start + step) for step in (0, 2)]
            ptx.mma_int8(frag_c, frag_a, frag_b)
        for index in range(FRAG_C_SIZE if bit_offset else 0):
            frag_c[index] = frag_c[index] >> bit_offset
    dots = [
        frag_c[2 * row] * 256
        + frag_c[2 * row + 1]
        + cast(zero_point, "int32") * activations.negated_sums[k_tile]
        for row, zero_point in enumerate(weights.zero_points)
    ]
    return [
        bind_value(cast(dot, "float32") * scale)
        for dot, scale in zip(dots, unpack_pair(weights.scales, "float16"), strict=True)
    ]


class _GemvBlock:
    """The steps of one block. The constructor reads only weights, so it may precede the wait."""

    def __init__(
        self, operands: Operands, config: GemvConfig, block_index: Expr, thread_index: Expr
    ) -> None:
        self._operands, self._config, self._thread_index = operands, config, thread_index
        self._op = op = operands.op
        self._has_rms_norm = op.norm_eps is not None and not op.layer_norm
        self._lane = thread_index % WARP_SIZE
        self._warp = thread_index // WARP_SIZE
        quotient, remainder = divmod(op.output_tiles, config.blocks)
        self._first_tile = block_index * quotient + tirx.min(block_index, remainder)
        self._output_tile_count = quotient + cast(block_index < remainder, "int32")
        self._tile_count = self._output_tile_count * op.projection_count
        layout = config.get_shared_layout(op)
        shared = Array.allocate(layout.nbytes // 4, "uint32", "shared.dyn")
        self._layout = replace(layout, start=ptx.get_shared_address(shared.get_address(0)))
        self._ring = WeightRing(
            operands,
            config,
            self._layout,
            self._warp,
            self._lane,
            self._first_tile,
            self._tile_count,
        )
        self._iteration_count = config.count_iterations(op)
        self._residual = allocate_accumulators(1, "uint32") if op.residual else None
        if op.matrix.is_permuted:
            self._prefetch_input("permutation")
        self._norm_loaders = [self._request_input(name) for name in op.norm_parameters]
        if self._iteration_count > 1:
            with T.serial(self._tile_count, unroll=False) as tile, emit_if(self._lane < TILE_ROWS):
                address = self._get_sum_address(tile, self._lane)
                ptx.store_shared(address, make_constant(0, "uint32"))

    def _get_sum_address(self, tile: Expr, row: Expr) -> Expr:
        return self._layout.get_address("sums", self._warp) + (tile * TILE_ROWS + row) * 4

    def _load_float(self, address: Expr) -> Expr:
        word = ptx.load_shared(address, "uint32")
        return tirx.reinterpret("float32", word)

    def _store_float(self, address: Expr, value: Expr) -> None:
        ptx.store_shared(address, tirx.reinterpret("uint32", value))

    def _access_columns(self, name: str, slab: Expr, emit: Callable[[Array, Expr], None]) -> None:
        """Calls ``emit`` with the input row and the lane's first column of ``slab``, if any."""
        column = slab * SLAB_COLUMNS + self._lane * VECTOR_COLUMNS
        row = self._operands[name]
        if name == "x":
            row = row.with_offset(self._operands.get_input_offset(0))
        with emit_if(column < self._op.matrix.columns):
            emit(row, column)

    def _load_columns(self, name: str, slab: Expr) -> Array:
        """Returns the lane's 8 columns of the input ``name``, or zeros past its end."""
        registers = allocate_accumulators(VECTOR_WORDS, "uint32")
        self._access_columns(name, slab, partial(load_input_vector, self._operands, registers, 0))
        return registers

    def _prefetch_input(self, name: str) -> None:
        """Requests the warp's slabs of the input ``name``, so that the block has it all in L1."""
        with emit_unrolled_for(self._iteration_count) as iteration:
            slab = iteration * self._config.warps + self._warp
            self._access_columns(
                name, slab, lambda row, column: ptx.prefetch_to_l1(row.get_address(column))
            )

    def _request_input(self, name: str) -> Callable[[Expr], Array]:
        """Starts reading the input ``name``, and returns a function from a slab to its columns.

        Several slabs wait in L1, because their registers would be spilled.
        """
        if self._iteration_count == 1:
            registers = self._load_columns(name, self._warp)
            return lambda _: registers
        self._prefetch_input(name)
        return partial(self._load_columns, name)

    def _load_residual(self) -> None:
        """Requests the residual, whose latency would otherwise follow the final barrier."""
        if self._residual:
            with emit_if(self._has_output()):
                address = self._operands["residual"].get_address(self._get_output_row())
                self._residual[0] = ptx.load_element_bits(address, self._op.output_dtype)

    def _unpack_columns(self, registers: Array) -> list[Expr]:
        pairs = [unpack_pair(registers[word], self._op.dtype) for word in range(VECTOR_WORDS)]
        return [bind_value(value) for pair in pairs for value in pair]

    def _reduce_warps(self, region: str, index: Expr) -> Expr:
        total = allocate_accumulators(1)
        with emit_unrolled_for(self._config.warps) as warp:
            total[0] += self._load_float(self._layout.get_address(region, warp) + index * 4)
        return total[0]

    def _store_input_sum(self, index: int, lane_sum: Expr) -> None:
        """Stores the warp's sum of ``lane_sum``: the squared inputs, then any other sum."""
        warp_sum = warp_reduce_sum(lane_sum, WARP_SIZE)
        with emit_if(self._lane == 0):
            address = self._layout.get_address("input_sums", self._warp) + index * 4
            self._store_float(address, warp_sum)

    def _compute_layer_norm_statistics(self, load_x: Callable[[Expr], Array]) -> tuple[Expr, Expr]:
        """Returns, in every thread, the mean of the input and LayerNorm's factor."""
        sums = allocate_accumulators(2)
        with T.serial(self._iteration_count, unroll=False) as iteration:
            values = self._unpack_columns(load_x(iteration * self._config.warps + self._warp))
            sums[0] += sum_exprs([value * value for value in values])
            sums[1] += sum_exprs(values)
        for index in range(2):
            self._store_input_sum(index, sums[index])
        emit_shared_memory_barrier("shared.dyn")
        sum_of_squares, total = (bind_value(self._reduce_warps("input_sums", i)) for i in range(2))
        return self._operands.compute_layer_norm_statistics(total, sum_of_squares)

    def emit_matmul(self) -> None:
        """Leaves each warp's partial sums, and its sum of squared inputs, in shared memory."""
        op, warp_count = self._op, self._config.warps
        load_x = self._request_input("x")
        # Across several iterations, the residual's register would be spilled.
        if self._iteration_count == 1:
            self._load_residual()
        if op.layer_norm:
            mean, factor = self._compute_layer_norm_statistics(load_x)
        sum_of_squares = Array.allocate_filled(1, make_constant(0, "float32"))
        with T.serial(self._iteration_count, unroll=False) as iteration:
            slab = iteration * warp_count + self._warp
            slab_count = count_slabs(op.matrix)
            with emit_if(slab_count % warp_count == 0 or slab < slab_count):
                x = load_x(slab)
                norm_parameters = [load(slab) for load in self._norm_loaders]
                values = self._unpack_columns(x)
                if op.layer_norm:
                    columns = zip(values, *map(self._unpack_columns, norm_parameters), strict=True)
                    values = [ptx.pin_register((v - mean) * factor * w + b) for v, w, b in columns]
                elif self._has_rms_norm:
                    sum_of_squares[0] += sum_exprs([value * value for value in values])
                    weights = self._unpack_columns(norm_parameters[0])
                    values = [ptx.pin_register(v * w) for v, w in zip(values, weights, strict=True)]
                address = self._layout.get_address("planes", self._warp)
                activations = _SlabActivations(values, address, self._lane)
                self._multiply_slabs(slab, activations)
        if self._iteration_count > 1:
            self._load_residual()
        if self._has_rms_norm:
            self._store_input_sum(0, sum_of_squares[0])

    def _multiply_slabs(self, slab: Expr, activations: _SlabActivations) -> None:
        """The main loop: multiplies ``activations`` by ``slab`` of each of the block's tiles."""
        ring, g, t = self._ring, self._lane // 4, self._lane % 4
        group_offsets = ring.locate_groups(slab)
        sum_address = ptx.pin_register(self._get_sum_address(0, 2 * g + t))
        # The loop counts bytes of partial sums, which saves a second induction variable.
        offset = allocate_accumulators(1, "int32")
        with T.While(offset[0] < self._tile_count * (TILE_ROWS * 4)):
            ring.wait_for_stage()
            dots = [
                _multiply_k_tile(
                    self._op.matrix.bits, ring.load_k_tile(k_tile, offsets), activations, k_tile
                )
                for k_tile, offsets in enumerate(group_offsets)
            ]
            even, odd = (
                ptx.pin_register(
                    sum_exprs([x * s for x, s in zip(row, activations.scales, strict=True)])
                )
                for row in zip(*dots, strict=True)
            )
            # Even lanes reduce the even row and odd lanes the odd row, which saves two shuffles.
            is_odd = t % 2 == 1
            row_sum = bind_value(
                tirx.Select(is_odd, odd, even) + ptx.shuffle_xor(tirx.Select(is_odd, even, odd), 1)
            )
            row_sum = bind_value(row_sum + ptx.shuffle_xor(row_sum, 2))
            ptx.sync_warp()
            ring.refill_stage()
            with emit_if(t < 2):
                if self._iteration_count > 1:
                    row_sum += self._load_float(sum_address + offset[0])
                self._store_float(sum_address + offset[0], row_sum)
            offset[0] += TILE_ROWS * 4

    def _get_output_row(self) -> Expr:
        return self._first_tile * TILE_ROWS + self._thread_index

    def _has_output(self) -> Expr:
        return tirx.all(
            self._thread_index < self._output_tile_count * TILE_ROWS,
            self._get_output_row() < self._op.out_features,
        )

    def emit_epilogue(self) -> None:
        """Reduces the warps' partial sums, with one output feature in each thread."""
        op, reduce_warps = self._op, self._reduce_warps
        emit_shared_memory_barrier("shared.dyn")
        with emit_if(self._has_output()):
            tile, row = self._thread_index // TILE_ROWS, self._thread_index % TILE_ROWS
            sums = [
                reduce_warps("sums", (tile * op.projection_count + projection) * TILE_ROWS + row)
                for projection in range(op.projection_count)
            ]
            if self._has_rms_norm:
                factor = self._operands.compute_inverse_rms(reduce_warps("input_sums", 0))
                sums = [value * factor for value in sums]
            residual = None
            if self._residual and op.output_dtype == "float32":
                residual = tirx.reinterpret("float32", self._residual[0])
            elif self._residual:
                residual = decode_float_bits(self._residual[0], op.output_dtype)
            self._operands.emit_epilogue(sums, 0, self._get_output_row(), residual=residual)


def launch_gemv(operands: Operands, config: GemvConfig, launch: DependentLaunch) -> None:
    """Emits the kernel, which includes the norm and the epilogue."""
    with launch_with_bounds(
        config.blocks,
        config.warps * WARP_SIZE,
        config.min_blocks_per_sm,
        launch.is_enabled,
    ) as (block_index, thread_index):
        launch.emit_trigger()
        block = _GemvBlock(operands, config, block_index, thread_index)
        launch.emit_wait()
        block.emit_matmul()
        block.emit_epilogue()
