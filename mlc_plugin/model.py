"""Builds MLC-LLM's model classes with quantized layers in place of their linear layers."""

import dataclasses
from functools import partial
from typing import Any

from mlc_llm.loader import QuantizeMapping
from mlc_llm.model import MODELS
from mlc_llm.nn import PagedKVCache
from tvm.relax.frontend import nn

from mlc_plugin.config import get_architecture, make_config_class
from mlc_plugin.corrections import make_correction
from mlc_plugin.general.model import build_general_model
from mlc_plugin.quantization import QUANTIZATION_KIND, OmniQuantize
from mlc_plugin.sharding import (
    INPUT_AXIS,
    SHARD_STRATEGY,
    ShardedLayerFactory,
    check_scheme_sharding,
    check_shard_count,
)
from omniquant.architecture import Architecture
from omniquant.compiler.context import specialize_for_mlc_cache
from omniquant.compiler.layers import DecoderStack
from omniquant.compiler.rope import get_attention_shape
from omniquant.compiler.support import UPSTREAM_BLOCK_FAMILIES, check_deployable, get_mlc_model_type
from omniquant.errors import OmniQuantError
from omniquant.families.multimodal import get_multimodal_model_type
from omniquant.scheme import Scheme
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.relax.layers import get_rope_mode
from tvm_schedules.versions import tirx

# MLC-LLM's blocks for the families outside UPSTREAM_BLOCK_FAMILIES are inexact, or run on GPUs
# only. Those families get our blocks inside its simplest model class.
_FALLBACK_MODEL_TYPE = "mistral"


def make_model_entry(architecture: Architecture, requested_type: str | None = None) -> Any:
    """Returns a modified copy of an entry of ``MODELS``; built-in schemes keep the original.

    Raises:
        OmniQuantError: ``requested_type``, the model type that MLC-LLM detected or was given, is
            not that of ``architecture``.
    """
    model_type = architecture.model_type
    upstream_entry = _get_upstream_entry(architecture)
    # MLC-LLM finds the entry again by this name, and derives the kind of its KV state from it.
    has_own_name = model_type in MODELS and not get_mlc_model_type(architecture)
    name = model_type if has_own_name else upstream_entry.name
    accepted_types = [None, model_type, upstream_entry.name]
    if multimodal_type := get_multimodal_model_type(model_type):
        # Newer releases of MLC-LLM append _v if the config has a vision encoder.
        accepted_types += [multimodal_type, f"{multimodal_type}_v"]
    if requested_type not in accepted_types:
        raise OmniQuantError(
            f"This is a {model_type} model, not {requested_type}; omit --model-type."
        )
    return dataclasses.replace(
        upstream_entry,
        name=name,
        config=make_config_class(upstream_entry.config),
        quantize={QUANTIZATION_KIND: _quantize_model},
        source={},
    )


def _get_upstream_entry(architecture: Architecture) -> Any:
    if get_mlc_model_type(architecture):
        return make_correction(architecture).get_model_entry()
    uses_own_entry = _uses_upstream_blocks(architecture)
    return MODELS[architecture.model_type if uses_own_entry else _FALLBACK_MODEL_TYPE]


def _uses_upstream_blocks(architecture: Architecture) -> bool:
    """Returns whether MLC-LLM's own blocks are used. All have one RoPE and one window."""
    shape = get_attention_shape(architecture, "float16")
    are_layers_alike = shape.cache_applies_rope and (shape.is_window_uniform or not shape.window)
    return architecture.model_type in UPSTREAM_BLOCK_FAMILIES and are_layers_alike


def check_sharding(architecture: Architecture, scheme: Scheme, shard_count: int) -> None:
    """Raises OmniQuantError unless the model can be split into ``shard_count`` shards."""
    check_scheme_sharding(scheme, shard_count)
    if not get_mlc_model_type(architecture):
        check_shard_count(architecture, shard_count)
    elif shard_count != 1:
        raise OmniQuantError(
            f"Tensor parallelism is not supported for {architecture.model_type} models; omit "
            "--tensor-parallel-shards."
        )


def get_cache_shape(
    architecture: Architecture, dtype: str, shard_count: int
) -> AttentionShape | None:
    """Returns the parameters of our attention kernels, or None if the model keeps TVM's."""
    if get_mlc_model_type(architecture):
        return make_correction(architecture).get_attention_shape(dtype)
    return get_attention_shape(architecture, dtype, shard_count)


def build_model(config: Any, scheme: Scheme) -> nn.Module:
    """Returns one tensor-parallel shard of the model. ``config`` is from ``make_model_entry``."""
    architecture = specialize_for_mlc_cache(get_architecture(config), vars(config))
    shard_count = config.tensor_parallel_shards
    check_deployable(architecture, scheme, for_mlc_llm=True)
    check_sharding(architecture, scheme, shard_count)
    if get_mlc_model_type(architecture):
        return build_general_model(architecture, config, scheme)[0]
    factory = ShardedLayerFactory(architecture, scheme, shard_count)
    model = _get_upstream_entry(architecture).model(config)
    model.to(factory.dtype)
    if _uses_upstream_blocks(architecture):
        _LayerReplacer(factory).visit("", model)
    else:
        model.model, model.lm_head = DecoderStack(factory), factory.make_lm_head()
    if architecture.tied and hasattr(model, "lm_head"):  # MLC-LLM's Mistral always has an lm_head.
        model.lm_head = model.model.embed_tokens.lm_head_forward
    model.create_paged_kv_cache = partial(_create_paged_kv_cache, model, architecture)
    return model


def _quantize_model(config: Any, quantization: OmniQuantize) -> tuple[nn.Module, QuantizeMapping]:
    return build_model(config, quantization.scheme), QuantizeMapping({}, {})


class _LayerReplacer(nn.Mutator):
    """Replaces each ``nn.Linear`` and ``nn.Embedding`` with a quantized layer."""

    def __init__(self, factory: ShardedLayerFactory) -> None:
        self._factory, self._architecture = factory, factory.architecture

    def visit_module(self, name: str, node: nn.Module) -> nn.Module:
        layer: nn.Module
        if isinstance(node, nn.Embedding):
            layer = self._factory.make_embedding()
        elif not isinstance(node, nn.Linear):
            return self.visit(name, node)
        elif name == self._architecture.family.lm_head:
            layer = self._factory.make_lm_head()
        else:
            layer = self._make_block_linear(name, node)
        if "pipeline_stages" in node.weight.attrs:
            for parameter in layer.parameters():
                parameter.attrs["pipeline_stages"] = node.weight.attrs["pipeline_stages"]
        return layer

    def _make_block_linear(self, name: str, node: nn.Linear) -> nn.Module:
        """``node`` has the shape of one shard; the weight format depends on the unsharded shape."""
        strategy, factory = node.weight.attrs[SHARD_STRATEGY], self._factory
        has_bias = self._has_bias(name)
        if strategy.dim == INPUT_AXIS:
            in_features = node.weight.shape[INPUT_AXIS] * factory.shard_count
            return factory.make_row_parallel_linear(name, in_features, has_bias)
        segment_sizes = [size * factory.shard_count for size in strategy.segs]
        return factory.make_column_parallel_linear(name, segment_sizes, has_bias)

    def _has_bias(self, name: str) -> bool:
        """Consults the architecture, not the module, because MLC-LLM's Llama never has biases."""
        if ".mlp." in name:
            return self._architecture.mlp_bias
        if name.endswith(".o_proj"):
            return self._architecture.output_bias
        return self._architecture.qkv_bias


def _create_paged_kv_cache(
    model: nn.Module,
    architecture: Architecture,
    max_batch_size: tirx.Var,
    max_total_seq_len: tirx.Var,
    prefill_chunk_size: tirx.Var,
    page_size: tirx.Var,
    support_sliding_window: tirx.Var,
) -> PagedKVCache:
    """Replaces the model's method of this name, which ignores RoPE scaling in most families."""
    shape = get_attention_shape(architecture, model.dtype, model.tensor_parallel_shards)
    return PagedKVCache.create_generic(
        "mha",
        max_batch_size,
        max_total_seq_len,
        prefill_chunk_size,
        page_size,
        support_sliding_window,
        num_hidden_layers=architecture.num_layers,
        num_attention_heads=shape.query_heads,
        num_key_value_heads=shape.kv_heads,
        qk_head_dim=shape.head_dim,
        v_head_dim=shape.head_dim,
        rope_mode=get_rope_mode(shape),
        rope_scale=shape.rope_scale,
        rope_theta=shape.rope_theta,
        rope_scaling=dict(shape.rope_scaling),
        layer_partition=getattr(model.model, "layer_partition", None),
        enable_disaggregation=getattr(model, "disaggregation", False),
        dtype=shape.dtype,
    )
