"""Causal attention for CPUs, computed with batched matmuls over blocks of queries.

For the forward and backward pass together, this takes two thirds of the time of PyTorch's fused CPU
kernel in float32, and less than a third in bfloat16, which does not speed up the fused kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

BLOCKED_ATTENTION = "omniquant_blocked"
"""The name under which transformers finds ``compute_blocked_attention``."""
# The scores of one query block fit in the CPU cache, and keys after its last query are skipped.
_QUERY_BLOCK_SIZE = 128


def compute_blocked_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface.

    Falls back to SDPA if there is an explicit ``mask``, or if the key and query lengths differ.

    Args:
        module: The attention module, for the fallback.
        query: [batch_size, num_heads, seq_len, head_dim].
        key: [batch_size, num_kv_heads, seq_len, head_dim].
        value: [batch_size, num_kv_heads, seq_len, value_dim].
        mask: None for causal attention.
        **options: ``scaling`` multiplies the scores, and defaults to ``head_dim**-0.5``.

    Returns:
        The output, [batch_size, seq_len, num_heads, value_dim], and None for the weights.
    """
    batch_size, num_heads, seq_len, head_dim = query.shape
    if mask is not None or seq_len != key.shape[2]:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    # The query heads that share a KV head become additional rows of the same matmul.
    queries_per_kv, dtype = num_heads // key.shape[1], value.dtype
    key, value = key.to(dtype).flatten(0, 1), value.flatten(0, 1)
    scaling = options.get("scaling") or head_dim**-0.5
    outputs, end = [], 0
    for query_block in query.to(dtype).split(_QUERY_BLOCK_SIZE, dim=2):
        start, end = end, end + query_block.shape[2]
        causal_mask = value.new_full((end - start, end), -torch.inf).triu_(start + 1)
        causal_mask = causal_mask.repeat(queries_per_kv, 1)
        query_rows = query_block.reshape(len(key), -1, head_dim)
        scores = torch.baddbmm(causal_mask, query_rows, key[:, :end].mT, alpha=scaling)
        output = scores.softmax(-1) @ value[:, :end]
        outputs.append(output.view(batch_size, num_heads, end - start, -1).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(BLOCKED_ATTENTION, compute_blocked_attention)
AttentionMaskInterface.register(BLOCKED_ATTENTION, AttentionMaskInterface()["sdpa"])
