"""Selects how RoPE is applied: by TVM's KV cache, or by a separate kernel before it."""

from collections.abc import Callable
from functools import partial

from tvm.relax.frontend import nn

from omniquant.architecture import Architecture
from omniquant.compiler.context import (
    compute_rope_frequencies,
    get_position_scale,
    get_uniform_window,
)
from omniquant.compiler.support import needs_rope_kernel
from tvm_schedules.ops.attention import AttentionShape, QueryScale
from tvm_schedules.portable.rope import FusedQKVRope


def get_attention_shape(
    architecture: Architecture, dtype: str, shard_count: int = 1
) -> AttentionShape:
    """Returns the attention kernels' parameters for one of ``shard_count`` shards."""
    scaling = dict(architecture.rope_scaling or {})
    return AttentionShape(
        architecture.num_heads // shard_count,
        architecture.num_kv_heads // shard_count,
        architecture.head_dim,
        dtype,
        architecture.rope_theta,
        scaling if scaling.get("rope_type") == "llama3" else {},
        get_position_scale(architecture),
        not needs_rope_kernel(architecture),
        architecture.local_window,
        architecture.score_limit,
        is_window_uniform=get_uniform_window(architecture) is not None,
        is_window_chunked=architecture.is_window_chunked,
    )


def make_rope_function(
    architecture: Architecture,
    shape: AttentionShape,
    is_local: bool,
    frequencies: nn.Tensor | None = None,
) -> Callable[[nn.Tensor, nn.Tensor], nn.Tensor]:
    """Returns a function that applies RoPE, for models whose KV cache does not apply it.

    The function takes the fused QKV [batch, length, query_heads + 2 * kv_heads, head_dim] and the
    positions [batch * length].

    Args:
        architecture: The model.
        shape: The attention heads of one shard.
        is_local: Whether the layer has a sliding window, and so may have its own frequencies.
        frequencies: A float32 parameter [rotary_pair_count] that replaces the constant angles per
            position, so that they can change at run time.
    """
    if frequencies is None:
        frequencies = nn.Tensor.from_const(compute_rope_frequencies(architecture, is_local))
    beta, period = architecture.query_scale_beta, architecture.query_scale_period
    kernel = FusedQKVRope(
        shape.query_heads,
        shape.kv_heads,
        shape.head_dim,
        architecture.rotary_pair_count,
        (architecture.rope_scaling or {}).get("magnitude", 1.0),
        shape.dtype,
        QueryScale(beta, period) if beta else None,
    )
    return partial(kernel, frequencies=frequencies)
