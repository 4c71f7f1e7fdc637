"""Vectorized replacements for the CPU kernels of TVM's paged KV cache, with the same parameters.

TVM's kernels are scalar and single-threaded. In TVM 0.26, its paged prefill kernel also reads past
the end of a one-element array, which gives wrong results from a conversation's second turn on.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm_schedules.cpu.attention import KVSequence, emit_attention, get_heads_per_task
from tvm_schedules.cpu.heads import RotaryEmbedding, get_head_lanes, load_head, store_head
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Buffer,
    Expr,
    bind_opaque,
    bind_value,
    broadcast,
    build_prim_func,
    declare_scalar_parameter,
    emit_if,
    emit_kernel_body,
    replace_kernels,
)
from tvm_schedules.tir.paged_kv_args import KEY, VALUE
from tvm_schedules.versions import IRModule, T, tirx

# The value of ``rotary_mode`` for which the attention kernel applies RoPE itself.
_INLINE_ROTARY_MODE = 1

_KVSource = Callable[[Expr, Expr], KVSequence]
"""Maps (sequence, KV head) to its keys and values."""


def replace_kv_cache_kernels(module: IRModule, shape: AttentionShape) -> IRModule:
    """Replaces the KV cache's CPU kernels in ``module``, and returns it.

    The cache must apply RoPE before it stores keys, or inside a sliding window's attention.
    """
    emitters: dict[str, Callable[..., None]] = {
        "fused_rope": _emit_split_and_rope,
        "tir_kv_cache_transpose_append": _emit_append,
        "merge_state_inplace_cpu": _emit_merge_state,
        "batch_prefill_ragged_kv": _emit_ragged_prefill,
        "batch_decode_paged_kv_cpu": partial(_emit_decode, is_sliding=False),
        "batch_prefill_paged_kv_cpu": partial(_emit_paged_prefill, is_sliding=False),
    }
    sliding_emitters: dict[str, Callable[..., None]] = {
        "batch_decode_paged_kv_cpu_sliding_window": partial(_emit_decode, is_sliding=True),
        "batch_prefill_paged_kv_cpu_sliding_window": partial(_emit_paged_prefill, is_sliding=True),
    }
    # `skip_unused_cache_kernels` omits these.
    names = {variable.name_hint for variable in module.get_global_vars()}
    emitters |= {name: emit for name, emit in sliding_emitters.items() if name in names}
    kernels = {name: build_prim_func(partial(emit, shape)) for name, emit in emitters.items()}
    return replace_kernels(module, kernels)


def _emit_split_and_rope(shape: AttentionShape) -> None:
    """Splits a fused QKV tensor into q, k and v, and applies RoPE to q and k."""
    head_counts = (shape.query_heads, shape.kv_heads, shape.kv_heads)
    input_buffers = (
        paged_kv_args.declare_heads("qkv", shape, sum(head_counts)),
        paged_kv_args.declare_indices("positions"),
    )
    output_buffers = [
        paged_kv_args.declare_heads(name, shape, head_count)
        for name, head_count in zip("qkv", head_counts, strict=True)
    ]
    apply_rope = declare_scalar_parameter("apply_rope", "int64")
    with emit_kernel_body():
        qkv, positions, *outputs = map(Array.view, (*input_buffers, *output_buffers))
        with T.serial(qkv.shape[0]) as token:
            rope = RotaryEmbedding(
                shape, apply_rope > 0, positions[token], float(shape.rope_theta), shape.rope_scale
            )
            for index, head_count in enumerate(head_counts):
                with T.serial(head_count) as head:
                    row = token * sum(head_counts) + sum(head_counts[:index]) + head
                    vectors = load_head(shape, qkv, row * shape.head_dim)
                    if "qkv"[index] != "v":
                        vectors = rope.apply(vectors)
                    offset = (token * head_count + head) * shape.head_dim
                    store_head(outputs[index], offset, vectors)


def _emit_append(shape: AttentionShape) -> None:
    """Copies each token's key and value to its slot in the page pool. A slot of -1 skips it."""
    pages_buffer = paged_kv_args.declare_pages(shape, has_offset=True)
    kv_buffers = [paged_kv_args.declare_heads(name, shape, shape.kv_heads) for name in "kv"]
    slots_buffer = paged_kv_args.declare_indices("slots")
    with emit_kernel_body():
        pages, slots, *kv = map(Array.view, (pages_buffer, slots_buffer, *kv_buffers))
        with (
            T.serial(kv[KEY].shape[0]) as token,
            emit_if(slots[token] != -1),
            T.serial(shape.kv_heads) as head,
        ):
            page_id, slot = slots[token] // PAGE_TOKENS, slots[token] % PAGE_TOKENS
            source_offset = (token * shape.kv_heads + head) * shape.head_dim
            for kv_index, source in enumerate(kv):
                offset = paged_kv_args.get_page_offset(shape, page_id, kv_index, head, slot)
                pages[offset] = source.load(source_offset, shape.head_dim)


def _emit_merge_state(shape: AttentionShape) -> None:
    """Merges the attention over a second set of keys into that over the first, in place."""
    buffers = paged_kv_args.declare_merge_state_parameters(shape)
    with emit_kernel_body():
        output, lse, other_output, other_lse = map(Array.view, buffers)
        with T.serial(output.shape[0] * shape.query_heads) as row:
            max_lse = bind_value(tirx.max(lse[row], other_lse[row]))
            weight, other_weight = (
                bind_value(tirx.exp2(x[row] - max_lse)) for x in (lse, other_lse)
            )
            fraction = bind_value(
                broadcast(other_weight / (weight + other_weight), get_head_lanes(shape))
            )
            heads = (load_head(shape, x, row * shape.head_dim) for x in (output, other_output))
            merged = [a + (b - a) * fraction for a, b in zip(*heads, strict=True)]
            store_head(output, row * shape.head_dim, merged)
            lse[row] = max_lse + tirx.log2(weight + other_weight)


class _AttentionKernel(paged_kv_args.AttentionArguments):
    """Declares an attention kernel's trailing parameters, and emits its parallel loop."""

    def __init__(self, shape: AttentionShape, has_causal_flag: bool) -> None:
        super().__init__(shape, has_causal_flag)
        self._shape = shape
        self._tasks_per_token = shape.query_heads // get_heads_per_task(shape)

    def apply_inline_rope(self, head: list[Expr], position: Expr) -> list[Expr]:
        """Returns ``head``, rotated if the cache leaves RoPE to the attention kernel."""
        is_enabled = self.rotary_mode == _INLINE_ROTARY_MODE
        rope = RotaryEmbedding(self._shape, is_enabled, position, self.rope_theta, self.rope_scale)
        return rope.apply(head)

    def read_pages(
        self, table_arguments: paged_kv_args.PageTableArguments, sequence: Expr, kv_head: Expr
    ) -> KVSequence:
        """Returns the cached keys and values of ``kv_head`` of ``sequence``."""
        table = paged_kv_args.PageTable(table_arguments)
        pages = paged_kv_args.SequencePages(table, sequence)
        first_position = table.key_positions[sequence]

        def load(kv_index: int, key_index: Expr) -> list[Expr]:
            offset = bind_value(pages.get_offset(kv_index, kv_head, key_index))
            head = load_head(self._shape, table.pages, offset)
            if table.is_sliding and kv_index == KEY:
                return self.apply_inline_rope(head, first_position + key_index)
            return head

        key_count = bind_opaque(pages.key_count)
        return KVSequence(key_count, partial(load, KEY), partial(load, VALUE), first_position)

    def emit_decode(self, q: Buffer, positions: Buffer, kv_source: _KVSource) -> None:
        """Emits the attention of one token per sequence."""
        with T.parallel(q.shape[0] * self._tasks_per_token) as task:
            token, head_group = task // self._tasks_per_token, task % self._tasks_per_token
            self._emit_task(q, positions, token, head_group, partial(kv_source, token))

    def emit_prefill(
        self, q: Buffer, q_indptr: Buffer, positions: Buffer, kv_source: _KVSource
    ) -> None:
        """Emits the attention of the tokens that ``q_indptr`` assigns to each sequence."""
        with T.serial(q_indptr.shape[0] - 1) as sequence:
            indptr = Array.view(q_indptr)
            start = bind_value(indptr[sequence])
            length = bind_value(indptr[sequence + 1] - indptr[sequence])
            with T.parallel(length * self._tasks_per_token) as task:
                # Early and late tokens alternate, which balances causal attention over threads.
                order = tirx.truncmod(task, length)
                index = bind_opaque(
                    tirx.Select((order & 1) == 0, order >> 1, length - 1 - (order >> 1))
                )
                head_group = bind_opaque(tirx.truncdiv(task, length))

                def get_unmasked_kv(kv_head: Expr) -> KVSequence:
                    kv = kv_source(sequence, kv_head)
                    masked_count = tirx.Select(self.causal > 0, length - 1 - index, 0)
                    return replace(kv, key_count=bind_value(kv.key_count - masked_count))

                self._emit_task(q, positions, start + index, head_group, get_unmasked_kv)

    def _emit_task(
        self,
        q: Buffer,
        positions: Buffer,
        token: Expr,
        head_group: Expr,
        get_kv: Callable[[Expr], KVSequence],
    ) -> None:
        shape, first_head = self._shape, head_group * get_heads_per_task(self._shape)
        first_row = token * shape.query_heads + first_head
        queries, query_positions, output, lse = map(Array.view, (q, positions, *self.results))

        def load_query(head: Expr) -> list[Expr]:
            query = load_head(shape, queries, (first_row + head) * shape.head_dim)
            return self.apply_inline_rope(query, query_positions[token])

        kv = get_kv(first_head // shape.gqa_group_size)
        if shape.window:
            kv = kv.skip_keys(self.get_first_key_index(query_positions[token], kv.first_position))
        emit_attention(shape, load_query, kv, self.score_scale, output, lse, first_row)


def _emit_decode(shape: AttentionShape, is_sliding: bool) -> None:
    q = paged_kv_args.declare_heads("q", shape, shape.query_heads)
    table_arguments = paged_kv_args.PageTableArguments(shape, is_sliding)
    positions = paged_kv_args.declare_indices("positions")
    kernel = _AttentionKernel(shape, has_causal_flag=False)
    with emit_kernel_body():
        kernel.emit_decode(q, positions, partial(kernel.read_pages, table_arguments))


def _emit_paged_prefill(shape: AttentionShape, is_sliding: bool) -> None:
    q = paged_kv_args.declare_heads("q", shape, shape.query_heads)
    q_indptr = paged_kv_args.declare_indices("q_indptr")
    table_arguments = paged_kv_args.PageTableArguments(shape, is_sliding)
    positions = paged_kv_args.declare_indices("positions")
    kernel = _AttentionKernel(shape, has_causal_flag=True)
    with emit_kernel_body():
        kernel.emit_prefill(q, q_indptr, positions, partial(kernel.read_pages, table_arguments))


def _emit_ragged_prefill(shape: AttentionShape) -> None:
    ragged = paged_kv_args.RaggedArguments(shape)
    kernel = _AttentionKernel(shape, has_causal_flag=True)
    with emit_kernel_body():
        kv_indptr, key_positions, values = map(
            Array.view, (ragged.kv_indptr, ragged.key_positions, ragged.v)
        )
        # RoPE is applied to each key once here, not by every query that reads it.
        keys = Array.allocate_workspace(
            ragged.k.shape[0] * shape.kv_heads * shape.head_dim, "float32"
        )
        with T.serial(kv_indptr.shape[0] - 1) as sequence:
            with T.parallel(kv_indptr[sequence + 1] - kv_indptr[sequence]) as index:
                with T.serial(shape.kv_heads) as head:
                    row = (kv_indptr[sequence] + index) * shape.kv_heads + head
                    key = load_head(shape, Array.view(ragged.k), row * shape.head_dim)
                    key = kernel.apply_inline_rope(key, key_positions[sequence] + index)
                    store_head(keys, row * shape.head_dim, key)

        def get_kv_sequence(sequence: Expr, kv_head: Expr) -> KVSequence:
            start = bind_value(kv_indptr[sequence])

            def load(array: Array, key_index: Expr) -> list[Expr]:
                row = (start + key_index) * shape.kv_heads + kv_head
                return load_head(shape, array, row * shape.head_dim)

            loaders = partial(load, keys), partial(load, values)
            return KVSequence(kv_indptr[sequence + 1] - start, *loaders, key_positions[sequence])

        kernel.emit_prefill(ragged.q, ragged.q_indptr, ragged.positions, get_kv_sequence)
