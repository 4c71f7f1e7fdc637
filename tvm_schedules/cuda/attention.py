"""The decode function of TVM's paged KV cache, and the kernel that it launches by default.

The cache calls the function once for each block depth; a forked sequence has two. The scale is the
only scalar that the cache forwards, so ``relax/decode_graph.py`` uses it to pass two commands. A
command's ``q`` and ``lse`` are views that only supply addresses. That ``lse`` has no rows, which
tells the first depth from the second, where the cache substitutes its own::

    scale                  kernel                          q        lse
    0                      export (decode_step.py)         state    the step's input
    +-(65536 + layer)      fused_attention.py, one depth   QKV      state
    any other              the kernel below                queries  log-sum-exp

In the kernel below, a block handles one query head of one sequence, and its 16 warps take the pages
round-robin. In a warp, a group of adjacent lanes shares one key. For a head size of 128::

    grid    blockIdx.x = query head, blockIdx.y = sequence
    block   page 0   page 1   ...   page 15   page 16   ...
            warp 0   warp 1   ...   warp 15   warp 0    ...
    warp                          cols 0-7   cols 8-15   ...   cols 120-127
            slots 0, 2, .., 14    lane 0     lane 1      ...   lane 15
            slots 1, 3, .., 15    lane 16    lane 17     ...   lane 31

Each lane group runs its own online softmax. The groups are merged with shuffles, and the warps
through shared memory, after the kernel's only barrier. TVM's kernel instead has a block for each KV
head, which stalls on two dependent loads and a barrier for every 16 to 32 keys.
"""

import math
from collections.abc import Sequence
from functools import partial

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.decode_step import DecodeStep, launch_export
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.fused_attention import launch_fused_attention
from tvm_schedules.cuda.merge_state import MERGE_STATE_NAME, build_merge_state
from tvm_schedules.cuda.registers import (
    allocate_accumulators,
    unpack_pair,
    warp_reduce_sum,
)
from tvm_schedules.cuda.tiling import VECTOR_COLUMNS, VECTOR_WORDS, WARP_SIZE
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    apply_softcap,
    bind_value,
    build_prim_func,
    cast,
    emit_if,
    emit_kernel_body,
    emit_shared_memory_barrier,
    make_constant,
    mark_thread_invariant,
    replace_kernels,
    sum_exprs,
)
from tvm_schedules.tir.paged_kv_args import GPU_DECODE_KERNEL
from tvm_schedules.versions import IRModule, PrimFunc, T, Target, emit_unrolled_for, tirx

_WARP_COUNT = 16
# The key vectors in flight per lane. With as many value vectors, they use half of its registers.
_MAX_VECTORS_IN_FLIGHT = 8

EXPORT_COMMAND = 0.0
"""The scale argument that selects the export kernel."""
_FIRST_ATTENTION_COMMAND = 2.0**16


def encode_attention_command(layer: int, is_local: bool) -> float:
    """Returns the scale argument that selects the fused kernel for ``layer``."""
    return (_FIRST_ATTENTION_COMMAND + layer) * (-1 if is_local else 1)


def replace_cuda_attention_kernels(
    module: IRModule, shape: AttentionShape, target: Target, step: DecodeStep | None
) -> IRModule:
    """Returns ``module`` with TVM's merge and decode kernels replaced, where it has them.

    The merge kernel is replaced for every ``shape``. The decode kernel is replaced for 16-bit
    dtypes and head sizes that are a multiple of 8 from 16 to 256, and requires a cache that applies
    RoPE before it stores keys. TVM's separate decode kernel for sliding windows is kept. With a
    ``step``, the decode function also accepts the commands.
    """
    builders = {MERGE_STATE_NAME: partial(build_merge_state, shape)}
    if step:
        builders[GPU_DECODE_KERNEL] = partial(build_decode_commands, step, target)
    elif _is_decode_supported(shape):
        builders[GPU_DECODE_KERNEL] = partial(build_decode_attention, shape)
    names = {variable.name_hint for variable in module.get_global_vars()}
    kernels = {name: build() for name, build in builders.items() if name in names}
    return replace_kernels(module, kernels)


def _is_decode_supported(shape: AttentionShape) -> bool:
    return (
        shape.dtype in ("float16", "bfloat16")
        and shape.head_dim % VECTOR_COLUMNS == 0
        and 16 <= shape.head_dim <= WARP_SIZE * VECTOR_COLUMNS
    )


def build_decode_attention(shape: AttentionShape) -> PrimFunc:
    """Returns the decode function for ``shape``, without the commands.

    Its query and output are [sequences, query_heads, head_dim], and its base-2 log-sum-exp is
    float32 [sequences, query_heads].
    """

    def emit() -> None:
        parameters = _DecodeParameters(shape)
        with emit_kernel_body():
            _launch_decode_attention(parameters, DependentLaunch(is_enabled=False))

    return build_prim_func(emit)


def build_decode_commands(step: DecodeStep, target: Target) -> PrimFunc:
    """Returns the function of ``build_decode_attention`` with the commands for ``step``."""
    dependent_launch = DependentLaunch.for_target(target)
    function = build_prim_func(partial(_emit_decode_commands, step, dependent_launch))
    return dependent_launch.annotate_function(function)


class _DecodeParameters:
    """Declares the parameters of TVM's decode function."""

    def __init__(self, shape: AttentionShape) -> None:
        self.shape = shape
        self.q = paged_kv_args.declare_heads("q", shape, shape.query_heads)
        self.table = paged_kv_args.PageTableArguments(shape, is_sliding=False)
        self.positions = paged_kv_args.declare_indices("positions")
        self.arguments = paged_kv_args.AttentionArguments(shape, has_causal_flag=False)


def _emit_decode_commands(step: DecodeStep, dependent_launch: DependentLaunch) -> None:
    parameters = _DecodeParameters(step.shape)
    q, arguments = parameters.q, parameters.arguments
    (output, lse), command = arguments.results, tirx.abs(arguments.signed_scale)
    with emit_kernel_body():
        is_first_depth = lse.shape[0] == 0
        is_scale = tirx.all(command > EXPORT_COMMAND, command < _FIRST_ATTENTION_COMMAND)
        with emit_if(mark_thread_invariant(is_scale)):
            _launch_decode_attention(parameters, dependent_launch)
        with emit_if(mark_thread_invariant(command <= EXPORT_COMMAND)):
            table, positions = paged_kv_args.PageTable(parameters.table), parameters.positions
            launch_export(
                step, table, Array.view(positions), q, lse, is_first_depth, dependent_launch
            )
        attends = tirx.all(command >= _FIRST_ATTENTION_COMMAND, is_first_depth)
        with emit_if(mark_thread_invariant(attends)):
            launch_fused_attention(
                step,
                cast(command - _FIRST_ATTENTION_COMMAND, "int32"),
                partial(arguments.get_first_key_index, first_key_position=0),
                (q, parameters.table.buffers[0], lse, output),
                dependent_launch,
            )


def _launch_decode_attention(
    parameters: _DecodeParameters, dependent_launch: DependentLaunch
) -> None:
    shape, arguments = parameters.shape, parameters.arguments
    table = paged_kv_args.PageTable(parameters.table)
    buffers = (parameters.q, parameters.positions, *arguments.results)
    queries, positions, output, lse = map(Array.view, buffers)
    # The head varies fastest, so concurrent blocks share their KV head through L2.
    with (
        T.launch_thread("blockIdx.x", shape.query_heads) as head,
        T.launch_thread("blockIdx.y", queries.shape[0]) as sequence,
        T.launch_thread("threadIdx.x", _WARP_COUNT * WARP_SIZE) as thread_index,
    ):
        dependent_launch.emit_wait()
        row, warp = sequence * shape.query_heads + head, thread_index // WARP_SIZE
        first_key = bind_value(
            arguments.get_first_key_index(positions[sequence], table.key_positions[sequence])
        )
        pages = paged_kv_args.SequencePages(table, sequence, first_key)
        page_count, last_page_length = pages.page_count, bind_value(pages.last_page_length)
        softmax = _OnlineSoftmax(shape, thread_index % WARP_SIZE)
        softmax.load_query(queries, row, arguments.score_scale)

        def load_page_id(index: Expr) -> Expr:
            return pages.get_page_id(tirx.min(index, page_count - 1))

        with emit_if(warp < page_count):
            next_page = Array.allocate_filled(1, load_page_id(warp))
            with T.serial(ceil_div(page_count - warp, _WARP_COUNT), unroll=False) as iteration:
                index, page = iteration * _WARP_COUNT + warp, bind_value(next_page[0])
                next_page[0] = load_page_id(index + _WARP_COUNT)
                is_last_page = index == page_count - 1
                end_slot = bind_value(tirx.Select(is_last_page, last_page_length, PAGE_TOKENS))
                first_slot = tirx.Select(index == 0, first_key % PAGE_TOKENS, 0)
                kv_head = head // shape.gqa_group_size
                softmax.accumulate_page(table.pages, page, kv_head, first_slot, end_slot)
        softmax.emit_epilogue(thread_index, output, lse, row)


class _OnlineSoftmax:
    """The online softmax of one lane group, in base 2. Each lane has one vector of the head."""

    def __init__(self, shape: AttentionShape, lane: Expr) -> None:
        self._shape, self._lane = shape, lane
        self._vectors_per_head = shape.head_dim // VECTOR_COLUMNS
        self._lanes_per_key = 2 ** (self._vectors_per_head - 1).bit_length()
        self._keys_per_warp = WARP_SIZE // self._lanes_per_key
        # Lanes past the end of the head load its last vector again, and their query is zero.
        vector = tirx.min(lane % self._lanes_per_key, self._vectors_per_head - 1)
        self._column = vector * VECTOR_COLUMNS
        self._query = Array.allocate(VECTOR_COLUMNS, "float32")
        self._accumulators = allocate_accumulators(VECTOR_COLUMNS)
        self._row_sum = allocate_accumulators(1)
        self._row_max = Array.allocate_filled(
            1, make_constant(paged_kv_args.INITIAL_ROW_MAX, "float32")
        )

    def _unpack_vector(self, words: Array, vector: Expr) -> Sequence[Expr]:
        pairs = (words[vector * VECTOR_WORDS + word] for word in range(VECTOR_WORDS))
        return [value for pair in pairs for value in unpack_pair(pair, self._shape.dtype)]

    def load_query(self, queries: Array, row: Expr, score_scale: Expr) -> None:
        """Loads this lane's vector of ``queries[row]``, times ``score_scale * log2(e)``."""
        words = Array.allocate(VECTOR_WORDS, "uint32")
        ptx.load_vector(words, 0, queries.get_address(row * self._shape.head_dim + self._column))
        is_in_head = self._lane % self._lanes_per_key < self._vectors_per_head
        scale = bind_value(tirx.Select(is_in_head, score_scale * math.log2(math.e), 0.0))
        for index, value in enumerate(self._unpack_vector(words, 0)):
            self._query[index] = value * scale

    def accumulate_page(
        self, pages: Array, page: Expr, kv_head: Expr, first_slot: Expr, end_slot: Expr
    ) -> None:
        """Attends to the slots ``[first_slot, end_slot)`` of ``page``."""
        shape, keys_per_warp = self._shape, self._keys_per_warp
        load_count = min(PAGE_TOKENS // keys_per_warp, _MAX_VECTORS_IN_FLIGHT)
        with T.serial(PAGE_TOKENS // (keys_per_warp * load_count), unroll=False) as iteration:

            def get_slot(load: Expr) -> Expr:
                lane_group = self._lane // self._lanes_per_key
                return (iteration * load_count + load) * keys_per_warp + lane_group

            keys, values = (Array.allocate(load_count * VECTOR_WORDS, "uint32") for _ in range(2))
            for kv_index, registers in enumerate((keys, values)):
                base = bind_value(paged_kv_args.get_page_offset(shape, page, kv_index, kv_head, 0))
                with emit_unrolled_for(load_count) as load:
                    # Unused slots may contain NaN, which a weight of zero would not cancel.
                    offset = tirx.min(get_slot(load), end_slot - 1) * shape.head_dim + self._column
                    ptx.load_vector(
                        registers, load * VECTOR_WORDS, pages.get_address(base + offset)
                    )

            scores = Array.allocate(load_count, "float32")
            new_max = Array.allocate_filled(1, self._row_max[0])
            with emit_unrolled_for(load_count) as load:
                score = self._compute_score(self._unpack_vector(keys, load))
                is_visible = tirx.all(get_slot(load) >= first_slot, get_slot(load) < end_slot)
                scores[load] = tirx.Select(is_visible, score, -1e30)
                new_max[0] = tirx.max(new_max[0], scores[load])
            self._update_row_max(new_max[0])
            with emit_unrolled_for(load_count) as load:
                weight = bind_value(tirx.exp2(scores[load] - self._row_max[0]))
                self._row_sum[0] += weight
                for index, value in enumerate(self._unpack_vector(values, load)):
                    self._accumulators[index] += weight * value

    def _compute_score(self, key: Sequence[Expr]) -> Expr:
        products = [self._query[index] * value for index, value in enumerate(key)]
        score = warp_reduce_sum(sum_exprs(products), self._lanes_per_key)
        softcap = self._shape.score_softcap
        return apply_softcap(score, softcap * math.log2(math.e)) if softcap else score

    def _update_row_max(self, new_max: Expr) -> None:
        """Sets the row maximum, and rescales the row sum and the accumulators to match."""
        correction = bind_value(tirx.exp2(self._row_max[0] - new_max))
        self._row_max[0] = new_max
        self._row_sum[0] *= correction
        with emit_unrolled_for(VECTOR_COLUMNS) as index:
            self._accumulators[index] *= correction

    def _merge_lane_groups(self) -> None:
        lane_mask = self._lanes_per_key
        while lane_mask < WARP_SIZE:
            other_max = ptx.shuffle_xor(self._row_max[0], lane_mask)
            self._update_row_max(bind_value(tirx.max(self._row_max[0], other_max)))
            self._row_sum[0] += ptx.shuffle_xor(self._row_sum[0], lane_mask)
            with emit_unrolled_for(VECTOR_COLUMNS) as index:
                self._accumulators[index] += ptx.shuffle_xor(self._accumulators[index], lane_mask)
            lane_mask *= 2

    def emit_epilogue(self, thread_index: Expr, output: Array, lse: Array, row: Expr) -> None:
        """Merges the warps and stores ``row``. The LSE is in base 2, as the merge kernel needs."""
        head_dim, warp = self._shape.head_dim, thread_index // WARP_SIZE
        self._merge_lane_groups()
        warp_outputs = Array.allocate(_WARP_COUNT * head_dim, "float32", "shared")
        warp_maxima = Array.allocate(_WARP_COUNT, "float32", "shared")
        warp_sums = Array.allocate(_WARP_COUNT, "float32", "shared")
        with emit_if(self._lane < self._vectors_per_head):
            for index in range(0, VECTOR_COLUMNS, 4):
                offset = warp * head_dim + self._lane * VECTOR_COLUMNS + index
                warp_outputs[offset] = self._accumulators.load(index, 4)
        with emit_if(self._lane == 0):
            warp_maxima[warp], warp_sums[warp] = self._row_max[0], self._row_sum[0]
        emit_shared_memory_barrier()
        with emit_if(thread_index < head_dim):
            # `merged` holds the row sum and this thread's column of the unnormalized output.
            row_max, merged = Array.allocate_filled(1, warp_maxima[0]), allocate_accumulators(2)
            with emit_unrolled_for(_WARP_COUNT) as index:
                row_max[0] = tirx.max(row_max[0], warp_maxima[index])
            with emit_unrolled_for(_WARP_COUNT) as index:
                correction = bind_value(tirx.exp2(warp_maxima[index] - row_max[0]))
                merged[0] += correction * warp_sums[index]
                merged[1] += correction * warp_outputs[index * head_dim + thread_index]
            row_sum = bind_value(tirx.max(merged[0], 1e-30))
            output.store_floats(row * head_dim + thread_index, merged[1] / row_sum)
            with emit_if(thread_index == 0):
                lse[row] = row_max[0] + tirx.log2(row_sum)
