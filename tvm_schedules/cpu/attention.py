"""The attention of one query token, with online softmax. Decode and prefill kernels share it."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm_schedules.cpu import vectors
from tvm_schedules.cpu.heads import get_head_lanes, store_head
from tvm_schedules.cpu.vectors import LANES, Registers
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    apply_softcap,
    bind_opaque,
    bind_value,
    broadcast,
    make_constant,
    sum_exprs,
)
from tvm_schedules.tir.paged_kv_args import INITIAL_ROW_MAX
from tvm_schedules.versions import T, tirx

# The keys that are scored before their values are accumulated, with one rescaling for all of them.
_KV_TILE_SIZE = 256
# The maximum number of query vectors, and of accumulator vectors, that one task keeps live.
_MAX_LIVE_VECTORS = 28

HeadLoader = Callable[[Expr], list[Expr]]
"""Maps an index to the float32 vectors of one head."""


def get_heads_per_task(shape: AttentionShape) -> int:
    """Returns the number of query heads that share one read of their keys and values."""
    max_heads = max(1, _MAX_LIVE_VECTORS * get_head_lanes(shape) // shape.head_dim)
    return max(count for count in range(1, max_heads + 1) if shape.gqa_group_size % count == 0)


@dataclass(frozen=True)
class KVSequence:
    """The keys and values of one KV head of one sequence."""

    key_count: Expr
    load_key: HeadLoader
    load_value: HeadLoader
    first_position: Expr

    def skip_keys(self, count: Expr) -> "KVSequence":
        """Returns the sequence without its first ``count`` tokens; empty if it has fewer."""
        # A variable hides the expression from TVM's slow analyses.
        skipped_count = Registers([tirx.min(count, self.key_count)])
        return KVSequence(
            self.key_count - skipped_count[0],
            lambda index: self.load_key(skipped_count[0] + index),
            lambda index: self.load_value(skipped_count[0] + index),
            self.first_position + skipped_count[0],
        )


def emit_attention(
    shape: AttentionShape,
    load_query: HeadLoader,
    kv: KVSequence,
    score_scale: Expr,
    output: Array,
    lse: Array,
    first_row: Expr,
) -> None:
    """Emits one task: the attention of ``get_heads_per_task`` heads of one token.

    Args:
        shape: The attention heads and the softcap.
        load_query: Loads a query head by its index within the task.
        kv: The keys and values that the token attends to.
        score_scale: The factor of the scores.
        output: The result, [tokens * query_heads, head_dim].
        lse: The base-2 log-sum-exp of the scores, [tokens * query_heads].
        first_row: The row of ``output`` and ``lse`` for the task's first head.
    """
    head_count, lanes = get_heads_per_task(shape), get_head_lanes(shape)
    vectors_per_head = shape.head_dim // lanes
    vector_count = head_count * vectors_per_head
    queries = Array.allocate_workspace(vector_count * lanes, "float32")
    with T.serial(head_count) as head:
        base2_scale = broadcast(score_scale * vectors.LOG2_E, lanes)
        for index, vector in enumerate(load_query(head)):
            queries[(head * vectors_per_head + index) * lanes] = vector * base2_scale
    accumulators = Registers([make_constant(0, "float32", lanes)] * vector_count)
    row_max = Array.allocate_workspace(head_count, "float32")
    row_sums = Array.allocate_workspace(head_count * LANES, "float32")
    for head in range(head_count):
        row_max[head] = make_constant(INITIAL_ROW_MAX, "float32")
        row_sums[head * LANES] = vectors.make_zero_vector()
    scores = Array.allocate_workspace(head_count * _KV_TILE_SIZE, "float32")

    total_key_count = bind_opaque(kv.key_count)
    with T.serial(ceil_div(total_key_count, _KV_TILE_SIZE)) as kv_tile:
        tile_start = kv_tile * _KV_TILE_SIZE
        key_count = bind_value(tirx.min(total_key_count - tile_start, _KV_TILE_SIZE))
        _emit_scores(shape, queries, lambda i: kv.load_key(tile_start + i), key_count, scores)
        rescales = _emit_softmax_update(head_count, key_count, scores, row_max, row_sums)
        for i in range(vector_count):
            accumulators[i] *= broadcast(rescales[i // vectors_per_head], lanes)
        with T.serial(key_count) as index:
            value = kv.load_value(tile_start + index)
            for i in range(vector_count):
                weight = broadcast(scores[i // vectors_per_head * _KV_TILE_SIZE + index], lanes)
                accumulators[i] += value[i % vectors_per_head] * weight

    for head in range(head_count):
        row_sum = bind_value(tirx.max(vectors.sum_lanes(row_sums.load(head * LANES, LANES)), 1e-30))
        inverse_sum = bind_value(broadcast(1.0 / row_sum, lanes))
        start = head * vectors_per_head
        result = [accumulators[start + i] * inverse_sum for i in range(vectors_per_head)]
        store_head(output, (first_row + head) * shape.head_dim, result)
        lse[first_row + head] = row_max[head] + tirx.log2(row_sum)


def _emit_scores(
    shape: AttentionShape, queries: Array, load_key: HeadLoader, key_count: Expr, scores: Array
) -> None:
    """Fills ``scores`` in full vectors. Lanes past ``key_count`` get a very negative score."""
    head_count, lanes = get_heads_per_task(shape), get_head_lanes(shape)
    partial_dots = Array.allocate_workspace(head_count * LANES * lanes, "float32")
    with T.serial(ceil_div(key_count, LANES)) as block:
        valid_count = bind_value(tirx.min(key_count - block * LANES, LANES))
        with T.serial(valid_count) as index:
            key = load_key(block * LANES + index)
            for head in range(head_count):
                partial_dots[(head * LANES + index) * lanes] = sum_exprs(
                    [
                        queries.load((head * len(key) + i) * lanes, lanes) * vector
                        for i, vector in enumerate(key)
                    ]
                )
        with T.serial(head_count) as head:
            with T.serial(valid_count, LANES) as index:
                partial_dots[(head * LANES + index) * lanes] = make_constant(
                    -1e30, "float32", lanes
                )
            score = vectors.sum_segments(
                [
                    bind_value(partial_dots.load((head * lanes + i) * LANES, LANES))
                    for i in range(lanes)
                ]
            )
            if shape.score_softcap is not None:
                capped = apply_softcap(score, shape.score_softcap * vectors.LOG2_E, vectors.exp)
                score = tirx.Select(score < make_constant(-1e29, "float32", LANES), score, capped)
            scores[head * _KV_TILE_SIZE + block * LANES] = score


def _emit_softmax_update(
    head_count: int, key_count: Expr, scores: Array, row_max: Array, row_sums: Array
) -> Array:
    """Replaces one tile's ``scores`` by softmax weights, and updates ``row_max`` and ``row_sums``.

    Returns each head's factor for the values that were accumulated with the previous maximum.
    """
    rescales = Array.allocate_workspace(head_count, "float32")
    with T.serial(head_count) as head:
        lane_max = Registers([broadcast(row_max[head], LANES)])
        with T.serial(ceil_div(key_count, LANES)) as block:
            offset = head * _KV_TILE_SIZE + block * LANES
            lane_max[0] = tirx.max(lane_max[0], scores.load(offset, LANES))
        new_max = vectors.reduce_lanes(tirx.max, lane_max[0])
        rescales[head] = vectors.exp2(row_max[head] - new_max)
        row_max[head] = new_max
        row_sum = Registers([row_sums.load(head * LANES, LANES) * broadcast(rescales[head], LANES)])
        with T.serial(ceil_div(key_count, LANES)) as block:
            offset = head * _KV_TILE_SIZE + block * LANES
            exponents = scores.load(offset, LANES) - broadcast(new_max, LANES)
            # The lower bound keeps products with these weights out of the slow subnormal range.
            weights = bind_value(
                vectors.exp2(tirx.max(exponents, make_constant(-60, "float32", LANES)))
            )
            scores[offset] = weights
            row_sum[0] += weights
        row_sums[head * LANES] = row_sum[0]
    return rescales
