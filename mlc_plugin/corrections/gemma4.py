"""Corrections for Gemma 4, which MLC-LLM implements in one class for each of its two layouts.

Their configs accept only some of the released sizes, and the small layout always has an audio
encoder. Both get one flat config here, and the plugin's attention kernels.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

from mlc_llm.loader import ExternMapping
from tvm.relax.frontend import nn

from mlc_plugin.corrections.base import Correction, get_model_entry
from mlc_plugin.corrections.expert_layers import map_concatenation
from mlc_plugin.mapped_layers import MappedLayerFactory
from omniquant.families.gemma4 import (
    GLOBAL_ATTENTION,
    LOCAL_ATTENTION,
    SMALL_LAYOUT_HEAD_DIM,
    get_kv_shapes,
)
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.ops.linear import ExpertRouting
from tvm_schedules.portable.moe_router import TopKRouter, combine_expert_outputs
from tvm_schedules.relax.layers import Experts

_SMALL_MODEL_TYPE, _LARGE_MODEL_TYPE = "gemma4", "gemma4_large_text"
_AUDIO_FUNCTION = "audio_embed"


@cache
def _make_config_class() -> Any:
    upstream_class = get_model_entry(_LARGE_MODEL_TYPE).config

    @dataclasses.dataclass
    class TextConfig(upstream_class):  # type: ignore[misc, valid-type]
        """The config of the large layout, with the fields of the small one."""

        vocab_size_per_layer_input: int = 0
        pad_token_id: int = 0

        def __post_init__(self) -> None:
            """Does nothing. The plugin's kernels allow prefill chunks longer than the window."""

        @property
        def first_kv_shared_layer(self) -> int:
            return int(self.num_hidden_layers - self.num_kv_shared_layers)

        @property
        def text_config(self) -> Any:
            return self

    return TextConfig


@cache
def _make_small_model_class() -> Any:
    from mlc_llm.model.gemma4 import gemma4_model

    class TextModel(gemma4_model.Gemma4ForConditionalGeneration):
        """The small layout without its audio encoder."""

        def __init__(self, config: Any) -> None:
            self.config, self.dtype = config, "float32"
            self.language_model = gemma4_model.Gemma4TextModel(config)
            self.language_model.embed_tokens_per_layer = _PerLayerEmbedding(config)

        def get_default_spec(self) -> nn.spec.ModuleSpec:
            spec = super().get_default_spec()
            index = spec.method_names.index(_AUDIO_FUNCTION)
            del spec.method_names[index], spec.method_specs[index]
            return spec

    return TextModel


class _PerLayerEmbedding(nn.Module):
    """Replaces a list of embeddings, one for each block, with the checkpoint's single matrix.

    A decode step then has one lookup kernel instead of one for each block.
    """

    def __init__(self, config: Any) -> None:
        block_count = config.num_hidden_layers
        self.table = nn.Embedding(
            config.vocab_size, block_count * config.hidden_size_per_layer_input
        )
        self._embed_tokens = lru_cache(1)(
            lambda token_ids: nn.op.split(self.table(token_ids), block_count, axis=-1)
        )

    def __getitem__(self, block_index: int) -> Callable[[nn.Tensor], nn.Tensor]:
        return lambda token_ids: self._embed_tokens(token_ids)[block_index]


def _route_tokens(router: nn.Module, x: nn.Tensor) -> tuple[None, nn.Tensor, nn.Tensor]:
    """Returns the routing weights and our routing metadata for ``x`` [tokens, hidden_size]."""
    config, token_count = router.config, x.shape[0]
    is_one_token = isinstance(token_count, int) and token_count == 1
    route = TopKRouter(config.num_experts, config.top_k_experts, True, is_one_token)
    logits = router.proj(router.norm(x) * router.scale) * config.hidden_size**-0.5
    outputs = route.get_output_signature(token_count).values()
    weights, metadata, expert_ids, _ = route.emit_call([logits], *outputs)
    expert_scales = nn.op.take(router.per_expert_scale, expert_ids, axis=0)
    return None, weights * expert_scales.astype(weights.dtype), metadata


def _run_experts(
    experts: nn.Module, x: nn.Tensor, metadata: nn.Tensor, weights: nn.Tensor
) -> nn.Tensor:
    """Maps ``x`` [tokens, hidden_size] to the weighted sum of its experts' outputs."""
    outputs = experts._expert_forward(x.reshape(x.shape[0], 1, x.shape[1]), metadata)
    return combine_expert_outputs(outputs, weights)


class _Gemma4(Correction):
    applies_rope = False

    def get_model_entry(self) -> Any:
        if not self.architecture.per_layer_input_dim:
            entry = get_model_entry(_LARGE_MODEL_TYPE)
            return dataclasses.replace(entry, config=_make_config_class())
        entry = get_model_entry(_SMALL_MODEL_TYPE)
        return dataclasses.replace(
            entry, model=_make_small_model_class(), config=_make_config_class(), artifact=None
        )

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        shapes = get_kv_shapes(fields)
        global_shape = shapes[GLOBAL_ATTENTION]
        local_shape = shapes.get(LOCAL_ATTENTION, global_shape)
        return fields | {
            "num_key_value_heads": local_shape[0],
            "head_dim": local_shape[1],
            "num_global_key_value_heads": global_shape[0],
            "global_head_dim": global_shape[1],
            "pad_token_id": fields["pad_token_id"] or 0,
            "final_logit_softcapping": None,  # The plugin's head applies it.
        }

    def correct_model(self, model: nn.Module, config: Any) -> None:
        """MLC-LLM's routing runs on GPUs only, and copies a token for each of its experts."""
        for block in model.language_model.layers if self.architecture.num_experts else ():
            block.router.proj.out_dtype = "float32"
            block.router.forward = partial(_route_tokens, block.router)
            block.experts.forward = partial(_run_experts, block.experts)

    def load_mapping(self, config: Any, parameters: Mapping[str, nn.Parameter]) -> ExternMapping:
        """MLC-LLM's loaders build their own model, with the audio encoder."""
        mapping = ExternMapping()
        for name, parameter in parameters.items():
            source = name.replace("language_model.", "model.").replace(".table.", ".")
            sources = [source]
            if "gate_up_proj" in source:
                sources = [source.replace("gate_up", part) for part in ("gate", "up")]
            if ".experts." in source:
                prefixes = [f".experts.{index}." for index in range(config.num_experts)]
                sources = [item.replace(".experts.", key) for key in prefixes for item in sources]
            map_concatenation(mapping, name, sources, parameter)
        return mapping

    def replace_module(
        self, name: str, module: nn.Module, factory: MappedLayerFactory
    ) -> nn.Module | None:
        """Packs the experts, and gives each norm the operator that fuses into a matmul."""
        if ".experts." in name:
            top_k = self.architecture.chosen_experts
            input_count = top_k if name.endswith("down_proj") else 1
            routing = ExpertRouting(self.architecture.num_experts, top_k, input_count)
            return Experts(factory.get_matrix_format(name), factory.dtype, routing)
        if type(module).__name__ != "Gemma4RMSNorm" or module.weight is None:
            return None
        return nn.RMSNorm(module.hidden_size, -1, module.eps, bias=False, dtype=factory.dtype)

    def get_attention_shape(self, dtype: str) -> AttentionShape | None:
        shape = super().get_attention_shape(dtype)
        if shape and self.architecture.per_layer_input_dim:
            return dataclasses.replace(shape, head_dim=SMALL_LAYOUT_HEAD_DIM)
        return shape


CORRECTIONS: dict[str, type[Correction]] = {
    "gemma4_text": _Gemma4,
    "gemma4_unified_text": _Gemma4,
}
