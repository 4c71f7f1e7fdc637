"""The parameters of the kernels of TVM's paged KV cache, and the lookup in its page table.

Each function and each ``*Arguments`` class declares the next parameters of the kernel that is being
built, so the order of the calls is the order of the parameters.
"""

from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape
from tvm_schedules.tir.builder import (
    Array,
    Buffer,
    Expr,
    bind_value,
    cast,
    declare_parameter,
    declare_scalar_parameter,
    make_constant,
    make_size_variable,
)
from tvm_schedules.versions import tirx

GPU_DECODE_KERNEL = "batch_decode_paged_kv"
"""The name of TVM's decode attention kernel on GPUs."""
INITIAL_ROW_MAX = -5e4
"""TVM's initial row maximum. A row without keys keeps it, and so has no weight in a merge."""
KEY, VALUE = 0, 1
"""The values of ``kv_index``: axis 1 of the page pool."""


def declare_heads(name: str, shape: AttentionShape, head_count: int) -> Buffer:
    """Declares a parameter of shape [tokens, head_count, head_dim]."""
    return declare_parameter(
        name, (make_size_variable(f"{name}_tokens"), head_count, shape.head_dim), shape.dtype
    )


def declare_indices(name: str, *leading_dims: int) -> Buffer:
    """Declares an int32 parameter of shape [*leading_dims, count], which may have an offset."""
    return declare_parameter(
        name, (*leading_dims, make_size_variable(f"{name}_count")), "int32", has_offset=True
    )


def declare_lse(name: str, shape: AttentionShape) -> Buffer:
    """Declares the base-2 log-sum-exp of the scores, float32 [tokens, query_heads]."""
    return declare_parameter(
        name, (make_size_variable(f"{name}_tokens"), shape.query_heads), "float32"
    )


def declare_merge_state_parameters(shape: AttentionShape) -> tuple[Buffer, ...]:
    """Declares the merge kernel's parameters: ``output, lse, other_output, other_lse``."""
    return (
        declare_heads("output", shape, shape.query_heads),
        declare_lse("lse", shape),
        declare_heads("other_output", shape, shape.query_heads),
        declare_lse("other_lse", shape),
    )


def declare_pages(shape: AttentionShape, has_offset: bool = False) -> Buffer:
    """Declares the page pool, [pages, 2, kv_heads, PAGE_TOKENS, head_dim]."""
    # int64, because the pool of a long context has more than 2^31 elements.
    dims = (
        make_size_variable("page_count", "int64"),
        2,
        shape.kv_heads,
        PAGE_TOKENS,
        shape.head_dim,
    )
    return declare_parameter("pages", dims, shape.dtype, has_offset)


def get_page_offset(
    shape: AttentionShape, page_id: Expr, kv_index: int, kv_head: Expr, slot: Expr
) -> Expr:
    """Returns the int64 offset of ``pages[page_id, kv_index, kv_head, slot, 0]``."""
    page_size = shape.kv_heads * PAGE_TOKENS * shape.head_dim
    offset_in_page = (kv_head * PAGE_TOKENS + slot) * shape.head_dim
    return (cast(page_id, "int64") * 2 + kv_index) * page_size + cast(offset_in_page, "int64")


class AttentionArguments:
    """Declares the trailing parameters that all attention kernels share.

    Attributes:
        results: The output [tokens, query_heads, head_dim] and its log-sum-exp.
        signed_scale: The scale argument, which ``encode_score_scale`` may have negated.
        score_scale: The factor of the scores, without that sign.
    """

    def __init__(self, shape: AttentionShape, has_causal_flag: bool) -> None:
        self.results = declare_heads("output", shape, shape.query_heads), declare_lse("lse", shape)
        self.causal = declare_scalar_parameter("causal", "int32") if has_causal_flag else 0
        self.rotary_mode = declare_scalar_parameter("rotary_mode", "int32")
        self.rope_scale = declare_scalar_parameter("rope_scale", "float32")
        self.rope_theta = declare_scalar_parameter("rope_theta", "float32")
        self._window, self._is_window_uniform = shape.window, shape.is_window_uniform
        self._is_window_chunked = shape.is_window_chunked
        self.signed_scale = declare_scalar_parameter("score_scale", "float32")
        self.score_scale = tirx.abs(self.signed_scale) if shape.window else self.signed_scale

    def get_first_key_index(self, query_position: Expr, first_key_position: Expr) -> Expr:
        """Returns the index of the first key in the query's sliding window; 0 in a global layer."""
        if self._window is None:
            return make_constant(0, "int32")
        distance = query_position % self._window if self._is_window_chunked else self._window - 1
        index = tirx.max(query_position - distance - first_key_position, 0)
        return index if self._is_window_uniform else tirx.Select(self.signed_scale < 0, index, 0)


class RaggedArguments:
    """Declares the leading parameters of ragged prefill: attention among the tokens of one call."""

    def __init__(self, shape: AttentionShape) -> None:
        self.q = declare_heads("q", shape, shape.query_heads)
        self.q_indptr = declare_indices("q_indptr")
        self.k, self.v = (declare_heads(name, shape, shape.kv_heads) for name in "kv")
        self.kv_indptr = declare_indices("kv_indptr")
        self.positions = declare_indices("positions")
        self.key_positions = declare_indices("key_positions")


class PageTableArguments:
    """Declares the page pool and the parameters that locate each sequence's keys in it.

    With ``is_sliding``, they are those of TVM's kernels for a cache that evicts old tokens.
    """

    def __init__(self, shape: AttentionShape, is_sliding: bool) -> None:
        self.shape, self.is_sliding = shape, is_sliding
        self.buffers = (
            declare_pages(shape),
            declare_indices("page_indptr"),
            declare_indices("page_ids"),
            # Rows: the last page's length; if sliding, also the window offset and the sink size.
            declare_indices("lengths", 3) if is_sliding else declare_indices("lengths"),
            declare_indices("key_positions"),
        )


class PageTable:
    """Flat views of ``PageTableArguments``. Create it inside the kernel's body.

    Attributes:
        pages: The page pool.
        key_positions: The position of each sequence's first cached key, [sequences].
    """

    def __init__(self, arguments: PageTableArguments) -> None:
        self.shape, self.is_sliding = arguments.shape, arguments.is_sliding
        self.pages, self.page_indptr, self.page_ids, self.lengths, self.key_positions = map(
            Array.view, arguments.buffers
        )


class SequencePages:
    """The cached keys and values of one sequence, from the page that holds ``first_key`` on.

    The constructor emits the loads of the page range. Indices count from the first of these pages.
    A sliding cache needs ``first_key`` to be 0.

    Attributes:
        page_count: The number of pages.
        last_page_length: The number of tokens in the last page (a load, not yet bound).
        key_count: The number of cached tokens (not yet bound).
    """

    def __init__(self, table: PageTable, sequence: Expr, first_key: Expr = 0) -> None:
        self._table = table
        self._first_page = bind_value(table.page_indptr[sequence] + first_key // PAGE_TOKENS)
        self.page_count = bind_value(table.page_indptr[sequence + 1] - self._first_page)
        self.last_page_length = table.lengths[sequence]
        self._sink_size = self._evicted_count = 0
        if table.is_sliding:
            sequence_count = table.lengths.shape[-1]
            self._sink_size = bind_value(table.lengths[2 * sequence_count + sequence])
            self._evicted_count = bind_value(
                table.lengths[sequence_count + sequence] - self._sink_size
            )
        slot_count = (self.page_count - 1) * PAGE_TOKENS + self.last_page_length
        self.key_count = tirx.Select(self.page_count > 0, slot_count - self._evicted_count, 0)

    def get_page_id(self, page_index: Expr) -> Expr:
        """Returns the index in the page pool of the sequence's page ``page_index``."""
        return self._table.page_ids[self._first_page + page_index]

    def get_offset(self, kv_index: int, kv_head: Expr, key_index: Expr) -> Expr:
        """Returns the offset in the page pool of the key or value of token ``key_index``."""
        slot = key_index
        if self._table.is_sliding:
            is_sink = key_index < self._sink_size
            slot = tirx.Select(is_sink, key_index, key_index + self._evicted_count)
        page_id = self.get_page_id(slot // PAGE_TOKENS)
        return get_page_offset(self._table.shape, page_id, kv_index, kv_head, slot % PAGE_TOKENS)
