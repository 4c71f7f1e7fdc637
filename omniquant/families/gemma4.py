"""The rows of Gemma 4's text models."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from omniquant.families.configs import ArchitectureFields, Config
from omniquant.families.family import ExpertNames, Family, GeneralFamily, Multimodal
from omniquant.families.general import make_unsupported_error, parse_general_config
from omniquant.families.sites import SiteDeclaration

if TYPE_CHECKING:
    from omniquant.architecture import Architecture

LOCAL_ATTENTION, GLOBAL_ATTENTION = "sliding_attention", "full_attention"
SMALL_LAYOUT_HEAD_DIM = 512
"""The size to which MLC-LLM pads the heads of a model with per-layer inputs."""
_ROUTER = "router.proj"
_KV_SHAPE_FIELDS = ("num_key_value_heads", "head_dim")


def get_kv_shapes(config: Config) -> dict[str, list[int]]:
    """Returns the [num_kv_heads, head_dim] of each layer type in a completed ``config``.

    Raises:
        OmniQuantError: Blocks of one layer type differ.
    """
    overrides = {int(key): value for key, value in (config.get("per_layer_config") or {}).items()}
    shapes: dict[str, list[int]] = {}
    for index, layer_type in enumerate(config["layer_types"]):
        fields = overrides.get(index, {})
        shape = [fields.get(name, config[name]) for name in _KV_SHAPE_FIELDS]
        if fields.keys() - _KV_SHAPE_FIELDS or shapes.setdefault(layer_type, shape) != shape:
            raise make_unsupported_error(config, f"this per_layer_config for block {index}")
    return shapes


def _find_mlc_limitation(config: Config) -> str | None:
    """MLC-LLM has a class for the small layout, with per-layer inputs, and one for the large."""
    shapes, rope = get_kv_shapes(config), config["rope_parameters"]
    head_counts, head_dims = zip(*shapes.values(), strict=True)
    local_heads = shapes.get(LOCAL_ATTENTION, shapes[GLOBAL_ATTENTION])[0]
    is_small = bool(config.get("hidden_size_per_layer_input"))
    limitations = {
        "an untied LM head": not config["tie_word_embeddings"],
        "attention_bias": config["attention_bias"],
        "this hidden_activation": config["hidden_activation"] != "gelu_pytorch_tanh",
        "these rope_parameters": (
            rope[LOCAL_ATTENTION]["rope_type"] != "default"
            or rope[GLOBAL_ATTENTION]["rope_type"] != "proportional"
            or rope[LOCAL_ATTENTION].get("partial_rotary_factor", 1) != 1
            or rope[GLOBAL_ATTENTION].get("factor", 1) != 1
        ),
        "both or neither of attention_k_eq_v and per-layer inputs": (
            config["attention_k_eq_v"] == is_small
        ),
        "shared keys and values without per-layer inputs": (
            config["num_kv_shared_layers"] and not is_small
        ),
        "experts together with per-layer inputs": config.get("enable_moe_block") and is_small,
        "these numbers and sizes of KV heads": (
            len(set(head_counts)) > 1 or max(head_dims) > SMALL_LAYOUT_HEAD_DIM
            if is_small
            else any(local_heads % count for count in head_counts)
        ),
    }
    return next((name for name, is_present in limitations.items() if is_present), None)


def _parse_config(config: Config) -> ArchitectureFields:
    if config["use_bidirectional_attention"] == "all":
        raise make_unsupported_error(
            config, "bidirectional attention (use_bidirectional_attention)"
        )
    per_layer_input_dim = config.get("hidden_size_per_layer_input") or 0
    if per_layer_input_dim and config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise make_unsupported_error(config, "a vocab_size_per_layer_input other than vocab_size")
    shapes, rope = get_kv_shapes(config), config["rope_parameters"]
    layer_types = config["layer_types"]
    fields = parse_general_config(config) | {
        # MLC-LLM's KV cache pads every layer to the largest shape.
        "num_kv_heads": max(head_count for head_count, _ in shapes.values()),
        "head_dim": max(head_dim for _, head_dim in shapes.values()),
        "norms": "around",
        "qk_norm": True,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "score_scale": 1.0,
        "logit_limit": config["final_logit_softcapping"],
        "rope_theta": float(rope[GLOBAL_ATTENTION]["rope_theta"]),
        "local_rope_theta": float(rope[LOCAL_ATTENTION]["rope_theta"]),
        "sliding_window": None,
        "local_window": config["sliding_window"],
        "local_layers": [i for i, kind in enumerate(layer_types) if kind == LOCAL_ATTENTION],
        "per_layer_input_dim": per_layer_input_dim,
        "shared_kv_layer_count": config["num_kv_shared_layers"],
        "shared_kv_shapes": shapes if config["num_kv_shared_layers"] else {},
    }
    if config.get("enable_moe_block"):
        fields |= {
            "num_experts": config["num_experts"],
            "chosen_experts": config["top_k_experts"],
            "intermediate_size": config["moe_intermediate_size"],
        }
    return fields


def _declare_sites(architecture: Architecture) -> tuple[SiteDeclaration, ...]:
    # The values pass through a norm without a weight, which would cancel a scale. Each output
    # passes through a norm too, so none is added directly to the residual stream.
    return (
        SiteDeclaration("qkv", "self_attn.q_proj", "input_layernorm"),
        SiteDeclaration("out", "self_attn.o_proj"),
        SiteDeclaration("mlp", "mlp.up_proj", "pre_feedforward_layernorm"),
        SiteDeclaration("down", "mlp.down_proj", "mlp.up_proj"),
        SiteDeclaration("mlp", "experts", "pre_feedforward_layernorm_2"),
    )


_UNIFIED = GeneralFamily(
    _parse_config,
    declare_sites=_declare_sites,
    multimodal=Multimodal("gemma4_unified", "Gemma4UnifiedForCausalLM"),
    has_per_layer_config=True,
    mlc_model_type="gemma4_large_text",
    find_mlc_limitation=_find_mlc_limitation,
    # Weight files may have these also for the blocks that reuse keys and values.
    unused_tensors=r".*\.self_attn\.[kv]_(?:proj|norm)\.weight",
)

FAMILIES: dict[str, Family] = {
    "gemma4_text": replace(
        _UNIFIED,
        multimodal=Multimodal("gemma4", "Gemma4ForCausalLM"),
        per_layer_embedding="model.embed_tokens_per_layer",
        per_layer_modules=("model.per_layer_model_projection", "model.per_layer_projection_norm"),
        experts=ExpertNames(
            "",
            gate="gate_proj",
            up="up_proj",
            down="down_proj",
            router=_ROUTER,
            block_attribute="",
            shares_router_input=False,
        ),
        float_layers=(_ROUTER,),
    ),
    "gemma4_unified_text": _UNIFIED,
}
