"""GPU attention with sliding windows and a softcap, which TVM's kernels lack.

One block computes one head of one query token. RoPE must be applied before keys are stored, except
in the paged prefill of a rolling cache, which rotates queries and keys as it loads them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tvm.relax.frontend.nn.llm.position_embedding import switch_rope_freq_func

from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Buffer,
    Expr,
    apply_softcap,
    bind_value,
    bind_variable,
    build_prim_func,
    cast,
    emit_if,
    emit_kernel_body,
    emit_shared_memory_barrier,
    make_constant,
    sum_exprs,
)
from tvm_schedules.tir.paged_kv_args import KEY, VALUE
from tvm_schedules.versions import PrimFunc, T, tirx

SLIDING_PREFILL_KERNEL = "batch_prefill_paged_kv_sliding_window"
"""The name of TVM's paged prefill kernel for a rolling cache, which evicts old tokens."""

_THREAD_COUNT = 128
_MAX_THREADS_PER_KEY = 16
# The number of keys that are scored between two barriers.
_KV_TILE_SIZE = 64


@dataclass(frozen=True)
class _KVSequence:
    """The keys and values of one KV head of one sequence."""

    key_count: Expr
    first_position: Expr
    load: Callable[[int, Expr, Expr], Expr]
    """Maps (``KEY`` or ``VALUE``, key index, channel) to a float32."""


def build_attention_kernels(
    shape: AttentionShape, prefill_chunk_size: int | None = None, is_rolling: bool = False
) -> dict[str, PrimFunc]:
    """Returns the kernels that ``shape`` needs, by the names of the TVM kernels that they replace.

    Args:
        shape: The attention heads, the window and the softcap.
        prefill_chunk_size: The largest token count of one call, if it is known. Within a chunk
            that fits in a uniform window, TVM's kernel is exact, and it reads each key less often.
        is_rolling: Whether the cache may evict tokens. It must then keep fewer than ``window``.
    """
    emitters: dict[str, Callable[..., None]] = {
        paged_kv_args.GPU_DECODE_KERNEL: partial(_emit_paged_attention, is_decode=True),
        "batch_prefill_paged_kv": partial(_emit_paged_attention, is_decode=False),
    }
    has_only_uniform_window = shape.is_window_uniform and shape.score_softcap is None
    chunk_fits_window = (prefill_chunk_size or math.inf) <= (shape.window or 0)
    if not (has_only_uniform_window and chunk_fits_window):
        emitters["batch_prefill_ragged_kv"] = _emit_ragged_prefill
    if is_rolling and has_only_uniform_window and shape.cache_applies_rope:
        emitters[SLIDING_PREFILL_KERNEL] = partial(
            _emit_paged_attention, is_decode=False, is_sliding=True
        )
    return {name: build_prim_func(partial(emit, shape)) for name, emit in emitters.items()}


def _emit_paged_attention(shape: AttentionShape, is_decode: bool, is_sliding: bool = False) -> None:
    q = paged_kv_args.declare_heads("q", shape, shape.query_heads)
    q_indptr = None if is_decode else paged_kv_args.declare_indices("q_indptr")
    table_arguments = paged_kv_args.PageTableArguments(shape, is_sliding)
    positions = paged_kv_args.declare_indices("positions")
    arguments = paged_kv_args.AttentionArguments(shape, has_causal_flag=not is_decode)
    with emit_kernel_body():
        table = paged_kv_args.PageTable(table_arguments)

        def get_kv_sequence(sequence: Expr, kv_head: Expr) -> _KVSequence:
            pages = paged_kv_args.SequencePages(table, sequence)

            def load(kv_index: int, key_index: Expr, channel: Expr) -> Expr:
                return table.pages.load_floats(
                    pages.get_offset(kv_index, kv_head, key_index) + channel
                )

            return _KVSequence(pages.key_count, table.key_positions[sequence], load)

        _emit_grid(shape, q, q_indptr, positions, arguments, get_kv_sequence, is_sliding)


def _emit_ragged_prefill(shape: AttentionShape) -> None:
    ragged = paged_kv_args.RaggedArguments(shape)
    arguments = paged_kv_args.AttentionArguments(shape, has_causal_flag=True)
    with emit_kernel_body():
        *kv, kv_indptr, key_positions = map(
            Array.view, (ragged.k, ragged.v, ragged.kv_indptr, ragged.key_positions)
        )

        def get_kv_sequence(sequence: Expr, kv_head: Expr) -> _KVSequence:
            start = bind_value(kv_indptr[sequence])

            def load(kv_index: int, key_index: Expr, channel: Expr) -> Expr:
                row = (start + key_index) * shape.kv_heads + kv_head
                return kv[kv_index].load_floats(row * shape.head_dim + channel)

            return _KVSequence(kv_indptr[sequence + 1] - start, key_positions[sequence], load)

        _emit_grid(shape, ragged.q, ragged.q_indptr, ragged.positions, arguments, get_kv_sequence)


def _emit_grid(
    shape: AttentionShape,
    q: Buffer,
    q_indptr: Buffer | None,
    positions: Buffer,
    arguments: paged_kv_args.AttentionArguments,
    get_kv_sequence: Callable[[Expr, Expr], _KVSequence],
    applies_rope: bool = False,
) -> None:
    """Emits a block for each token and head. Without ``q_indptr``, each sequence has one token."""
    queries, query_positions, output, lse = map(Array.view, (q, positions, *arguments.results))
    indptr = None if q_indptr is None else Array.view(q_indptr)
    with (
        T.launch_thread("blockIdx.x", q.shape[0]) as token,
        T.launch_thread("blockIdx.y", shape.query_heads) as head,
        T.launch_thread("threadIdx.x", _THREAD_COUNT) as thread,
    ):
        sequence, masked_count = token, 0
        if indptr is not None:
            preceding_sequences = Array.allocate_filled(1, make_constant(0, "int32"))
            with T.serial(indptr.shape[0] - 2) as index:
                preceding_sequences[0] += tirx.Select(indptr[index + 1] <= token, 1, 0)
            sequence = bind_value(preceding_sequences[0])
            masked_count = tirx.Select(arguments.causal > 0, indptr[sequence + 1] - 1 - token, 0)
        kv = get_kv_sequence(sequence, head // shape.gqa_group_size)
        start = arguments.get_first_key_index(query_positions[token], kv.first_position)
        end = kv.key_count - masked_count
        row = token * shape.query_heads + head

        def load_query(channel: Expr) -> Expr:
            return queries.load_floats(row * shape.head_dim + channel)

        if applies_rope:
            kv = _rotate_keys(shape, arguments, kv)
            query = partial(_load_rotated, shape, arguments, load_query, query_positions[token])
        softmax = _OnlineSoftmax(
            shape, thread, query if applies_rope else load_query, arguments.score_scale
        )
        softmax.accumulate(kv, bind_value(tirx.min(start, end)), bind_value(end))
        softmax.store_result(output, lse, row)


def _load_rotated(
    shape: AttentionShape,
    arguments: paged_kv_args.AttentionArguments,
    load: Callable[[Expr], Expr],
    position: Expr,
    channel: Expr,
) -> Expr:
    """Returns ``channel`` of the head that ``load`` reads, after RoPE at ``position``."""
    half = shape.head_dim // 2
    cos, sin, definitions = switch_rope_freq_func(dict(shape.rope_scaling))(
        cast(position, "float32") * arguments.rope_scale,
        channel,
        shape.head_dim,
        arguments.rope_theta,
        "float32",
    )
    for variable, value in reversed(definitions.items()):
        bind_variable(variable, value)
    partner = load((channel + half) % shape.head_dim) * tirx.Select(channel < half, -1.0, 1.0)
    return load(channel) * cos + partner * sin


def _rotate_keys(
    shape: AttentionShape, arguments: paged_kv_args.AttentionArguments, kv: _KVSequence
) -> _KVSequence:
    def load(kv_index: int, key_index: Expr, channel: Expr) -> Expr:
        load_channel = partial(kv.load, kv_index, key_index)
        if kv_index == VALUE:
            return load_channel(channel)
        return _load_rotated(shape, arguments, load_channel, kv.first_position + key_index, channel)

    return replace(kv, load=load)


class _OnlineSoftmax:
    """The attention of one query, computed by one block. ``load_query`` reads a channel of it.

    Several threads compute each score together. Each thread then accumulates some value channels.
    """

    def __init__(
        self,
        shape: AttentionShape,
        thread: Expr,
        load_query: Callable[[Expr], Expr],
        score_scale: Expr,
    ) -> None:
        self._shape, self._thread = shape, thread
        self._threads_per_key = math.gcd(_MAX_THREADS_PER_KEY, shape.head_dim)
        self._query = Array.allocate(shape.head_dim // self._threads_per_key, "float32")
        with T.serial(shape.head_dim // self._threads_per_key) as index:
            self._query[index] = load_query(self._get_key_channel(index)) * score_scale
        self._channels = [start + thread for start in range(0, shape.head_dim, _THREAD_COUNT)]
        self._accumulators = Array.allocate_filled(len(self._channels), make_constant(0, "float32"))
        self._row_sum = Array.allocate_filled(1, make_constant(0, "float32"))
        self._row_max = Array.allocate_filled(
            1, make_constant(paged_kv_args.INITIAL_ROW_MAX, "float32")
        )

    def _get_key_channel(self, index: Expr) -> Expr:
        return index * self._threads_per_key + self._thread % self._threads_per_key

    def accumulate(self, kv: _KVSequence, start: Expr, end: Expr) -> None:
        """Attends to the keys ``start`` to ``end - 1``."""
        shape, thread, threads_per_key = self._shape, self._thread, self._threads_per_key
        partial_count = _KV_TILE_SIZE * threads_per_key
        partial_scores = Array.allocate(max(_THREAD_COUNT, partial_count), "float32", "shared")
        scores = Array.allocate(_KV_TILE_SIZE, "float32", "shared")
        with T.serial(ceil_div(end - start, _KV_TILE_SIZE)) as kv_tile:
            tile_start = bind_value(start + kv_tile * _KV_TILE_SIZE)
            key_count = bind_value(tirx.min(end - tile_start, _KV_TILE_SIZE))
            with T.serial(ceil_div(partial_count, _THREAD_COUNT)) as iteration:
                task = iteration * _THREAD_COUNT + thread
                key_index = bind_value(
                    tile_start + tirx.min(task // threads_per_key, key_count - 1)
                )
                dot = Array.allocate_filled(1, make_constant(0, "float32"))
                with T.serial(shape.head_dim // threads_per_key) as index:
                    key = kv.load(KEY, key_index, self._get_key_channel(index))
                    dot[0] += self._query[index] * key
                partial_scores[task] = dot[0]
            emit_shared_memory_barrier()
            with emit_if(thread < _KV_TILE_SIZE):
                offset = thread * threads_per_key
                score = sum_exprs([partial_scores[offset + i] for i in range(threads_per_key)])
                scores[thread] = apply_softcap(score, shape.score_softcap) * math.log2(math.e)
            emit_shared_memory_barrier()
            self._accumulate_values(kv, scores, tile_start, key_count)

    def _accumulate_values(
        self, kv: _KVSequence, scores: Array, tile_start: Expr, key_count: Expr
    ) -> None:
        previous_max = bind_value(self._row_max[0])
        with T.serial(key_count) as index:
            self._row_max[0] = tirx.max(self._row_max[0], scores[index])
        rescale = bind_value(tirx.exp2(previous_max - self._row_max[0]))
        self._row_sum[0] *= rescale
        for i in range(len(self._channels)):
            self._accumulators[i] *= rescale
        with T.serial(key_count) as index:
            weight = bind_value(tirx.exp2(scores[index] - self._row_max[0]))
            self._row_sum[0] += weight
            for i, channel in enumerate(self._channels):
                value_channel = tirx.min(channel, self._shape.head_dim - 1)
                self._accumulators[i] += weight * kv.load(VALUE, tile_start + index, value_channel)

    def store_result(self, output: Array, lse: Array, row: Expr) -> None:
        """Stores the normalized output and its base-2 log-sum-exp at ``row``."""
        head_dim, row_sum = self._shape.head_dim, bind_value(tirx.max(self._row_sum[0], 1e-30))
        for i, channel in enumerate(self._channels):
            with emit_if(channel < head_dim):
                output.store_floats(row * head_dim + channel, self._accumulators[i] / row_sum)
        with emit_if(self._thread == 0):
            lse[row] = self._row_max[0] + tirx.log2(row_sum)
