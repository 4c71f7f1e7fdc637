"""The corrections of the hybrid families: Qwen3.5, LFM2 and LFM3.

MLC-LLM's recurrent layers treat the concatenated prompts of a batch as one sequence, and that of
Qwen3.5 runs only on GPUs. They keep their parameters, and get our kernels as their ``forward``.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from mlc_llm.loader import ExternMapping
from mlc_llm.nn import PagedKVCache
from mlc_llm.nn.rnn_state import RNNState
from tvm import relax, te
from tvm.relax.frontend import nn

from mlc_plugin.corrections.base import Correction
from omniquant.architecture import Architecture
from tvm_schedules.portable.causal_conv import GatedConvolution
from tvm_schedules.portable.gated_delta import GatedDeltaRule
from tvm_schedules.portable.qk_norm import QKNorm
from tvm_schedules.versions import tirx

_ATTENTION = "full_attention"
# MLC-LLM's default for Qwen3.5, whose logits for a longer chunk would take several gigabytes.
_MAX_PREFILL_CHUNK = 2048
# The layers of a gated delta layer that run as one matmul.
_CONCATENATED_LAYERS = {
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


class _SequenceStates:
    """Replaces the ``RNNState`` that MLC-LLM's blocks pass on, and adds the sequence boundaries."""

    def __init__(self, rnn_state: RNNState, last_indices: nn.Tensor) -> None:
        self.rnn_state, self._last_indices = rnn_state, last_indices

    def run_kernel(
        self, layer: int, kernel: GatedConvolution | GatedDeltaRule, *inputs: Any
    ) -> nn.Tensor:
        """Returns the output of ``kernel``, and advances the state of the recurrent ``layer``."""
        shape = (self._last_indices.shape[0], kernel.state_size)
        state = self.rnn_state.get(layer, 0, shape, "float32")
        arguments: list[Any] = [*inputs, self._last_indices, state]
        output, new_state = kernel(*arguments)
        self.rnn_state = self.rnn_state.set(layer, 0, new_state)
        return output


class _HybridCorrection(Correction):
    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            "prefill_chunk_size": min(fields["prefill_chunk_size"], _MAX_PREFILL_CHUNK)
        }

    def correct_model(self, model: nn.Module, config: Any) -> None:
        model._forward = partial(_compute_logits, model)
        model.create_rnn_state = partial(_create_rnn_state, self.architecture)

    def get_block_index(self, cache_layer: int) -> int:
        blocks = range(self.architecture.num_layers)
        return [i for i in blocks if i not in self.architecture.recurrent_layers][cache_layer]


class _Qwen35Correction(_HybridCorrection):
    def get_model_entry(self) -> Any:
        entry = super().get_model_entry()
        return dataclasses.replace(entry, config=_add_block_types(entry.config))

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        return super().correct_config(fields) | {"block_types": fields["layer_types"]}

    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        for block in model.model.layers:
            if block.layer_type == _ATTENTION:
                block.self_attn.forward = partial(_run_qwen3_5_attention, block.self_attn)
                continue
            layer = block.linear_attn
            for name, part_names in _CONCATENATED_LAYERS.items():
                row_count = sum(vars(layer).pop(part).out_features for part in part_names)
                setattr(layer, name, nn.Linear(config.hidden_size, row_count, bias=False))
            layer.in_proj_ba.out_dtype = "float32"
            layer.forward = partial(_run_gated_delta_layer, layer)

    def load_mapping(self, config: Any, parameters: Mapping[str, nn.Parameter]) -> ExternMapping:
        mapping = super().load_mapping(config, parameters)
        for name in parameters:
            layer_name = name.split(".")[-2]
            if parts := _CONCATENATED_LAYERS.get(layer_name):
                sources = [name.replace(layer_name, part) for part in parts]
                mapping.add_mapping(name, sources, lambda *arrays: np.concatenate(arrays))
            elif layer_name == "c_attn":
                sources = [name.replace(layer_name, f"{part}_proj") for part in "qkv"]
                mapping.add_mapping(name, sources, self._concatenate_attention_rows)
        return mapping

    def _concatenate_attention_rows(
        self, queries_and_gates: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Moves the gates, which follow each query head, to the end."""
        head_indices = np.arange(len(queries_and_gates)) // self.architecture.head_dim
        queries, gates = (queries_and_gates[head_indices % 2 == parity] for parity in (0, 1))
        return np.concatenate([queries, keys, values, gates])


class _Lfm2Correction(_HybridCorrection):
    def get_model_entry(self) -> Any:
        entry = super().get_model_entry()
        return dataclasses.replace(entry, config=_allow_batches(entry.config))

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        # The plugin applies RoPE and the sliding windows, of which the class supports only some.
        layer_types = [name if name == "conv" else _ATTENTION for name in fields["layer_types"]]
        return super().correct_config(fields) | {
            "layer_types": layer_types,
            "rope_scaling": None,
            "rope_parameters": {_ATTENTION: {"rope_theta": self.architecture.rope_theta}},
        }

    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        for index in self.architecture.recurrent_layers:
            layer = model.model.layers[index].conv
            layer.forward = partial(_run_convolution_layer, layer)


class _Lfm3Correction(_Lfm2Correction):
    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        assert self.architecture.source_config is not None
        has_gate = self.architecture.source_config.get("use_attention_gate", True)
        model.attn_kind = "mha"
        for block in model.model.layers:
            operator = block.self_attn if block.is_attention_layer else block.conv
            if block.is_attention_layer:
                operator.forward = partial(_run_lfm3_attention, operator)
                operator.gate_proj = operator.gate_proj if has_gate else None
            # Our kernels accumulate in float32 anyway, and a cast would block their fusion.
            for layer in (*vars(operator).values(), *vars(block.feed_forward).values()):
                if isinstance(layer, nn.Linear):
                    layer.out_dtype = None


CORRECTIONS: dict[str, type[Correction]] = {
    "qwen3_5_text": _Qwen35Correction,
    "lfm2": _Lfm2Correction,
    "lfm3": _Lfm3Correction,
}


@functools.cache
def _add_block_types(upstream_class: Any) -> Any:
    """MLC-LLM's config of Qwen3.5 ignores ``layer_types``, and assumes a fixed period."""

    @dataclasses.dataclass
    class Qwen35Config(upstream_class):
        block_types: list[str] = dataclasses.field(default_factory=list)

        @property
        def num_attention_layers(self) -> int:
            return self.block_types.count(_ATTENTION)

        def layer_types(self) -> list[str]:
            return self.block_types

    return Qwen35Config


@functools.cache
def _allow_batches(upstream_class: Any) -> Any:
    """MLC-LLM's configs of LFM2 and LFM3 reduce ``max_batch_size`` to 1."""

    class LfmConfig(upstream_class):
        max_batch_size: int

        def __post_init__(self) -> None:
            max_batch_size, self.max_batch_size = self.max_batch_size, 1
            super().__post_init__()
            self.max_batch_size = max_batch_size

    return LfmConfig


def _create_rnn_state(
    architecture: Architecture, max_batch_size: tirx.Var, max_history: tirx.Var
) -> RNNState:
    initial_state = relax.const(np.zeros(architecture.recurrent_state_size, np.float32))
    layer_count = len(architecture.recurrent_layers)
    return RNNState.create(max_batch_size, layer_count, max_history, [initial_state])


def _compute_logits(
    model: nn.Module,
    embeddings: nn.Tensor,
    cache: PagedKVCache,
    rnn_state: RNNState,
    logit_positions: nn.Tensor | None = None,
) -> tuple[nn.Tensor, PagedKVCache, RNNState]:
    """Computes all of a model's entry points, for ``embeddings`` [batch, length, hidden_size].

    In prefill, the engine's ``logit_positions`` are the last tokens of the concatenated sequences.
    Without them, each row of the batch is one sequence.
    """
    last_indices = logit_positions
    if last_indices is None:
        last_indices = nn.op.tensor_expr_op(_compute_row_ends, "omniquant_row_ends", [embeddings])
    states = _SequenceStates(rnn_state, last_indices)
    hidden_states, _ = model.model(embeddings, cache, states)
    if logit_positions is not None:
        hidden_states = nn.op.take(hidden_states, logit_positions, axis=1)
    is_tied = model.tie_word_embeddings
    head: Callable[..., nn.Tensor] = (
        model.model.embed_tokens.lm_head_forward if is_tied else model.lm_head
    )
    return head(hidden_states), cache, states.rnn_state


def _compute_row_ends(embeddings: te.Tensor) -> te.Tensor:
    batch_size, length, _ = embeddings.shape
    return te.compute((batch_size,), lambda row: ((row + 1) * length - 1).astype("int32"))


def _repeat_norm(normalized: nn.Tensor) -> nn.Tensor:
    """Emits the norm that defines ``normalized`` again, because it fuses only into a sole user."""
    return nn.wrap_nested(relax.BlockBuilder.current().lookup_binding(normalized._expr), "norm")


def _run_gated_delta_layer(
    layer: nn.Module, x: nn.Tensor, states: _SequenceStates
) -> tuple[nn.Tensor, _SequenceStates]:
    kernel = GatedDeltaRule(
        layer.num_key_heads,
        layer.num_value_heads,
        layer.key_head_dim,
        layer.value_head_dim,
        layer.config.linear_conv_kernel_dim,
        layer.norm.epsilon,
        str(x.dtype),
    )
    projections = layer.in_proj_qkvz(x), layer.in_proj_ba(_repeat_norm(x))
    weights = layer.conv1d_weight, layer.norm.weight, layer.A_log, layer.dt_bias
    output = states.run_kernel(layer.linear_layer_idx, kernel, *projections, weights)
    return layer.out_proj(output), states


def _run_convolution_layer(
    layer: nn.Module, x: nn.Tensor, states: _SequenceStates
) -> tuple[nn.Tensor, _SequenceStates]:
    kernel = GatedConvolution(layer.hidden_size, layer.kernel_size, str(x.dtype))
    output = states.run_kernel(layer.conv_layer_id, kernel, layer.in_proj(x), layer.conv.weight)
    return layer.out_proj(output), states


def _run_qwen3_5_attention(
    layer: nn.Module, x: nn.Tensor, cache: PagedKVCache, cache_layer: int
) -> nn.Tensor:
    gate_start = (layer.num_attention_heads + 2 * layer.num_key_value_heads) * layer.head_dim
    qkv, gate_logits = nn.op.split(layer.c_attn(x), [gate_start], axis=-1)
    norms = layer.q_norm, layer.k_norm
    return layer.o_proj(_attend(layer, qkv, norms, gate_logits, cache, cache_layer))


def _run_lfm3_attention(
    layer: nn.Module, x: nn.Tensor, cache: PagedKVCache, cache_layer: int, _positions: nn.Tensor
) -> nn.Tensor:
    qkv, norms = layer.qkv_proj(x), (layer.q_layernorm, layer.k_layernorm)
    gate_logits = None if layer.gate_proj is None else layer.gate_proj(_repeat_norm(x))
    return layer.out_proj(_attend(layer, qkv, norms, gate_logits, cache, cache_layer))


def _attend(
    layer: nn.Module,
    qkv: nn.Tensor,
    norms: tuple[nn.RMSNorm, nn.RMSNorm],
    gate_logits: nn.Tensor | None,
    cache: PagedKVCache,
    cache_layer: int,
) -> nn.Tensor:
    """Computes gated attention in the form whose norms and RoPE a decode step fuses.

    The tensors are [batch, length, features], with one gate for each head or for each channel.
    """
    query_heads, kv_heads = layer.num_attention_heads, layer.num_key_value_heads
    token_dims, head_dim = qkv.shape[:2], layer.head_dim
    qk_norm = QKNorm(query_heads, kv_heads, head_dim, norms[0].epsilon, str(qkv.dtype), False)
    qkv = qkv.reshape(*token_dims, query_heads + 2 * kv_heads, head_dim)
    qkv = qk_norm(qkv, norms[0].weight, norms[1].weight)
    output = cache.attention_with_fused_qkv(cache_layer, qkv, query_heads, head_dim**-0.5)
    if gate_logits is not None:
        gates_per_head = gate_logits.shape[-1] // query_heads
        output *= nn.op.sigmoid(gate_logits.reshape(*token_dims, query_heads, gates_per_head))
    return output.reshape(*token_dims, query_heads * head_dim)
