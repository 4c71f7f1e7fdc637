"""The hybrid families, in which most blocks have a recurrent layer instead of attention."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from omniquant.families.configs import PER_PAIR_ROPE, ArchitectureFields, Config
from omniquant.families.family import Family, GeneralFamily, Multimodal
from omniquant.families.general import complete_config, make_unsupported_error, parse_general_config
from omniquant.families.sites import BLOCK_OUTPUT, SiteDeclaration, declare_llama_sites

if TYPE_CHECKING:
    from omniquant.architecture import Architecture

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_PROPORTIONAL_ROPE = "proportional"
# A pair with this divisor does not rotate. JSON has no infinity.
_UNROTATED_DIVISOR = sys.float_info.max


def _parse_qwen3_5_config(config: Config) -> ArchitectureFields:
    # transformers ignores these two fields, and always computes their defaults.
    if not config.get("attn_output_gate", True):
        raise make_unsupported_error(config, "ungated attention (attn_output_gate)")
    if (gate := config.get("output_gate_type")) not in (None, "silu", "swish"):
        raise make_unsupported_error(config, f"the output_gate_type {gate!r}")
    key_dim, key_heads = config["linear_key_head_dim"], config["linear_num_key_heads"]
    value_size = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    history_length = _get_history_length(config, "linear_conv_kernel_dim")
    history_size = history_length * (2 * key_heads * key_dim + value_size)
    return parse_general_config(config) | {
        "qk_norm": True,
        "sliding_window": None,
        "recurrent_layers": _find_recurrent_blocks(config, "linear_attention", (_GLOBAL,)),
        "recurrent_state_size": key_dim * value_size + history_size,
    }


def _parse_lfm2_config(config: Config) -> ArchitectureFields:
    size = config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        size = int(config["block_ffn_dim_multiplier"] * (2 * size // 3))
        size += -size % config["block_multiple_of"]
    return _parse_lfm_config(config, (_GLOBAL,)) | {"intermediate_size": size}


def _parse_lfm3_config(config: Config) -> ArchitectureFields:
    rope_by_type, local_layers = config["rope_parameters"], _find_blocks(config, _LOCAL)
    global_rope, local_rope = (rope_by_type.get(name) or {} for name in (_GLOBAL, _LOCAL))
    fields = _parse_lfm_config({**config, "rope_parameters": global_rope}, (_GLOBAL, _LOCAL))
    fields["norms"] = "around" if config["use_sandwich_norm"] else "before"
    if global_rope.get("rope_type") == _PROPORTIONAL_ROPE:
        pair_count = fields["head_dim"] // 2
        divisors = [global_rope.get("factor", 1.0)] * int(fields["rotary_share"] * pair_count)
        divisors += [_UNROTATED_DIVISOR] * (pair_count - len(divisors))
        scaling = {"rope_type": PER_PAIR_ROPE, "divisors": divisors, "magnitude": 1.0}
        fields |= {"rope_scaling": scaling, "rotary_share": 1.0}
    if not local_layers:
        return fields
    if local_rope["rope_type"] != "default":
        raise make_unsupported_error(config, "scaled or partial RoPE in sliding-window layers")
    return fields | {
        "local_layers": local_layers,
        "local_window": int(config["sliding_window"]),
        "local_rope_theta": float(local_rope["rope_theta"]),
    }


def _correct_lfm3_config(config: Config) -> Config:
    """Gives partial RoPE the type under which transformers applies it.

    The released configs have the default type. Their own code and MLC-LLM then rotate only the
    first pairs, but transformers would ignore ``partial_rotary_factor``.
    """

    def correct_rope(rope: Any) -> Any:
        is_default = isinstance(rope, Mapping) and rope.get("rope_type", "default") == "default"
        if is_default and rope.get("partial_rotary_factor", 1) != 1:
            return {**rope, "rope_type": _PROPORTIONAL_ROPE}
        return rope

    if not isinstance(rope_by_type := config.get("rope_parameters"), Mapping):
        return config
    corrected = {layer_type: correct_rope(rope) for layer_type, rope in rope_by_type.items()}
    return {**config, "rope_parameters": corrected}


def _parse_lfm_config(config: Config, attention_types: tuple[str, ...]) -> ArchitectureFields:
    if config["conv_bias"]:
        raise make_unsupported_error(config, "biases in the convolutions (conv_bias)")
    return parse_general_config(config) | {
        "qk_norm": True,
        "sliding_window": None,
        "recurrent_layers": _find_recurrent_blocks(config, "conv", attention_types),
        "recurrent_state_size": _get_history_length(config, "conv_L_cache") * config["hidden_size"],
    }


def _get_history_length(config: Config, kernel_size_field: str) -> int:
    if (kernel_size := config[kernel_size_field]) < 2:
        raise make_unsupported_error(config, f"a {kernel_size_field} of {kernel_size}")
    return kernel_size - 1


def _find_blocks(config: Config, layer_type: str) -> list[int]:
    return [index for index, name in enumerate(config["layer_types"]) if name == layer_type]


def _find_recurrent_blocks(
    config: Config, recurrent_type: str, attention_types: tuple[str, ...]
) -> list[int]:
    if unknown_types := set(config["layer_types"]) - {recurrent_type, *attention_types}:
        raise make_unsupported_error(config, f"{min(unknown_types)} blocks (layer_types)")
    indices = _find_blocks(config, recurrent_type)
    if len(indices) in (0, config["num_hidden_layers"]):
        raise make_unsupported_error(config, "only attention or no attention (layer_types)")
    return indices


def _declare_qwen3_5_sites(architecture: Architecture) -> tuple[SiteDeclaration, ...]:
    """Attention's gate multiplies each channel, so the values can be scaled but not shifted."""
    assert architecture.source_config is not None
    return (
        *(replace(site, can_shift=False) for site in declare_llama_sites(architecture)),
        SiteDeclaration("qkv", "linear_attn.in_proj_qkv", "input_layernorm"),
        SiteDeclaration(
            "out",
            "linear_attn.out_proj",
            "linear_attn.norm",
            post_residual_module="post_attention_layernorm",
            channel_count=complete_config(architecture.source_config)["linear_value_head_dim"],
            norm_offset=0,
        ),
    )


def _declare_lfm_sites(architecture: Architecture) -> tuple[SiteDeclaration, ...]:
    """The gated convolution is linear in each channel of the last third of ``conv.in_proj``."""
    after_operator, after_mlp = (
        (None, None) if architecture.norms == "around" else ("ffn_norm", BLOCK_OUTPUT)
    )
    out = SiteDeclaration(
        "out", "conv.out_proj", "conv.in_proj", post_residual_module=after_operator
    )
    output_layer = "self_attn.out_proj" if architecture.model_type == "lfm2" else "self_attn.o_proj"
    return (
        SiteDeclaration("qkv", "conv.in_proj", "operator_norm"),
        SiteDeclaration("qkv", "self_attn.q_proj", "operator_norm"),
        out,
        replace(out, layer=output_layer, smooth_layer="self_attn.v_proj", through_attention=True),
        SiteDeclaration("mlp", "feed_forward.w1", "ffn_norm"),
        SiteDeclaration(
            "down", "feed_forward.w2", "feed_forward.w3", post_residual_module=after_mlp
        ),
    )


FAMILIES: dict[str, Family] = {
    "qwen3_5_text": GeneralFamily(
        _parse_qwen3_5_config,
        declare_sites=_declare_qwen3_5_sites,
        mlc_model_type="qwen3_5_text",
        multimodal=Multimodal("qwen3_5", "Qwen3_5ForCausalLM"),
        # Each has one row per head, and an error in it would accumulate in the head's state.
        float_layers=("linear_attn.in_proj_a", "linear_attn.in_proj_b"),
        norm_offset=1,
        has_partial_rope=True,
        rotations=("residual",),
    ),
    "lfm2": GeneralFamily(
        _parse_lfm2_config,
        declare_sites=_declare_lfm_sites,
        mlc_model_type="lfm2",
        final_norm="model.embedding_norm",
        rotations=("value", "residual"),
    ),
    "lfm3": GeneralFamily(
        _parse_lfm3_config,
        correct_config=_correct_lfm3_config,
        declare_sites=_declare_lfm_sites,
        mlc_model_type="lfm3",
        final_norm="model.embedding_norm",
        renamed_modules={"self_attn.g_proj": "self_attn.gate_proj"},
        float_layers=("self_attn.g_proj",),
        has_partial_rope=True,
        rotations=("value",),
    ),
}
