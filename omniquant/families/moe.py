"""The rows of the general families with routed and shared experts: Qwen2-MoE, DeepSeek, Llama 4."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from omniquant.errors import OmniQuantError
from omniquant.families.configs import (
    PER_PAIR_ROPE,
    ArchitectureFields,
    Config,
    parse_sliding_window,
)
from omniquant.families.family import ExpertNames, Family, GeneralFamily, Multimodal
from omniquant.families.general import make_unsupported_error, parse_general_config
from omniquant.families.sites import BLOCK_OUTPUT, SiteDeclaration, declare_llama_sites

if TYPE_CHECKING:
    from omniquant.architecture import Architecture

# DeepSeek's own code reads these fields. transformers computes only the listed values, and ignores
# any other.
_DEEPSEEK_FIELD_VALUES: dict[str, Mapping[str, tuple[object, ...]]] = {
    "deepseek_v2": {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False, None),
        "moe_layer_freq": (1,),
    },
    "deepseek_v3": {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    },
}


def _parse_expert_counts(config: Config, count_field: str) -> ArchitectureFields:
    expert_count, top_k = config[count_field], config["num_experts_per_tok"]
    if not (top_k and top_k <= expert_count):
        raise OmniQuantError(
            f"config.json gives num_experts_per_tok as {json.dumps(top_k)}; change it to an "
            f"integer from 1 to {count_field}, {expert_count}."
        )
    return {"num_experts": expert_count, "chosen_experts": top_k}


def _parse_qwen2_moe_config(config: Config) -> ArchitectureFields:
    return parse_general_config(config) | {
        "sliding_window": None,
        **parse_sliding_window(config, default_local_layers=()),
        **_parse_expert_counts(config, "num_experts"),
        "renormalizes_experts": config["norm_topk_prob"],
        "intermediate_size": config["moe_intermediate_size"],
        "qkv_bias": config.get("qkv_bias", True),
        "output_bias": False,
        "mlp_bias": False,
    }


def get_expert_groups(config: Config) -> tuple[int, int]:
    """Returns the number of expert groups of a DeepSeek ``config``, and the number per token."""
    if config["model_type"] == "deepseek_v2" and config["topk_method"] == "greedy":
        return 1, 1
    return config["n_group"], config["topk_group"]


def _check_deepseek_config(config: Config) -> None:
    for name, values in _DEEPSEEK_FIELD_VALUES[config["model_type"]].items():
        if config.get(name, values[0]) not in values:
            raise make_unsupported_error(config, f"{name} set to {json.dumps(config[name])}")
    if config["num_key_value_heads"] != config["num_attention_heads"]:
        raise make_unsupported_error(config, "num_key_value_heads other than num_attention_heads")
    group_count, selected_count = get_expert_groups(config)
    expert_count, top_k = config["n_routed_experts"], config["num_experts_per_tok"]
    if not (
        1 <= (selected_count or 0) <= (group_count or 0)
        and expert_count % group_count == 0
        and top_k <= selected_count * expert_count // group_count
    ):
        raise OmniQuantError(
            f"config.json selects {top_k} of {expert_count} experts from {selected_count} "
            f"(topk_group) of {group_count} (n_group) equal groups, which is impossible; restore "
            "the file."
        )


def _parse_deepseek_config(config: Config) -> ArchitectureFields:
    """Describes the attention as it is cached: one KV head with a latent and a rotary part."""
    expert_counts = _parse_expert_counts(config, "n_routed_experts")
    _check_deepseek_config(config)
    rotary_dim, rope = config["qk_rope_head_dim"], config["rope_parameters"]
    head_dim = config["kv_lora_rank"] + rotary_dim
    score_scale = (config["qk_nope_head_dim"] + rotary_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        score_scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))) ** 2
    fields = parse_general_config({**config, "head_dim": rotary_dim})
    return fields | {
        **expert_counts,
        "renormalizes_experts": bool(config["norm_topk_prob"]),
        "intermediate_size": config["moe_intermediate_size"],
        "mlp_bias": fields["mlp_bias"] and config["model_type"] == "deepseek_v2",
        "num_kv_heads": 1,
        "head_dim": head_dim,
        "kv_latent_dim": config["kv_lora_rank"],
        # Rounded up, because ``rotary_pair_count`` truncates the product with ``head_dim``.
        "rotary_share": math.nextafter(rotary_dim / head_dim, 1),
        "rope_scaling": _convert_llama3_rope(fields),
        "score_scale": score_scale,
    }


def _correct_llama4_config(config: Config) -> Config:
    """MobileLLM-R1 has no experts, and stores counts of 0, which are invalid in other families."""
    if config.get("moe_layers") == []:
        return {**config, "num_local_experts": 1, "num_experts_per_tok": 1}
    return config


def _parse_llama4_config(config: Config) -> ArchitectureFields:
    fields = parse_general_config(config)
    if config["moe_layers"]:
        fields |= _parse_expert_counts(config, "num_local_experts")
    indices = range(config["num_hidden_layers"])
    chunked_layers = [i for i in indices if config["layer_types"][i] == "chunked_attention"]
    return fields | {
        "local_layers": chunked_layers,
        "local_window": config["attention_chunk_size"] if chunked_layers else None,
        "is_window_chunked": True,
        "nope_layers": [index for index in indices if not config["no_rope_layers"][index]],
        "renormalizes_experts": False,
        "mlp_bias": False,
        "qk_norm": config["use_qk_norm"],
        "rope_scaling": _convert_llama3_rope(fields),
    }


def _convert_llama3_rope(fields: ArchitectureFields) -> Any:
    """Returns ``fields["rope_scaling"]``, with Llama 3 scaling as ``PER_PAIR_ROPE``.

    The KV cache's version divides by ``high_freq_factor - low_freq_factor``, which is 0 in Scout.
    """
    rope, pair_count = fields["rope_scaling"], fields["head_dim"] // 2
    if rope is None or rope["rope_type"] != "llama3":
        return rope
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]

    def compute_divisor(pair: int) -> float:
        wavelength = 2 * math.pi * fields["rope_theta"] ** (pair / pair_count)
        periods = rope["original_max_position_embeddings"] / wavelength
        unscaled_share = (periods - low) / (high - low) if low < periods < high else periods > low
        return float(1 / (unscaled_share + (1 - unscaled_share) / rope["factor"]))

    return {"rope_type": PER_PAIR_ROPE, "divisors": list(map(compute_divisor, range(pair_count)))}


def _declare_mlp_sites(architecture: Architecture) -> list[SiteDeclaration]:
    """Returns the sites of a dense MLP and of a shared expert, whose input the router shares."""
    names = architecture.family.experts
    assert names is not None
    shared_expert = f"{names.moe_layer}.{names.shared_expert}"
    # The output of a gated shared expert is scaled before it is added to the residual stream.
    sum_by_mlp = {
        names.moe_layer: BLOCK_OUTPUT,
        shared_expert: None if names.shared_expert_gate else BLOCK_OUTPUT,
    }
    declarations = []
    for mlp, residual_sum in sum_by_mlp.items():
        up, down = f"{mlp}.{names.up}", f"{mlp}.{names.down}"
        declarations += [
            SiteDeclaration("mlp", up, "post_attention_layernorm"),
            SiteDeclaration("down", down, up, post_residual_module=residual_sum),
        ]
    return declarations


def _declare_sites(architecture: Architecture) -> list[SiteDeclaration]:
    qkv, out, *_ = declare_llama_sites(architecture)
    return [qkv, out, *_declare_mlp_sites(architecture)]


def _declare_deepseek_sites(architecture: Architecture) -> list[SiteDeclaration]:
    # No scale moves into the values, whose rows alternate with the keys' in ``kv_b_proj``.
    return [
        SiteDeclaration("qkv", "self_attn.kv_a_proj_with_mqa", "input_layernorm"),
        SiteDeclaration("qkv", "self_attn.q_b_proj", "self_attn.q_a_layernorm"),
        SiteDeclaration("qkv", "self_attn.kv_b_proj", "self_attn.kv_a_layernorm"),
        SiteDeclaration("out", "self_attn.o_proj", post_residual_module="post_attention_layernorm"),
        *_declare_mlp_sites(architecture),
    ]


_EXPERT_NAMES = ExpertNames("mlp", "gate_proj", "up_proj", "down_proj")
_DEEPSEEK_EXPERT_NAMES = replace(_EXPERT_NAMES, shared_expert="shared_experts")
_DEEPSEEK_V2 = GeneralFamily(
    _parse_deepseek_config,
    declare_sites=_declare_deepseek_sites,
    transformers_loads_checkpoint=False,
    experts=_DEEPSEEK_EXPERT_NAMES,
    mlc_model_type="deepseek_v2",
)

FAMILIES: dict[str, Family] = {
    "qwen2_moe": GeneralFamily(
        _parse_qwen2_moe_config,
        declare_sites=_declare_sites,
        transformers_loads_checkpoint=False,
        experts=replace(
            _EXPERT_NAMES, shared_expert="shared_expert", shared_expert_gate="shared_expert_gate"
        ),
        smooths_query_key=True,
        mlc_model_type="qwen2_moe",
        rotations=("value",),
    ),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": replace(
        _DEEPSEEK_V2,
        experts=replace(_DEEPSEEK_EXPERT_NAMES, selection_bias="gate.e_score_correction_bias"),
        mlc_model_type="deepseek_v3",
    ),
    "llama4_text": GeneralFamily(
        _parse_llama4_config,
        correct_config=_correct_llama4_config,
        declare_sites=_declare_sites,
        transformers_loads_checkpoint=False,
        mlc_model_type="llama4",
        multimodal=Multimodal("llama4", "Llama4ForCausalLM"),
        experts=replace(
            _EXPERT_NAMES,
            moe_layer="feed_forward",
            block_attribute="feed_forward",
            router="router",
            shared_expert="shared_expert",
            is_transposed=True,
            scales_inputs=True,
        ),
        rotations=("value",),
    ),
}
