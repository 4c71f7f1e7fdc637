"""Families whose blocks differ from Llama's in a few fields of ``Architecture``."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from omniquant.errors import OmniQuantError
from omniquant.families import configs, sites
from omniquant.families.configs import ArchitectureFields, Config
from omniquant.families.family import Family, Multimodal

if TYPE_CHECKING:
    from omniquant.architecture import Architecture


def _parse_smollm3_config(config: Config) -> ArchitectureFields:
    fields = configs.parse_llama_config(config)
    layer_count, interval = fields["num_layers"], config["no_rope_layer_interval"]
    # Despite the field's name, a 1 marks a block that applies RoPE.
    uses_rope = config.get("no_rope_layers") or [(i + 1) % interval for i in range(layer_count)]
    nope_layers = [index for index in range(layer_count) if not uses_rope[index]]
    default_local_layers = nope_layers if config.get("use_sliding_window") else []
    window_fields = configs.parse_sliding_window(config, default_local_layers)
    return fields | window_fields | {"nope_layers": nope_layers}


def _parse_ministral3_config(config: Config) -> ArchitectureFields:
    rope = config.get("rope_scaling") or config["rope_parameters"]
    fields = configs.parse_llama_style_config(config)
    beta, length = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    if type(beta) not in (int, float) or type(length) is not int or length <= 0:
        raise OmniQuantError(
            f"config.json gives llama_4_scaling_beta as {beta!r} and "
            f"original_max_position_embeddings as {length!r}; use a number and a positive integer."
        )
    query_scale_fields = {"query_scale_beta": float(beta), "query_scale_period": length}
    return fields | configs.parse_sliding_window(config) | query_scale_fields


def _parse_olmo2_config(config: Config) -> ArchitectureFields:
    fields = configs.parse_config_with_attention_bias(config)
    return fields | {"norms": "outputs", "qk_norm": True, "qk_norm_per_head": False}


def _parse_gemma_config(config: Config) -> ArchitectureFields:
    fields = configs.parse_gemma_style_config(config)
    # The released configs say "gelu", which transformers replaces by the tanh approximation.
    activation = config.get("hidden_act", "gelu")
    return fields | {"activation": "gelu_pytorch_tanh" if activation == "gelu" else activation}


def _build_olmo2_sites(architecture: Architecture) -> tuple[sites.SmoothingSite, ...]:
    """Attention and the MLP read the residual stream, into which no scale can be folded."""
    qkv, out, mlp, down = sites.build_gemma_sites(architecture)
    return replace(qkv, smooth_layer=None), out, replace(mlp, smooth_layer=None), down


FAMILIES: dict[str, Family] = {
    "smollm3": Family(_parse_smollm3_config, rotations=("value", "residual")),
    "ministral3": Family(
        _parse_ministral3_config,
        multimodal=Multimodal("mistral3", "Ministral3ForCausalLM"),
        rotations=("value", "residual"),
    ),
    "olmo2": Family(
        _parse_olmo2_config, _build_olmo2_sites, smooths_query_key=False, rotations=("value",)
    ),
    "gemma": Family(_parse_gemma_config, norm_offset=1, rotations=("value",)),
}
