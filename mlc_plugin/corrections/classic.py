"""Corrections for the families whose blocks are all equal, with attention and a dense MLP."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from mlc_llm.loader import ExternMapping
from mlc_llm.nn import PagedKVCache
from tvm.relax.frontend import nn

from mlc_plugin.corrections.base import (
    Correction,
    get_rope_permutation,
    permute_rope_rows,
    transform_mapped,
)
from omniquant.compiler.support import TANH_GELU_NAMES

_Parameters = Mapping[str, nn.Parameter]
_ACTIVATIONS: dict[str, Callable[[nn.Tensor], nn.Tensor]] = {
    "gelu": nn.op.gelu,
    "relu": nn.op.relu,
    **dict.fromkeys(TANH_GELU_NAMES, partial(nn.op.gelu, approximate="tanh")),
}


class _ClassicCorrection(Correction):
    """Gives each block the config's biases and activation, which MLC-LLM's classes hard-code."""

    attention_name = "self_attn"
    """The attribute of MLC-LLM's block that holds the attention."""
    blocks_name: str | None = None
    """The path of MLC-LLM's list of blocks, if it differs from that of transformers."""

    def correct_model(self, model: nn.Module, config: Any) -> None:
        architecture, blocks = self.architecture, model
        for name in (self.blocks_name or architecture.family.blocks).split("."):
            blocks = getattr(blocks, name)
        for block in blocks:
            self.correct_block(block, config)
            qkv, output = _list_linear_layers(getattr(block, self.attention_name))
            _set_bias(qkv, architecture.qkv_bias)
            _set_bias(output, architecture.output_bias)
            for layer in _list_linear_layers(block.mlp):
                _set_bias(layer, architecture.mlp_bias)
            if not architecture.family.gated_mlp and architecture.activation in _ACTIVATIONS:
                block.mlp.forward = partial(_run_mlp, block.mlp, architecture.activation)

    def correct_block(self, block: nn.Module, config: Any) -> None:
        """Modifies one of MLC-LLM's blocks in place."""

    def list_block_names(self) -> list[str]:
        """Returns the module name of each block in the checkpoint."""
        return list(map(self.architecture.get_block_name, range(self.architecture.num_layers)))


def _list_linear_layers(module: nn.Module) -> list[nn.Module]:
    """Returns the direct submodules of ``module`` that are linear layers, packed or not."""
    return [value for value in vars(module).values() if hasattr(value, "bias")]


def _set_bias(layer: nn.Linear, has_bias: bool) -> None:
    layer.out_dtype = None  # GPT-NeoX asks for float32, in which our kernels accumulate anyway.
    if has_bias != (layer.bias is not None):
        layer.bias = nn.Parameter((layer.out_features,)) if has_bias else None


def _run_mlp(mlp: nn.Module, activation: str, x: nn.Tensor) -> nn.Tensor:
    up, down = _list_linear_layers(mlp)
    return down(_ACTIVATIONS[activation](up(x)))


def _add_qk_layer_norms(attention: nn.Module, correction: Correction) -> None:
    """Adds a LayerNorm of each query and key head, with ``qk_norm_weight`` [heads, head_dim]."""
    architecture, forward = correction.architecture, attention.forward
    head_count, head_dim = architecture.num_heads + architecture.num_kv_heads, architecture.head_dim
    attention.qk_norm_weight = nn.Parameter((head_count, head_dim))

    def attend(cache: PagedKVCache, layer: int, qkv: nn.Tensor, *args: Any, **kwargs: Any) -> Any:
        qk, values = nn.op.split(qkv, [head_count], axis=2)
        qk = nn.op.layer_norm(qk.astype("float32"), head_dim, eps=architecture.norm_eps)
        qkv = nn.op.concat([qk.astype(qkv.dtype) * attention.qk_norm_weight, values], dim=2)
        return cache.attention_with_fused_qkv(layer, qkv, *args, **kwargs)

    attention.forward = lambda x, cache, layer: forward(
        x, SimpleNamespace(attention_with_fused_qkv=partial(attend, cache)), layer
    )


def _concatenate(*sources: np.ndarray) -> np.ndarray:
    return np.concatenate(sources)


class _GptBigCode(_ClassicCorrection):
    applies_rope = False
    attention_name = "attn"

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"n_inner": self.architecture.intermediate_size}

    def correct_model(self, model: nn.Module, config: Any) -> None:
        super().correct_model(model, config)
        architecture, stack, forward = (
            self.architecture,
            model.transformer,
            model.transformer.forward,
        )
        # MLC-LLM's GPT-2 sizes this table by the context window, which the user may reduce.
        stack.wpe = nn.Embedding(architecture.max_positions, architecture.hidden_size)

        def run_flattened(x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
            """MLC-LLM looks up ``x.shape[1]`` positions, which is too few for a decode batch."""
            batch, length, hidden_size = x.shape
            if isinstance(batch, int):
                return forward(x, cache)
            return forward(x.reshape(1, batch * length, hidden_size), cache).reshape(*x.shape)

        stack.forward = run_flattened


class _Gpt2(_GptBigCode):
    def get_source_name(self, name: str) -> str:
        return f"transformer.{name}"

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        mapping = super().load_mapping(config, parameters)
        # The loader transposes Conv1D weights, which a checkpoint already stores transposed.
        for name, parameter in parameters.items():
            if name.startswith(self.architecture.family.blocks) and parameter.ndim == 2:
                transform_mapped(mapping, name, np.transpose)
        return mapping


class _GptNeoX(_ClassicCorrection):
    attention_name = "attention"

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"rotary_pct": self.architecture.rotary_share}


class _GptJ(_ClassicCorrection):
    attention_name = "attn"

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        # `correct_model` replaces the activation, of which MLC-LLM knows fewer names.
        return fields | {"activation_function": "gelu"}

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        """MLC-LLM's loader fails, because it looks for the attention under ``self_attn``."""
        mapping = ExternMapping()
        for name in parameters:
            mapping.add_mapping(name, [name], np.asarray)
        for block in self.list_block_names():
            sources = [f"{block}.attn.{projection}_proj.weight" for projection in "qkv"]
            mapping.add_mapping(f"{block}.attn.c_attn.weight", sources, _concatenate)
            permute_rope_rows(mapping, f"{block}.attn.c_attn", self.architecture)
        return mapping


class _Phi(_ClassicCorrection):
    attention_name = "mixer"
    blocks_name = "transformer.h"


class _StableLm(_ClassicCorrection):
    """MLC-LLM's class lacks the QK norms and the parallel residual of StableLM 2 12B."""

    def correct_block(self, block: nn.Module, config: Any) -> None:
        if self.architecture.qk_norm:
            _add_qk_layer_norms(block.self_attn, self)
        if self.architecture.norms == "shared":
            del block.post_attention_layernorm

            def run_parallel(x: nn.Tensor, cache: PagedKVCache, layer: int) -> nn.Tensor:
                normalized = block.input_layernorm(x)
                return block.mlp(normalized) + (block.self_attn(normalized, cache, layer) + x)

            block.forward = run_parallel

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        architecture, mapping = self.architecture, super().load_mapping(config, parameters)
        for block in self.list_block_names() if architecture.qk_norm else ():
            sources = [
                f"{block}.self_attn.{kind}_layernorm.norms.{head}.weight"
                for kind, count in (("q", architecture.num_heads), ("k", architecture.num_kv_heads))
                for head in range(count)
            ]
            mapping.add_mapping(
                f"{block}.self_attn.qk_norm_weight", sources, lambda *heads: np.stack(heads)
            )
        return mapping


class _Cohere(_ClassicCorrection):
    """MLC-LLM's class lacks the interleaved RoPE, the logit scale and the QK norms."""

    def correct_block(self, block: nn.Module, config: Any) -> None:
        architecture, mlp = self.architecture, block.mlp
        if architecture.qk_norm:
            _add_qk_layer_norms(block.self_attn, self)
        # As one layer, the gate and up projections fuse with the activation.
        del mlp.gate_proj, mlp.up_proj
        mlp.gate_up_proj = nn.Linear(architecture.hidden_size, 2 * architecture.intermediate_size)

        def run_gated_mlp(x: nn.Tensor) -> nn.Tensor:
            gate, up = nn.op.split(mlp.gate_up_proj(x), 2, axis=-1)
            return mlp.down_proj(nn.op.silu(gate) * up)

        mlp.forward = run_gated_mlp

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        architecture, mapping = self.architecture, super().load_mapping(config, parameters)
        channels = get_rope_permutation(architecture)
        for block in self.list_block_names():
            permute_rope_rows(mapping, f"{block}.self_attn.qkv_proj", architecture)
            sources = [f"{block}.mlp.{projection}_proj.weight" for projection in ("gate", "up")]
            mapping.add_mapping(f"{block}.mlp.gate_up_proj.weight", sources, _concatenate)
            if architecture.qk_norm:
                name = f"{block}.self_attn.qk_norm_weight"
                sources = [f"{block}.self_attn.{kind}_norm.weight" for kind in "qk"]
                mapping.add_mapping(name, sources, _concatenate)
                transform_mapped(mapping, name, lambda weight: weight[:, channels])
        return mapping


class _Nemotron(_ClassicCorrection):
    """MLC-LLM's config requires that the heads add up to ``hidden_size``, unlike Minitron's."""

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"num_attention_heads": 1, "head_dim": self.architecture.hidden_size}

    def correct_model(self, model: nn.Module, config: Any) -> None:
        config = copy.copy(config)
        for holder in (model, config):
            holder.num_attention_heads = self.architecture.num_heads
            holder.head_dim = self.architecture.head_dim
        super().correct_model(model, config)
        model.model.norm = self._make_norm()

    def correct_block(self, block: nn.Module, config: Any) -> None:
        block.self_attn = type(block.self_attn)(config)
        block.input_layernorm, block.post_attention_layernorm = self._make_norm(), self._make_norm()

    def _make_norm(self) -> nn.LayerNorm:
        """MLC-LLM's norm adds 1 to its weight in every step, which prevents fusion."""
        return nn.LayerNorm(self.architecture.hidden_size, self.architecture.norm_eps)

    def load_mapping(self, config: Any, parameters: _Parameters) -> ExternMapping:
        mapping = super().load_mapping(config, parameters)
        for name in parameters:
            if name.endswith("norm.weight"):
                transform_mapped(mapping, name, lambda weight: weight + 1)
        return mapping


CORRECTIONS: dict[str, type[Correction]] = {
    "gpt2": _Gpt2,
    "gpt_bigcode": _GptBigCode,
    "gpt_neox": _GptNeoX,
    "gptj": _GptJ,
    "phi": _Phi,
    "stablelm": _StableLm,
    "starcoder2": _ClassicCorrection,
    "cohere": _Cohere,
    "nemotron": _Nemotron,
    "olmo": _ClassicCorrection,
}
