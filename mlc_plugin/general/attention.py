"""Gives one of MLC-LLM's models the RoPE and the sliding windows of its ``Architecture``.

Most of MLC-LLM's classes ignore RoPE scaling, and TVM's KV cache has one RoPE for all layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from mlc_llm.nn import PagedKVCache
from tvm.relax.frontend import nn

from mlc_plugin.corrections.base import Correction
from omniquant.compiler.rope import make_rope_function
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.relax.layers import get_rope_mode

_CREATE_CACHE_FUNCTION = "create_paged_kv_cache"


def adapt_attention(model: nn.Module, correction: Correction, shape: AttentionShape) -> None:
    """Makes the functions that ``model`` exports create and use a KV cache for ``shape``."""
    get_upstream_spec, cache_class = model.get_default_spec, _make_cache_class(correction, shape)

    def get_spec() -> nn.spec.ModuleSpec:
        spec = nn.spec.ModuleSpec.from_raw(get_upstream_spec(), model)
        for name, method_spec in zip(spec.method_names, spec.method_specs, strict=True):
            if name == _CREATE_CACHE_FUNCTION:
                method_spec.method = partial(_create_cache, method_spec.method, shape)
            for argument in method_spec.arg_specs:
                if getattr(argument, "object_type", None) is PagedKVCache:
                    argument.object_type = cache_class
        return spec

    model.get_default_spec = get_spec


def _make_cache_class(correction: Correction, shape: AttentionShape) -> type:
    architecture = correction.architecture

    class AdaptedKVCache(PagedKVCache):
        """The cache argument of one exported function."""

        _positions: nn.Tensor | None = None

        def attention_with_fused_qkv(
            self, layer_id: int, qkv: nn.Tensor, num_qo_heads: int, sm_scale: float
        ) -> nn.Tensor:
            is_local = correction.get_block_index(layer_id) in architecture.local_layers
            if correction.applies_rope and not shape.cache_applies_rope:
                if self._positions is None:
                    self._positions = self.get_query_positions(qkv.shape[0] * qkv.shape[1])
                qkv = make_rope_function(architecture, shape, is_local)(qkv, self._positions)
            scale = shape.encode_score_scale(sm_scale, is_local)
            return super().attention_with_fused_qkv(layer_id, qkv, num_qo_heads, scale)

        def attention_with_shared_kv(
            self, layer_id: int, *qkv: nn.Tensor, sm_scale: float
        ) -> nn.Tensor:
            is_local = correction.get_block_index(layer_id) in architecture.local_layers
            scale = shape.encode_score_scale(sm_scale, is_local)
            return super().attention_with_shared_kv(layer_id, *qkv, scale)

    return AdaptedKVCache


def _create_cache(
    create_upstream_cache: Callable[..., PagedKVCache], shape: AttentionShape, *sizes: Any
) -> PagedKVCache:
    """Calls the model's own method, and overrides the RoPE arguments that it passes on."""
    create_generic = PagedKVCache.create_generic

    def create_with_rope(**arguments: Any) -> PagedKVCache:
        names = ("num_attention_heads", "num_key_value_heads", "qk_head_dim", "v_head_dim")
        expected = [shape.query_heads, shape.kv_heads, shape.head_dim, shape.head_dim]
        actual = [arguments[name] for name in names]
        assert actual == expected, f"MLC-LLM's cache has {names} of {actual}, not {expected}"
        rope_arguments = {
            "rope_mode": get_rope_mode(shape),
            "rope_scale": shape.rope_scale,
            "rope_theta": shape.rope_theta,
            "rope_scaling": dict(shape.rope_scaling),
            "rope_ext_factors": None,
            "rotary_dim": None,
        }
        if shape.window:  # Our kernels apply the window, to layers of the plain kind.
            arguments["attn_kind"] = "mha"
        return create_generic(**arguments | rope_arguments)

    with patch.object(PagedKVCache, "create_generic", create_with_rope):
        return create_upstream_cache(*sizes)
