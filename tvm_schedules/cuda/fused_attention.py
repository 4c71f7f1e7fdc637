"""One decode step's q and k norms, RoPE, KV cache append and attention, in one kernel.

A block handles one head group: up to 8 query heads that share a KV head, so that it reads each key
once for all of them. The group's pages are split among blocks, and a warp takes whole pages::

    grid    blockIdx.x = (sequence, head group, split)
    pages   0      1      ..  7         8      9      ..  15       16 ..
            warp 0 warp 1 ..  warp 7    warp 0 warp 1 ..  warp 7   warp 0 ..
            '------ split 0 ------'     '------ split 1 ------'    split 0 again, of 2

    warp    shared memory            tensor cores
            key tile   [16, dim] --> scores [heads, 16] = queries @ keys.T
                                     online softmax, a head in each quad of lanes
            value tile [16, dim] --> output.T [dim, heads] += values.T @ weights.T

    time    request the first key and value tiles
            ---- wait for the QKV projection ----
            normalize and rotate the group's queries and the new key, into shared memory
            for each page: use a tile, then request the same tile of the warp's next page
            merge the warps; store the split; the last block to finish merges the splits

The tiles are copied with ``cp.async``, 16 bytes at a time. Slots from the new token's on are filled
with zeros, and the warp that has the last page puts the new key and value both into its tiles and
into the cache. A short context uses only the splits that it can fill, and one split needs no merge.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.decode_step import (
    POOL_TAG,
    POSITION,
    DecodeStep,
    get_pool_tag,
    view_storage,
)
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.registers import (
    allocate_accumulators,
    unpack_pair,
    warp_reduce,
    warp_reduce_sum,
)
from tvm_schedules.cuda.tiling import FRAG_C_SIZE, VECTOR_COLUMNS, VECTOR_WORDS, WARP_SIZE
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape
from tvm_schedules.portable.rope import compute_query_scale
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Buffer,
    Expr,
    apply_softcap,
    bind_value,
    cast,
    emit_if,
    emit_if_else,
    emit_shared_memory_barrier,
    make_constant,
    mark_thread_invariant,
    sum_exprs,
)
from tvm_schedules.tir.paged_kv_args import KEY, VALUE
from tvm_schedules.versions import T, emit_unrolled_for, launch_with_bounds, tirx

_MMA_COLUMNS = 16
_QUAD_LANES = 4
_LANES_PER_HEAD = 16
_MAX_HEAD_DIM = 256
# Two blocks' worth of registers: the other half of the SM is for a matmul kernel.
_MIN_BLOCKS_PER_SM = 2
_PARTIALS_PER_BATCH = 8
_EMPTY_MAX, _MASKED_SCORE = -1e29, -1e30
_LOG2_E = math.log2(math.e)


def is_shape_supported(shape: AttentionShape, pair_count: int) -> bool:
    """Returns whether the kernel computes ``shape`` with ``pair_count`` rotating channel pairs."""
    return (
        shape.dtype in ("float16", "bfloat16")
        and shape.head_dim % _MMA_COLUMNS == 0
        and shape.head_dim <= _MAX_HEAD_DIM
        and pair_count % 2 == 0
    )


def get_shared_bytes(step: DecodeStep) -> int:
    """Returns the shared memory of a block: the tiles, the staged heads and a flag."""
    row_count = _get_warp_count(step.shape) * 2 * PAGE_TOKENS + step.group_heads + 2
    return row_count * _get_row_bytes(step.shape) + 4 * VECTOR_WORDS


def _get_warp_count(shape: AttentionShape) -> int:
    """Above 128 channels, a warp's tiles and accumulators are up to twice as large."""
    return 8 if shape.head_dim <= 128 else 4


def _get_row_bytes(shape: AttentionShape) -> int:
    """A row in shared memory is padded by 16 bytes, against bank conflicts."""
    return 2 * (shape.head_dim + VECTOR_COLUMNS)


def launch_fused_attention(
    step: DecodeStep,
    layer: Expr,
    get_first_key: Callable[[Expr], Expr],
    buffers: Sequence[Buffer],
    dependent_launch: DependentLaunch,
) -> None:
    """Emits the kernel.

    Args:
        step: The model's parameters and the layout of the state.
        layer: The index of the layer.
        get_first_key: Maps the new token's position to that of the first key that it attends to.
        buffers: A view [sequences, ...] of the start of the fused QKV, the layer's page pool, a
            view of the start of the state, and the output [sequences, query_heads, head_dim].
        dependent_launch: That of the enclosing function.
    """
    qkv_buffer, page_buffer, state_buffer, output_buffer = buffers
    shape, sequence_count = step.shape, qkv_buffer.shape[0]
    qkv_words = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim // 2
    qkv = view_storage(qkv_buffer, sequence_count * qkv_words, "int32")
    state = view_storage(state_buffer, sequence_count * step.record_words, "int32")
    output = view_storage(output_buffer, math.prod(output_buffer.shape) // 2, "uint32")
    pages = Array.view(page_buffer)
    # A batch has more head groups, and so needs fewer splits to fill the SMs.
    split_count = tirx.truncdiv(2 * step.max_split_count + sequence_count, sequence_count + 1)
    with launch_with_bounds(
        sequence_count * step.group_count * split_count,
        _get_warp_count(shape) * WARP_SIZE,
        _MIN_BLOCKS_PER_SM,
        dependent_launch.is_enabled,
    ) as (block_index, thread_index):
        dependent_launch.emit_trigger()
        block = _Block(step, state, split_count, block_index, thread_index)
        block.locate_keys(get_first_key)
        # An unused split exits without waiting, which frees its SM for the next kernel.
        with emit_if(mark_thread_invariant(block.split < block.used_split_count)):
            tiles = _PageTiles(block, pages)
            # The graph has frozen the page pools of the cache that it was captured with.
            pool_tag = state[step.get_offset(block.sequence, "header") + POOL_TAG]
            with emit_if(tirx.all(layer == 0, pool_tag != get_pool_tag(pages))):
                ptx.trap()
            dependent_launch.emit_wait()
            _stage_heads(block, qkv, block.sequence * qkv_words, layer)
            emit_shared_memory_barrier("shared.dyn")
            _attend_to_pages(block, tiles, layer)
            emit_shared_memory_barrier("shared.dyn")
            _emit_epilogue(block, output)


class _Block:
    """One block's indices, and its shared memory.

    That holds two tiles for each warp, then the staged heads: the queries, the key and the value.
    """

    def __init__(
        self,
        step: DecodeStep,
        state: Array,
        split_count: Expr,
        block_index: Expr,
        thread_index: Expr,
    ) -> None:
        self.step, self.shape, self.state = step, step.shape, state
        self.warp_count = _get_warp_count(self.shape)
        self.thread_index, self.thread_count = thread_index, self.warp_count * WARP_SIZE
        self.warp, self.lane = thread_index // WARP_SIZE, thread_index % WARP_SIZE
        self._split_count = split_count
        self.split = ptx.pin_register(tirx.truncmod(block_index, split_count))
        group_index = ptx.pin_register(tirx.truncdiv(block_index, split_count))
        self.sequence = tirx.truncdiv(group_index, step.group_count)
        self.group = tirx.truncmod(group_index, step.group_count)
        self.first_head = self.group * step.group_heads
        self.kv_head = tirx.truncdiv(self.first_head, self.shape.gqa_group_size)
        self.row_bytes = _get_row_bytes(self.shape)
        shared = Array.allocate(get_shared_bytes(step) // 4, "uint32", "shared.dyn")
        self._shared_address = ptx.get_shared_address(shared.get_address(0))
        self.flag_address = self.get_head_address(step.group_heads + 2)

    def locate_keys(self, get_first_key: Callable[[Expr], Expr]) -> None:
        """Loads the new token's position, and derives the range of keys and the splits in use."""
        header = self.step.get_offset(self.sequence, "header")
        self.position = bind_value(self.state[header + POSITION])
        self.first_key = get_first_key(self.position)
        self.first_page, self.last_page = self.first_key >> 4, self.position >> 4
        fillable_split_count = (self.last_page - self.first_page) // self.warp_count + 1
        self.used_split_count = ptx.pin_register(tirx.min(self._split_count, fillable_split_count))

    def get_tile_address(self, warp: Expr, kv_index: int) -> Expr:
        """Returns the shared address of the key or value tile of ``warp``."""
        return self._shared_address + (2 * warp + kv_index) * PAGE_TOKENS * self.row_bytes

    def get_head_address(self, row: Expr) -> Expr:
        """Returns the shared address of the staged head ``row``."""
        return self.get_tile_address(self.warp_count, KEY) + row * self.row_bytes


class _PageTiles:
    """A warp's key tile and value tile. The constructor requests those of its first page.

    Attributes:
        page_count: The number of pages that the warp processes.
    """

    def __init__(self, block: _Block, pages: Array) -> None:
        self._block, self._pages = block, pages
        self._stride = block.used_split_count * block.warp_count
        self._first_page = ptx.pin_register(
            block.first_page + block.split * block.warp_count + block.warp
        )
        self.page_count = ptx.pin_register(
            tirx.truncdiv(block.last_page - self._first_page + self._stride, self._stride)
        )
        # The ids of the current page and the next two. The last hides the latency of its load.
        self._page_ids = Array.allocate(3, "int32")
        for iteration in range(2):
            self._page_ids[iteration + 1] = self._load_page_id(iteration)
        for kv_index in (KEY, VALUE):
            self.request(kv_index, 0)

    def get_page(self, iteration: Expr) -> Expr:
        """Returns the index in the sequence of the warp's page ``iteration``."""
        return self._first_page + iteration * self._stride

    def advance(self, iteration: Expr) -> None:
        """Makes the page ``iteration`` the current one."""
        self._page_ids[0], self._page_ids[1] = self._page_ids[1], self._page_ids[2]
        self._page_ids[2] = self._load_page_id(iteration + 2)

    def _load_page_id(self, iteration: Expr) -> Expr:
        block = self._block
        page = tirx.min(self.get_page(iteration), block.last_page)
        return block.state[block.step.get_offset(block.sequence, "page_ids") + page]

    def _get_pool_offset(self, page_id: Expr, kv_index: int, slot: Expr) -> Expr:
        block = self._block
        return paged_kv_args.get_page_offset(block.shape, page_id, kv_index, block.kv_head, slot)

    def request(self, kv_index: int, iteration: Expr) -> None:
        """Starts copying a tile of the page after the current one, ``iteration``, if it exists."""
        block, row_vectors = self._block, self._block.shape.head_dim // VECTOR_COLUMNS
        with emit_if(iteration < self.page_count):
            cached_row_count = block.position - self.get_page(iteration) * PAGE_TOKENS
            start = self._get_pool_offset(self._page_ids[1], kv_index, 0)
            source = ptx.pin_register(
                ptx.convert_to_integer(self._pages.get_address(start + block.lane * VECTOR_COLUMNS))
            )
            with emit_unrolled_for(PAGE_TOKENS * row_vectors // WARP_SIZE) as copy:
                vector = copy * WARP_SIZE + block.lane
                row = vector // row_vectors
                # Each row's padding is one vector.
                address = block.get_tile_address(block.warp, kv_index) + 16 * (vector + row)
                vector_source = source + cast(16 * WARP_SIZE * copy, "uint64")
                ptx.cp_async_or_zero(address, vector_source, row < cached_row_count)
        ptx.cp_async_commit()

    def wait(self, kv_index: int, iteration: Expr) -> None:
        """Waits for a tile of the current page. In the last page, appends the new token to it."""
        block = self._block
        ptx.cp_async_wait(1)
        ptx.sync_warp()
        with emit_if(self.get_page(iteration) == block.last_page):
            with emit_if(block.lane < block.shape.head_dim // VECTOR_COLUMNS):
                slot, vector = block.position & PAGE_TOKENS - 1, Array.allocate(4, "uint32")
                address = (
                    block.get_head_address(block.step.group_heads + kv_index) + 16 * block.lane
                )
                ptx.load_shared_words(vector, 0, VECTOR_WORDS, address)
                words = [vector[index] for index in range(VECTOR_WORDS)]
                address = block.get_tile_address(block.warp, kv_index) + slot * block.row_bytes
                for index, word in enumerate(words):
                    ptx.store_shared(address + 16 * block.lane + 4 * index, word)
                # Several head groups can share a KV head.
                with emit_if(block.first_head == block.kv_head * block.shape.gqa_group_size):
                    start = self._get_pool_offset(self._page_ids[0], kv_index, slot)
                    address = self._pages.get_address(start + block.lane * VECTOR_COLUMNS)
                    ptx.store_vector(address, words)
            ptx.sync_warp()

    def load_fragments(self, kv_index: int, column_tile: Expr) -> list[Expr]:
        """Returns 16 columns of a tile: two B operands of keys, or an A operand of ``values.T``."""
        block, fragments = self._block, Array.allocate(4, "uint32")
        row = block.lane % 8 + block.lane // 16 * 8
        column = column_tile * _MMA_COLUMNS + block.lane // 8 % 2 * 8
        address = block.get_tile_address(block.warp, kv_index) + row * block.row_bytes + 2 * column
        ptx.load_matrices(fragments, 0, 4, address, transpose=kv_index == VALUE)
        return [fragments[index] for index in range(4)]


def _stage_heads(block: _Block, qkv: Array, qkv_offset: Expr, layer: Expr) -> None:
    """Writes the group's queries, the key and the value to shared memory, after norm and RoPE.

    Half a warp handles a head. A lane's item is two words, whose channels rotate with each other.
    """
    step, shape = block.step, block.shape
    head_words, item_count = shape.head_dim // 2, shape.head_dim // 4
    key_row, value_row = step.group_heads + KEY, step.group_heads + VALUE
    rows_per_round = block.thread_count // _LANES_PER_HEAD
    items_per_lane = ceil_div(item_count, _LANES_PER_HEAD)

    def get_item(index: Expr) -> tuple[Expr, Expr, list[Expr]]:
        """Returns whether the lane's item ``index`` exists, its number, and its two words."""
        unclamped = index * _LANES_PER_HEAD + block.lane % _LANES_PER_HEAD
        item, half = tirx.min(unclamped, item_count - 1), step.pair_count // 2
        rotating, fixed = (item, item + half), (2 * item, 2 * item + 1)
        words = [tirx.Select(item < half, *pair) for pair in zip(rotating, fixed, strict=True)]
        return unclamped < item_count, item, words

    def load_channels(array: Array, offset: Expr) -> Array:
        """Returns the four channels of each of the lane's items of the head at ``offset``."""
        loaded = Array.allocate(2 * items_per_lane, "uint32")
        with emit_unrolled_for(items_per_lane) as index:
            for half, word in enumerate(get_item(index)[2]):
                ptx.load_word(
                    loaded.with_offset(2 * index + half), array.get_address(offset + word)
                )
        return loaded

    def unpack_item(loaded: Array, index: Expr) -> list[Expr]:
        return [x for half in range(2) for x in unpack_pair(loaded[2 * index + half], shape.dtype)]

    for first_row in range(0, value_row + 1, rows_per_round):
        with emit_if(first_row + block.warp * (WARP_SIZE // _LANES_PER_HEAD) <= value_row):
            row = first_row + block.thread_index // _LANES_PER_HEAD
            is_query, is_value = row < key_row, row >= value_row
            kv_head = shape.query_heads + block.kv_head + tirx.Select(is_value, shape.kv_heads, 0)
            head = tirx.Select(is_query, block.first_head + row, kv_head)
            channels = load_channels(qkv, qkv_offset + head * head_words)
            rotations = Array.allocate(VECTOR_WORDS * items_per_lane, "uint32")
            with emit_unrolled_for(items_per_lane) as index:
                offset = step.get_rotation_offset(block.sequence, layer) + 4 * get_item(index)[1]
                ptx.load_vector(rotations, VECTOR_WORDS * index, block.state.get_address(offset))
            if step.norm_eps is not None:
                offset = step.get_norm_offset(block.sequence, layer)
                weights = load_channels(block.state, offset + tirx.Select(is_query, 0, head_words))
                squares = allocate_accumulators(1)
                with emit_unrolled_for(items_per_lane) as index:
                    square = sum_exprs([x * x for x in unpack_item(channels, index)])
                    squares[0] += tirx.Select(get_item(index)[0], square, 0.0)
                mean_square = warp_reduce_sum(squares[0], _LANES_PER_HEAD) * (1 / shape.head_dim)
                inverse_rms = ptx.pin_register(tirx.rsqrt(mean_square + step.norm_eps))

            with emit_unrolled_for(items_per_lane) as index:
                x = unpack_item(channels, index)
                if step.norm_eps is not None:
                    pairs = zip(x, unpack_item(weights, index), strict=True)
                    x = [bind_value(value * inverse_rms * weight) for value, weight in pairs]
                cos, sin = (
                    [_as_float(rotations[VECTOR_WORDS * index + start + i]) for i in range(2)]
                    for start in (0, 2)
                )
                rotated = (
                    [x[i] * cos[i] - x[i + 2] * sin[i] for i in range(2)],
                    [x[i + 2] * cos[i] + x[i] * sin[i] for i in range(2)],
                )
                exists, _, words = get_item(index)
                with emit_if(tirx.all(exists, row <= value_row)):
                    for half, word in enumerate(words):
                        packed = bind_value(ptx.pack_pair(shape.dtype, *rotated[half]))
                        packed = tirx.Select(is_value, channels[2 * index + half], packed)
                        address = block.get_head_address(row) + 4 * word
                        ptx.store_shared(address, packed)


def _attend_to_pages(block: _Block, tiles: _PageTiles, layer: Expr) -> None:
    """Runs a warp's online softmax in base 2, and leaves its partial results in its tiles.

    Lane ``4 * g + t`` has the scores of head g for the slots 2t, 2t + 1, 2t + 8 and 2t + 9, which
    is the B operand of the second product. There it accumulates the heads 2t and 2t + 1.
    """
    step, shape = block.step, block.shape
    column_tile_count = shape.head_dim // _MMA_COLUMNS
    quad, quad_lane = block.lane // _QUAD_LANES, block.lane % _QUAD_LANES
    queries = Array.allocate(2 * column_tile_count, "uint32")
    with emit_unrolled_for(column_tile_count) as tile:
        address = block.get_head_address(tirx.min(block.lane % 8, step.group_heads - 1))
        address += 2 * (tile * _MMA_COLUMNS + block.lane // 8 % 2 * 8)
        ptx.load_matrices(queries, 2 * tile, 2, address)
    accumulators = allocate_accumulators(FRAG_C_SIZE * column_tile_count)
    row_sum = allocate_accumulators(1)
    row_max = Array.allocate_filled(1, make_constant(_EMPTY_MAX, "float32"))
    score_scale: Expr = step.score_scale
    if step.query_scale:
        query_scale = compute_query_scale(step.query_scale, block.position)
        if step.scaled_layers is not None:
            is_scaled = tirx.any(*(layer == index for index in step.scaled_layers))
            query_scale = bind_value(tirx.Select(is_scaled, query_scale, 1.0))
        score_scale *= query_scale

    with T.serial(tiles.page_count, unroll=False) as iteration:
        tiles.advance(iteration)
        tiles.wait(KEY, iteration)
        products, zero = allocate_accumulators(2 * FRAG_C_SIZE), make_constant(0, "uint32")
        with emit_unrolled_for(column_tile_count) as tile:
            keys = tiles.load_fragments(KEY, tile)
            frag_a = [queries[2 * tile], zero, queries[2 * tile + 1], zero]
            for half in range(2):
                frag_b = keys[2 * half : 2 * half + 2]
                ptx.mma(shape.dtype, products, FRAG_C_SIZE * half, frag_a, frag_b)
        ptx.sync_warp()
        tiles.request(KEY, iteration + 1)

        scores = Array.allocate(4, "float32")
        new_max = Array.allocate_filled(1, row_max[0])
        for index in range(4):
            half, column = divmod(index, 2)
            key = tiles.get_page(iteration) * PAGE_TOKENS + 8 * half + 2 * quad_lane + column
            score = products[FRAG_C_SIZE * half + column] * score_scale
            score = apply_softcap(score, shape.score_softcap) * _LOG2_E
            is_visible = tirx.all(key >= block.first_key, key <= block.position)
            scores[index] = tirx.Select(is_visible, score, _MASKED_SCORE)
            new_max[0] = tirx.max(new_max[0], scores[index])
        new_max[0] = warp_reduce(new_max[0], _QUAD_LANES, tirx.max)
        correction = ptx.pin_register(tirx.exp2(row_max[0] - new_max[0]))
        row_max[0] = new_max[0]
        weights = [bind_value(tirx.exp2(scores[index] - row_max[0])) for index in range(4)]
        row_sum[0] = row_sum[0] * correction + sum_exprs(weights)
        frag_b = [bind_value(ptx.pack_pair(shape.dtype, *weights[i : i + 2])) for i in (0, 2)]
        corrections = [
            bind_value(ptx.shuffle(correction, (2 * quad_lane + column) * _QUAD_LANES))
            for column in range(2)
        ]

        tiles.wait(VALUE, iteration)
        with emit_unrolled_for(column_tile_count) as tile:
            for index in range(FRAG_C_SIZE):
                accumulators[FRAG_C_SIZE * tile + index] *= corrections[index % 2]
            frag_a = tiles.load_fragments(VALUE, tile)
            ptx.mma(shape.dtype, accumulators, FRAG_C_SIZE * tile, frag_a, frag_b)
        ptx.sync_warp()
        tiles.request(VALUE, iteration + 1)

    def store_partial(head: Expr, column: Expr, value: Expr) -> None:
        address = block.get_tile_address(block.warp, KEY) + 4 * (head * step.partial_words + column)
        ptx.store_shared(address, _as_word(value))

    with emit_unrolled_for(column_tile_count) as tile:
        for index in range(FRAG_C_SIZE):
            column = tile * _MMA_COLUMNS + index // 2 * 8 + quad
            value = accumulators[FRAG_C_SIZE * tile + index]
            store_partial(2 * quad_lane + index % 2, column, value)
    total = warp_reduce_sum(row_sum[0], _QUAD_LANES)
    with emit_if(quad_lane == 0):
        store_partial(quad, shape.head_dim, row_max[0])
        store_partial(quad, shape.head_dim + 1, total)


class _MergedPartials:
    """Four columns of one head, merged over partial results."""

    def __init__(self, step: DecodeStep, head: Expr, column: Expr) -> None:
        self._output_offset = head * step.partial_words + column
        self._max_offset = head * step.partial_words + step.shape.head_dim
        self._column, self._dtype = column, step.shape.dtype
        self._outputs, self._sum = allocate_accumulators(4), allocate_accumulators(1)
        self._max = Array.allocate_filled(1, make_constant(_EMPTY_MAX, "float32"))

    def add_batch(
        self, size: int, valid_count: Expr, load: Callable[[Array, Expr, int, Expr, Expr], None]
    ) -> None:
        """Adds the first ``valid_count`` of ``size`` partial results, whose loads all overlap.

        ``load(registers, index, count, partial, offset)`` loads ``count`` words of a result.
        """
        outputs, statistics = Array.allocate(4 * size, "uint32"), Array.allocate(2 * size, "uint32")
        with emit_unrolled_for(size) as index:
            partial_index = tirx.min(index, valid_count - 1)
            load(outputs, 4 * index, 4, partial_index, self._output_offset)
            load(statistics, 2 * index, 2, partial_index, self._max_offset)
        old_max = ptx.pin_register(self._max[0])
        with emit_unrolled_for(size) as index:
            self._max[0] = tirx.max(self._max[0], _as_float(statistics[2 * index]))
        correction = bind_value(tirx.exp2(old_max - self._max[0]))
        self._sum[0] *= correction
        for column in range(4):
            self._outputs[column] *= correction
        with emit_unrolled_for(size) as index:
            weight = tirx.exp2(_as_float(statistics[2 * index]) - self._max[0])
            weight = bind_value(tirx.Select(index < valid_count, weight, 0.0))
            self._sum[0] += weight * _as_float(statistics[2 * index + 1])
            for column in range(4):
                self._outputs[column] += weight * _as_float(outputs[4 * index + column])

    def store_partial(self, state: Array, start: Expr) -> None:
        """Stores the merged values in the partial result at ``start``."""
        words = [_as_word(self._outputs[column]) for column in range(4)]
        ptx.store_vector(state.get_address(start + self._output_offset), words)
        with emit_if(self._column == 0):
            words = [_as_word(self._max[0]), _as_word(self._sum[0])] * 2
            ptx.store_vector(state.get_address(start + self._max_offset), words)

    def store_output(self, output: Array, index: Expr) -> None:
        """Stores the normalized columns in the two words from ``output[index]`` on."""
        inverse_sum = bind_value(1 / self._sum[0])
        for word in range(2):
            pair = (self._outputs[2 * word + half] * inverse_sum for half in range(2))
            output[index + word] = ptx.pack_pair(self._dtype, *pair)


def _emit_epilogue(block: _Block, output: Array) -> None:
    """Merges the warps. With several splits, the last block to arrive also merges those."""
    step, shape, state = block.step, block.shape, block.state
    item_count, items_per_head = step.group_heads * shape.head_dim // 4, shape.head_dim // 4
    split_words = step.group_heads * step.partial_words
    group_start = step.get_offset(block.sequence, "partials")
    group_start += block.group * step.max_split_count * split_words
    output_start = (block.sequence * shape.query_heads + block.first_head) * shape.head_dim // 2

    def for_each_item(emit: Callable[[_MergedPartials, Expr], None]) -> None:
        with T.serial(ceil_div(item_count, block.thread_count), unroll=False) as iteration:
            item = iteration * block.thread_count + block.thread_index
            with emit_if(item < item_count):
                merged = _MergedPartials(step, item // items_per_head, item % items_per_head * 4)
                emit(merged, output_start + 2 * item)

    def load_warp(registers: Array, index: Expr, count: int, warp: Expr, offset: Expr) -> None:
        address = block.get_tile_address(warp, KEY) + 4 * offset
        ptx.load_shared_words(registers, index, count, address)

    def merge_warps(merged: _MergedPartials, output_index: Expr) -> None:
        merged.add_batch(block.warp_count, block.warp_count, load_warp)
        emit_if_else(
            block.used_split_count == 1,
            partial(merged.store_output, output, output_index),
            partial(merged.store_partial, state, group_start + block.split * split_words),
        )

    def merge_splits(merged: _MergedPartials, output_index: Expr) -> None:
        size = min(_PARTIALS_PER_BATCH, step.max_split_count)
        with T.serial(ceil_div(block.used_split_count, size), unroll=False) as batch:

            def load(registers: Array, index: Expr, count: int, split: Expr, offset: Expr) -> None:
                offset += group_start + (batch * size + split) * split_words
                ptx.load_coherent(registers, index, count, state.get_address(offset))

            merged.add_batch(size, block.used_split_count - batch * size, load)
        merged.store_output(output, output_index)

    for_each_item(merge_warps)
    with emit_if(mark_thread_invariant(block.used_split_count > 1)):
        emit_shared_memory_barrier("shared.dyn")
        with emit_if(block.thread_index == 0):
            counter = state.get_address(step.get_offset(block.sequence, "counters") + block.group)
            arrival_index = ptx.count_arrival(counter, block.used_split_count)
            ptx.store_shared(block.flag_address, bind_value(arrival_index))
        emit_shared_memory_barrier("shared.dyn")
        arrival_index = ptx.load_shared(block.flag_address, "uint32")
        with emit_if(cast(arrival_index, "int32") == block.used_split_count - 1):
            for_each_item(merge_splits)


def _as_float(word: Expr) -> Expr:
    return tirx.reinterpret("float32", word)


def _as_word(value: Expr) -> Expr:
    return tirx.reinterpret("uint32", value)
