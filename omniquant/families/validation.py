"""Rejects the fields of ``config.json`` that would otherwise be ignored or misread."""

from collections.abc import Mapping
from typing import Any

from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES

_COUNT_FIELDS = (
    *("n_routed_experts", "kv_lora_rank", "qk_rope_head_dim"),
    *("attention_chunk_size", "floor_scale"),
    *("hidden_size", "intermediate_size", "ffn_dim", "ffn_hidden_size", "moe_intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_kv_heads"),
    *("head_dim", "vocab_size", "word_embed_proj_dim", "sliding_window_pattern"),
    *("max_position_embeddings", "original_max_position_embeddings", "no_rope_layer_interval"),
    *("n_embd", "n_head", "n_inner", "n_layer", "n_positions"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "top_k_experts"),
)
_NUMBER_FIELDS = (
    *("rms_norm_eps", "rope_theta", "rope_local_base_freq", "partial_rotary_factor"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    "sliding_window",
)
_FLAG_FIELDS = (
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "norm_topk_prob"),
    *("do_layer_norm_before", "enable_bias", "new_decoder_architecture", "parallel_attn"),
    *("multi_query", "bias"),
)
_OBJECT_FIELDS = ("rope_scaling", "rope_parameters")


def check_field_types(config: Mapping[str, Any]) -> None:
    """Raises ``OmniQuantError`` for a field of the wrong type, such as the string ``"false"``."""
    for name, value in config.items():
        if value is None:
            continue
        if name in _COUNT_FIELDS and not (type(value) is int and value > 0):
            expected = "a positive integer"
        elif name in _NUMBER_FIELDS and type(value) not in (int, float):
            expected = "a number"
        elif name in _FLAG_FIELDS and value not in (True, False):
            expected = "true or false"
        elif name in _OBJECT_FIELDS and not isinstance(value, Mapping):
            expected = "an object"
        else:
            continue
        raise OmniQuantError(f"config.json gives {name} as {value!r}; change it to {expected}.")


def check_source_config(config: Mapping[str, Any]) -> None:
    """Rejects a source model's fields that change its function but are not in ``Architecture``.

    Raises:
        OmniQuantError: The message names the field.
    """
    if config.get("is_causal") is False:
        raise OmniQuantError("config.json sets is_causal to false; use a causal language model.")
    family = FAMILIES[config["model_type"]]
    if config.get("per_layer_config") and not family.has_per_layer_config:
        raise OmniQuantError("config.json has a per_layer_config; use a model with equal blocks.")
    scaling, parameters = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    theta = scaling.get("rope_theta") or config.get("rope_theta")
    if scaling and parameters.get("rope_theta", theta) != theta:
        raise OmniQuantError(
            "config.json has both rope_scaling and rope_parameters, so transformers would drop "
            "the latter's rope_theta; move the fields of rope_scaling into rope_parameters."
        )
    rotary_factor = (scaling or parameters).get("partial_rotary_factor")
    rotary_factor = rotary_factor or config.get("partial_rotary_factor") or 1
    if rotary_factor != 1 and not family.has_partial_rope:
        raise OmniQuantError(
            f"config.json has a partial_rotary_factor of {rotary_factor}, which "
            f"{config.get('model_type')} models do not implement; remove it if it is unintended."
        )
