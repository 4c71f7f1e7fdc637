"""The compile-time parameters of one model's attention kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PAGE_TOKENS = 16
"""The tokens in one page of the KV cache. TVM's kernels fix this value."""


@dataclass(frozen=True)
class QueryScale:
    """The factor ``1 + beta * ln(1 + (position + offset) // period)`` of a query."""

    beta: float
    period: int
    offset: int = 0
    """0 in Ministral 3, and 1 in Llama 4."""


@dataclass(frozen=True)
class AttentionShape:
    """The values for which the attention kernels are specialized. Head counts are per shard."""

    query_heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    rope_theta: float
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)
    rope_scale: float = 1.0
    """The factor by which RoPE multiplies positions."""
    cache_applies_rope: bool = True
    """Whether the KV cache applies RoPE. If not, the model applies it before attention."""
    window: int | None = None
    """The sliding window of the local layers in tokens, including the query's own."""
    score_softcap: float | None = None
    """The softcap of the scores: each becomes ``cap * tanh(score / cap)``."""
    is_window_uniform: bool = False
    """Whether every layer has ``window``, so that the kernels need not tell the layers apart."""
    is_window_chunked: bool = False
    """Whether a query's window starts at the last multiple of ``window``, as in Llama 4."""

    @property
    def supports_builtin_kernels(self) -> bool:
        """Whether TVM's and FlashInfer's kernels suffice: no local layers and no softcap."""
        return self.window is None and self.score_softcap is None

    @property
    def gqa_group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.query_heads // self.kv_heads

    def compute_cache_frequencies(self) -> np.ndarray:
        """Returns the KV cache's RoPE angles per position, [head_dim / 2], in radians."""
        frequencies = self.rope_theta ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        if scaling := self.rope_scaling:
            assert scaling["rope_type"] == "llama3"
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            periods = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            unscaled_share = np.clip((periods - low) / (high - low), 0, 1)
            frequencies *= unscaled_share + (1 - unscaled_share) / scaling["factor"]
        return frequencies * self.rope_scale * self.cache_applies_rope

    def encode_score_scale(self, score_scale: float, is_local: bool) -> float:
        """Returns the score scale to pass to the KV cache: negated to mark a local layer.

        The scale is the only per-layer value that the cache forwards to the kernels. A uniform
        window needs no mark.
        """
        is_marked = is_local and self.window and not self.is_window_uniform
        return -score_scale if is_marked else score_scale
