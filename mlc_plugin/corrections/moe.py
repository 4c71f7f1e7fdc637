"""Corrections for Qwen2-MoE, DeepSeek V2 and V3, and Llama 4. Their MLPs become ours."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from mlc_llm.loader import ExternMapping
from mlc_llm.nn import PagedKVCache
from tvm import te
from tvm.relax.frontend import nn

from mlc_plugin.corrections.base import Correction, permute_rope_rows
from mlc_plugin.corrections.expert_layers import (
    GatedMlp,
    SparseMlp,
    StackedExperts,
    map_concatenation,
)
from mlc_plugin.mapped_layers import MappedLayerFactory
from omniquant.architecture import Architecture
from omniquant.compiler.context import compute_rope_frequencies
from omniquant.families.general import complete_config
from omniquant.families.moe import get_expert_groups
from tvm_schedules.layout import to_numpy_dtype
from tvm_schedules.ops.attention import AttentionShape, QueryScale
from tvm_schedules.portable.moe_router import ExpertGroups, TopKRouter
from tvm_schedules.portable.qk_norm import QKNorm
from tvm_schedules.portable.rope import FusedQKVRope
from tvm_schedules.tir.builder import Expr, cast, make_constant
from tvm_schedules.versions import tirx

_Parameters = Mapping[str, nn.Parameter]
_MLP_NORM = "post_attention_layernorm"
# transformers gives this to the norms of the latents, whatever `rms_norm_eps` is.
_LATENT_NORM_EPS = 1e-6
# The log-sum-exp that TVM's attention kernels write for a query without keys.
_EMPTY_LSE = -5e4


class _MoeCorrection(Correction):
    """Replaces each block's MLP. MLC-LLM's classes misplace or missize the dense ones."""

    dense_size_field = "intermediate_size"
    """The field of transformers' config with the size of a dense block's MLP."""

    @cached_property
    def source_config(self) -> dict[str, Any]:
        """transformers' completed config."""
        assert self.architecture.source_config is not None
        return complete_config(self.architecture.source_config)

    def make_router(self) -> TopKRouter:
        """Returns the routing of the sparse blocks."""
        architecture = self.architecture
        counts = architecture.num_experts, architecture.chosen_experts
        return TopKRouter(*counts, architecture.renormalizes_experts, one_token=False)

    def get_shared_size(self) -> int:
        """Returns the intermediate size of the shared expert."""
        return self.architecture.intermediate_size

    def correct_model(self, model: nn.Module, config: Any) -> None:
        architecture, names = self.architecture, self.architecture.family.experts
        assert names is not None
        self._sources: dict[str, list[str]] = {}
        for index, block in enumerate(model.model.layers):
            block_name = architecture.get_block_name(index)
            mlp_name = f"{block_name}.{names.moe_layer}"
            mlp: GatedMlp | SparseMlp
            if any(site.router for site in architecture.get_sites(index)):
                norm = getattr(block, _MLP_NORM)
                mlp = SparseMlp(architecture, self.make_router(), norm, self.get_shared_size())
                setattr(block, _MLP_NORM, lambda x: x)
                self._sources[f"{mlp_name}.norm.weight"] = [f"{block_name}.{_MLP_NORM}.weight"]
            else:
                mlp = GatedMlp(architecture, self.source_config[self.dense_size_field])
            setattr(block, names.moe_layer, mlp)
            self._sources.update(mlp.iter_sources(mlp_name, mlp_name))

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        mapping = super().load_mapping(config, parameters)
        for name, sources in self._sources.items():
            map_concatenation(mapping, name, sources, parameters[name])
        return mapping

    def replace_module(
        self, name: str, module: nn.Module, factory: MappedLayerFactory
    ) -> nn.Module | None:
        return module.pack(name, factory) if isinstance(module, StackedExperts) else None


class _Qwen2Moe(_MoeCorrection):
    """MLC-LLM's class has no dense blocks, and always has the QKV bias."""

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"decoder_sparse_step": 1}

    def get_shared_size(self) -> int:
        return int(self.source_config["shared_expert_intermediate_size"])

    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        for block in model.model.layers if not self.architecture.qkv_bias else ():
            block.self_attn.c_attn.bias = None


class _Deepseek(_MoeCorrection):
    """Keeps MLC-LLM's latent attention and TVM's kernels for it, which need a GPU.

    The class has three defects. Its RoPE fails without scaling, ignores YaRN in released configs,
    and gives all sequences of a decode batch the first one's position. Its latent norms have
    another epsilon. And a continuation of one token per sequence attends to that token twice.
    """

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        # `correct_model` replaces the routing and the RoPE, which these fields describe.
        routing = {"scoring_func": "softmax", "topk_method": "greedy", "moe_layer_freq": 1}
        return fields | routing | {"rope_scaling": {"factor": 1}}

    def make_router(self) -> TopKRouter:
        config, is_v3 = self.source_config, self.architecture.model_type == "deepseek_v3"
        count, selected_count = get_expert_groups(config)
        return replace(
            super().make_router(),
            score_function="sigmoid" if is_v3 else "softmax",
            weight_scale=float(config["routed_scaling_factor"]),
            groups=ExpertGroups(count, selected_count, is_v3) if selected_count < count else None,
        )

    def get_shared_size(self) -> int:
        return int(self.architecture.intermediate_size * self.source_config["n_shared_experts"])

    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        # transformers' DeepSeek V2 is always interleaved.
        is_interleaved = self.architecture.model_type == "deepseek_v2" or bool(
            self.source_config["rope_interleave"]
        )
        rotate = partial(_rotate_heads, self.architecture, is_interleaved)
        for block in model.model.layers:
            attention = block.self_attn
            attention.softmax_scale = self.architecture.score_scale
            attention.rotary_emb = lambda q, k, positions: (
                rotate(q, positions),
                rotate(k, positions),
            )
            for norm in (attention.kv_a_layernorm, getattr(attention, "q_a_layernorm", None)):
                if norm is not None:
                    norm.epsilon = _LATENT_NORM_EPS
        _correct_single_token_extension(model)

    def get_attention_shape(self, dtype: str) -> AttentionShape | None:
        return None


def _get_rope_magnitude(architecture: Architecture) -> float:
    return float((architecture.rope_scaling or {}).get("magnitude", 1.0))


def _rotate_heads(
    architecture: Architecture, is_interleaved: bool, heads: nn.Tensor, positions: nn.Tensor
) -> nn.Tensor:
    """Applies RoPE to ``heads`` [batch, length, heads, 2 * pairs] at ``positions`` [tokens]."""
    pair_count, magnitude = architecture.rotary_pair_count, _get_rope_magnitude(architecture)

    def compute_rope(x: te.Tensor, positions: te.Tensor, frequencies: te.Tensor) -> te.Tensor:
        def compute_element(sequence: Expr, token: Expr, head: Expr, channel: Expr) -> Expr:
            stride = 1 if is_interleaved else pair_count
            pair = channel // 2 if is_interleaved else channel % pair_count
            direction = 1 - 2 * (channel // stride % 2)
            value, partner = (
                cast(x(sequence, token, head, index), "float32")
                for index in (channel, channel + direction * stride)
            )
            angle = cast(positions(sequence * x.shape[1] + token), "float32") * frequencies(pair)
            sine = cast(direction, "float32") * tirx.sin(angle)
            return cast((value * tirx.cos(angle) - partner * sine) * magnitude, str(x.dtype))

        return te.compute(x.shape, compute_element, name="omniquant_rotate_heads")

    frequencies = nn.Tensor.from_const(compute_rope_frequencies(architecture))
    inputs = [heads, positions, frequencies]
    return nn.op.tensor_expr_op(compute_rope, "omniquant_rotate_heads", inputs)


def _correct_single_token_extension(model: nn.Module) -> None:
    """Makes ``extend`` and ``batch_extend`` drop the self-attention of one token per sequence.

    The KV cache takes such a call for a decode step, so its cross-attention includes the new token.
    The engine makes one whenever the prefix cache holds all of a prompt but its last token.
    """
    # While one of the two is traced: a tensor [sequence_count], of which only the shape is read.
    sequences: nn.Tensor | None = None

    def extend(input_embed: nn.Tensor, paged_kv_cache: PagedKVCache) -> Any:
        one_sequence = nn.Tensor.from_const(np.zeros(1, np.int32))
        return trace(one_sequence, type(model).extend, input_embed, paged_kv_cache)

    def batch_extend(
        input_embeds: nn.Tensor, logit_positions: nn.Tensor, paged_kv_cache: PagedKVCache
    ) -> Any:
        arguments = input_embeds, logit_positions, paged_kv_cache
        return trace(logit_positions, type(model).batch_extend, *arguments)

    def trace(traced_sequences: nn.Tensor, method: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal sequences
        sequences = traced_sequences
        try:
            return method(model, *arguments)
        finally:
            sequences = None

    def attend(self_attention: Callable[..., Any], *arguments: Any) -> tuple[nn.Tensor, nn.Tensor]:
        output, lse = self_attention(*arguments)
        if sequences is not None:
            lse = nn.op.tensor_expr_op(_mask_lse, "omniquant_mask_lse", [lse, sequences])
        return output, lse

    model.extend, model.batch_extend = extend, batch_extend
    for block in model.model.layers:
        block.self_attn.self_attn = partial(attend, block.self_attn.self_attn)


def _mask_lse(lse: te.Tensor, sequences: te.Tensor) -> te.Tensor:
    """Returns ``lse`` [1, tokens, heads], or that of no keys if each sequence has one token."""
    is_decode, empty = lse.shape[1] == sequences.shape[0], make_constant(_EMPTY_LSE, "float32")
    return te.compute(lse.shape, lambda *index: tirx.Select(is_decode, empty, lse(*index)))


class _Llama4(_MoeCorrection):
    """MLC-LLM's class runs every expert on every token, and lacks the chunked attention."""

    applies_rope = False
    dense_size_field = "intermediate_size_mlp"

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        # Its loader requires experts in every block, and its attention a dictionary for the RoPE.
        text_config = fields | {
            "moe_layers": list(range(self.architecture.num_layers)),
            "rope_scaling": {"rope_type": "llama3"},
        }
        return fields | {"text_config": text_config}

    def make_router(self) -> TopKRouter:
        return replace(super().make_router(), score_function="sigmoid")

    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        architecture, fields, query_scale = self.architecture, self.source_config, None
        if fields["attn_temperature_tuning"]:
            query_scale = QueryScale(float(fields["attn_scale"]), fields["floor_scale"], offset=1)
        for index, block in enumerate(model.model.layers):
            block.self_attn = _Llama4Attention(architecture, block.self_attn.o_proj, query_scale)
            name = f"{architecture.get_block_name(index)}.self_attn"
            for kind in ("weight", "bias") if architecture.qkv_bias else ("weight",):
                sources = [f"{name}.{projection}_proj.{kind}" for projection in "qkv"]
                self._sources[f"{name}.qkv_proj.{kind}"] = sources

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        architecture, mapping = self.architecture, super().load_mapping(config, parameters)
        for index in range(architecture.num_layers):
            name = f"{architecture.get_block_name(index)}.self_attn.qkv_proj"
            permute_rope_rows(mapping, name, architecture)
        return mapping


class _Llama4Attention(nn.Module):
    """Has one QKV projection, and our kernels. ``query_scale`` applies in blocks without RoPE."""

    def __init__(
        self, architecture: Architecture, o_proj: nn.Module, query_scale: QueryScale | None
    ) -> None:
        self._architecture, self._query_scale = architecture, query_scale
        self._head_count = architecture.num_heads + 2 * architecture.num_kv_heads
        qkv_size = self._head_count * architecture.head_dim
        self.qkv_proj = nn.Linear(architecture.hidden_size, qkv_size, architecture.qkv_bias)
        self.o_proj = o_proj

    def forward(
        self, x: nn.Tensor, cache: PagedKVCache, layer: int, positions: nn.Tensor
    ) -> nn.Tensor:
        """Maps ``x`` [batch, length, hidden_size] to the same shape, and appends to ``cache``."""
        architecture, batch_shape = self._architecture, x.shape[:2]
        query_heads, head_dim = architecture.num_heads, architecture.head_dim
        sizes = query_heads, architecture.num_kv_heads, head_dim
        qkv = self.qkv_proj(x).reshape(*batch_shape, self._head_count, head_dim)
        rope = FusedQKVRope(*sizes, architecture.rotary_pair_count, 1.0, x.dtype)
        frequencies = compute_rope_frequencies(architecture)
        if layer in architecture.nope_layers:
            rope, frequencies = replace(rope, query_scale=self._query_scale), 0 * frequencies
        elif architecture.qk_norm:
            # The model normalizes after RoPE, which preserves a head's length up to its magnitude.
            is_one_token = all(isinstance(size, int) and size == 1 for size in batch_shape)
            ones = nn.Tensor.from_const(np.ones(head_dim, to_numpy_dtype(x.dtype)))
            qkv = QKNorm(*sizes, architecture.norm_eps, x.dtype, is_one_token)(qkv, ones, ones)
        else:
            rope = replace(rope, magnitude=_get_rope_magnitude(architecture))
        qkv = rope(qkv, positions, nn.Tensor.from_const(frequencies))
        output = cache.attention_with_fused_qkv(layer, qkv, query_heads, head_dim**-0.5)
        return self.o_proj(output.reshape(*batch_shape, query_heads * head_dim))


CORRECTIONS: dict[str, type[Correction]] = {
    "qwen2_moe": _Qwen2Moe,
    "deepseek_v2": _Deepseek,
    "deepseek_v3": _Deepseek,
    "llama4_text": _Llama4,
}
