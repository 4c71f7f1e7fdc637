"""Parses each family's ``config.json`` into keyword arguments of ``Architecture``.

transformers 4 writes ``rope_theta`` and ``rope_scaling``; transformers 5 writes
``rope_parameters``. The built-in runtime and the MLC-LLM plugin both parse them here, so neither
can fall back to the default RoPE base by mistake.
"""

import math
from collections.abc import Container, Mapping
from typing import Any

from omniquant.errors import OmniQuantError

ArchitectureFields = dict[str, Any]
Config = Mapping[str, Any]

DEFAULT_ROPE_THETA = 10000.0
PER_PAIR_ROPE = "per_pair"
"""The ``rope_type`` with one frequency divisor per channel pair (``divisors``) and a scale of cos
and sin (``magnitude``). If ``positions`` is present, ``divisors`` are valid only for sequences of
up to that many tokens. Longer sequences have LongRoPE's ``long_divisors`` at all positions."""

_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
CONFIG_DEFAULTS: dict[str, Config] = {
    "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    "mistral": _MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-6, "sliding_window": 4096},
    "mixtral": _MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen2": _QWEN_DEFAULTS | {"num_key_value_heads": 32},
    "qwen3": _QWEN_DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": _QWEN_DEFAULTS | {"num_key_value_heads": 4},
    "phi3": {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    "gemma2": _GEMMA_DEFAULTS | {"vocab_size": 256000, "max_position_embeddings": 8192},
    "gemma3_text": _GEMMA_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072},
    "gemma": {
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    "smollm3": {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
    "ministral3": {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
        "rms_norm_eps": 1e-5,
    },
    "olmo2": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    "opt": {"max_position_embeddings": 2048},
}
"""By ``model_type``, the values that transformers gives to fields that a config omits."""


def parse_llama_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Llama ``config``."""
    return parse_config_with_attention_bias(config) | {"mlp_bias": bool(config.get("mlp_bias"))}


def parse_mistral_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Mistral ``config``."""
    # transformers runs such a config with ``layer_types`` as the model type "ministral".
    window_fields = parse_sliding_window(config, range(config["num_hidden_layers"]))
    return parse_llama_style_config(config) | window_fields


def parse_qwen2_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Qwen2 ``config``."""
    return parse_llama_style_config(config) | _parse_qwen_window(config) | {"qkv_bias": True}


def parse_qwen3_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Qwen3 ``config``."""
    return parse_config_with_attention_bias(config) | _parse_qwen_window(config) | {"qk_norm": True}


def parse_phi3_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Phi-3 ``config``."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rotary_factor = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor")
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Early names of longrope.
        config = {**config, "rope_scaling": rope | {"rope_type": "longrope"}}
    fields = parse_llama_style_config(config) | parse_sliding_window(config)
    return fields | {"rotary_share": rotary_factor or 1.0}


def parse_gemma2_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Gemma 2 ``config``."""
    return _parse_gemma_config(config, global_attention_period=2) | {
        "score_limit": config.get("attn_logit_softcapping", 50.0),
        "logit_limit": config.get("final_logit_softcapping", 30.0),
    }


def parse_gemma3_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Gemma 3 text ``config``."""
    rope_by_layer_type = config.get("rope_parameters") or {}
    global_parameters = rope_by_layer_type.get("full_attention") or {}
    global_rope = _parse_rope(
        {
            "rope_theta": config.get("rope_theta", 1e6),
            "rope_parameters": {**global_parameters, **(config.get("rope_scaling") or {})},
        }
    )
    local_theta = config.get("rope_local_base_freq")
    local_rope = _parse_rope(
        {"rope_theta": local_theta, "rope_parameters": rope_by_layer_type.get("sliding_attention")}
    )
    if local_rope["rope_scaling"]:
        raise _make_unsupported_error(config, "RoPE scaling in their sliding-window layers")
    return _parse_gemma_config(config, config.get("sliding_window_pattern", 6)) | {
        **global_rope,
        "local_rope_theta": local_rope["rope_theta"],
        "qk_norm": True,
        "logit_limit": config.get("final_logit_softcapping"),
    }


def parse_mixtral_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Mixtral ``config``."""
    return parse_llama_style_config(config) | {
        **parse_sliding_window(config),
        "num_experts": config["num_local_experts"],
        "chosen_experts": config.get("num_experts_per_tok", 2),
    }


def parse_qwen3_moe_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Qwen3-MoE ``config``."""
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise _make_unsupported_error(
            config, "dense blocks (mlp_only_layers or decoder_sparse_step)"
        )
    return parse_config_with_attention_bias(config) | {
        **(parse_sliding_window(config) if config.get("use_sliding_window") else {}),
        "qk_norm": True,
        "num_experts": config.get("num_local_experts") or config["num_experts"],
        "chosen_experts": config.get("num_experts_per_tok", 8),
        "renormalizes_experts": bool(config.get("norm_topk_prob")),
        "intermediate_size": config["moe_intermediate_size"],
    }


def parse_opt_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of an OPT ``config``."""
    if not config.get("layer_norm_elementwise_affine", True):
        raise _make_unsupported_error(
            config, "norms without weights (layer_norm_elementwise_affine)"
        )
    is_pre_norm = config.get("do_layer_norm_before", True)
    embedding_dim = config.get("word_embed_proj_dim")
    return _parse_dimensions(config, tied_by_default=True) | {
        **_make_bias_fields(config.get("enable_bias", True)),
        "intermediate_size": config["ffn_dim"],
        "max_positions": config["max_position_embeddings"],
        "activation": config.get("activation_function", "relu"),
        "norms": "before" if is_pre_norm else "after",
        "has_final_norm": is_pre_norm and not config.get("_remove_final_layer_norm"),
        "projected_width": None if embedding_dim == config["hidden_size"] else embedding_dim,
    }


def parse_falcon_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields of a Falcon ``config``."""
    if config.get("alibi"):
        raise _make_unsupported_error(config, "ALiBi positions (alibi)")
    is_new_decoder = config.get("new_decoder_architecture")
    is_parallel = config.get("parallel_attn", True)
    norm_count = config.get("num_ln_in_parallel_attn") or (2 if is_new_decoder else 1)
    if (is_new_decoder and not is_parallel) or (
        is_parallel and not is_new_decoder and norm_count == 2
    ):
        raise _make_unsupported_error(
            config, "this combination of new_decoder_architecture and parallel_attn"
        )
    fields = _parse_dimensions(config, tied_by_default=True)
    is_multi_query = not is_new_decoder and config.get("multi_query", True)
    num_kv_heads = 1 if is_multi_query else config.get("num_kv_heads") or fields["num_heads"]
    return fields | {
        **_make_bias_fields(config.get("bias")),
        **_parse_rope(config),
        "num_kv_heads": num_kv_heads,
        "intermediate_size": config.get("ffn_hidden_size") or 4 * config["hidden_size"],
        "max_positions": config.get("max_position_embeddings", 2048),
        "activation": config.get("activation", "gelu"),
        "norms": ("parallel" if norm_count == 2 else "shared") if is_parallel else "before",
    }


def parse_sliding_window(
    config: Config, default_local_layers: Container[int] | None = None
) -> ArchitectureFields:
    """Returns the ``Architecture`` fields for the ``sliding_window`` of ``config``.

    Args:
        config: The model's config.
        default_local_layers: The blocks that have the window unless ``config`` has ``layer_types``.
            None means that the family has it in every block, and ignores ``layer_types``.
    """
    local_layers = _find_local_layers(config, default_local_layers)
    if not ((window := config.get("sliding_window")) and local_layers):
        return {}
    if window < 0 or window != int(window):
        raise OmniQuantError(
            f"config.json gives sliding_window as {window!r}; change it to a positive integer."
        )
    if window >= config["max_position_embeddings"]:
        return {"sliding_window": int(window)}
    return {"local_window": int(window), "local_layers": local_layers}


def _parse_qwen_window(config: Config) -> ArchitectureFields:
    # Qwen configs set ``sliding_window`` even when ``use_sliding_window`` is false.
    if not config.get("use_sliding_window"):
        return {}
    layers = range(config["max_window_layers"], config["num_hidden_layers"])
    return parse_sliding_window(config, layers)


def _find_local_layers(config: Config, default_local_layers: Container[int] | None) -> list[int]:
    indices = range(config["num_hidden_layers"])
    if default_local_layers is None:
        return list(indices)
    if layer_types := config.get("layer_types"):
        return [index for index in indices if layer_types[index] == "sliding_attention"]
    return [index for index in indices if index in default_local_layers]


def _parse_dimensions(config: Config, tied_by_default: bool) -> ArchitectureFields:
    num_heads = config["num_attention_heads"]
    return {
        "hidden_size": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": num_heads,
        "num_kv_heads": num_heads,
        "head_dim": config["hidden_size"] // num_heads,
        "vocab_size": config["vocab_size"],
        "tied": bool(config.get("tie_word_embeddings", tied_by_default)),
    }


def parse_llama_style_config(config: Config) -> ArchitectureFields:
    """Returns the sizes, the norms' epsilon, the activation and the RoPE of ``config``."""
    fields = _parse_dimensions(config, tied_by_default=False)
    fields |= {
        **_parse_rope(config),
        "intermediate_size": config["intermediate_size"],
        "num_kv_heads": config.get("num_key_value_heads") or fields["num_heads"],
        "head_dim": config.get("head_dim") or fields["head_dim"],
        "max_positions": config["max_position_embeddings"],
        "norm_eps": config["rms_norm_eps"],
        "activation": config.get("hidden_act", "silu"),
    }
    return fields | {"rope_scaling": _resolve_rope_scaling(config, fields)}


def _parse_gemma_config(config: Config, global_attention_period: int) -> ArchitectureFields:
    """Parses the fields that Gemma 2 and Gemma 3 share.

    Without ``layer_types``, every ``global_attention_period``-th block has global attention.
    """
    indices = range(config["num_hidden_layers"])
    default_local_layers = [index for index in indices if (index + 1) % global_attention_period]
    return parse_gemma_style_config(config) | {
        "activation": config.get("hidden_activation") or "gelu_pytorch_tanh",
        "norms": "around",
        "score_scale": config["query_pre_attn_scalar"] ** -0.5,
        "local_window": config["sliding_window"],
        "local_layers": _find_local_layers(config, default_local_layers),
    }


def parse_gemma_style_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields that Gemma 1, 2 and 3 share."""
    if config.get("use_bidirectional_attention"):
        raise _make_unsupported_error(
            config, "bidirectional attention (use_bidirectional_attention)"
        )
    embedding_scale = config["hidden_size"] ** 0.5
    return parse_config_with_attention_bias(config) | {"embedding_scale": embedding_scale}


def parse_config_with_attention_bias(config: Config) -> ArchitectureFields:
    """Like ``parse_llama_style_config``, for a family that has the field ``attention_bias``."""
    has_bias = bool(config.get("attention_bias"))
    return parse_llama_style_config(config) | {"qkv_bias": has_bias, "output_bias": has_bias}


def _make_bias_fields(has_bias: object) -> ArchitectureFields:
    return dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), bool(has_bias))


def _parse_rope(config: Config) -> ArchitectureFields:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    theta = rope.pop("rope_theta", None) or config.get("rope_theta") or DEFAULT_ROPE_THETA
    rope.setdefault("rope_type", rope.pop("type", "default"))
    scaling = None if rope["rope_type"] == "default" else rope
    return {"rope_theta": float(theta), "rope_scaling": scaling}


def _resolve_rope_scaling(config: Config, fields: ArchitectureFields) -> dict[str, Any] | None:
    """Returns ``fields["rope_scaling"]`` in the form that the kernels apply, if it has one."""
    rope, max_positions = fields["rope_scaling"], fields["max_positions"]
    # Dynamic scaling starts only beyond ``max_position_embeddings``.
    if rope is None or rope["rope_type"] == "dynamic":
        return None
    if rope["rope_type"] not in ("llama3", "yarn", "longrope"):
        return dict(rope)
    length_field = "original_max_position_embeddings"
    original_length = config.get(length_field) or rope.get(length_field) or max_positions
    if rope["rope_type"] == "llama3":
        return {**rope, length_field: original_length}
    factor = rope.get("factor") or max_positions / original_length
    if rope["rope_type"] == "yarn":
        rotary_dim = int(fields["head_dim"] * (rope.get("partial_rotary_factor") or 1))
        return _convert_yarn(rope, fields["rope_theta"], rotary_dim, original_length, factor)
    if len(rope["short_factor"]) != len(rope["long_factor"]):
        raise OmniQuantError(
            "short_factor and long_factor in config.json differ in length; restore the file."
        )
    magnitude = math.sqrt(1 + math.log(max(1, factor)) / math.log(original_length))
    return {
        "rope_type": PER_PAIR_ROPE,
        "divisors": rope["short_factor"],
        "long_divisors": rope["long_factor"],
        "magnitude": rope.get("attention_factor") or magnitude,
        "positions": original_length,
    }


def _convert_yarn(
    rope: Config, theta: float, rotary_dim: int, original_length: int, factor: float
) -> dict[str, Any]:
    """Returns YaRN (Peng et al., arXiv 2309.00071) as ``PER_PAIR_ROPE``.

    Channel pairs that rotate at most ``beta_slow`` times in ``original_length`` tokens are slowed
    by ``factor``. Those that rotate at least ``beta_fast`` times are unchanged.
    """
    first_pair, last_pair = (
        rotary_dim / 2 * math.log(original_length / (2 * math.pi * rotation_count), theta)
        for rotation_count in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first_pair, last_pair = math.floor(first_pair), math.ceil(last_pair)
    first_pair = max(first_pair, 0)
    ramp_length = (min(last_pair, rotary_dim - 1) - first_pair) or 0.001
    weights = (min(1, max(0, (pair - first_pair) / ramp_length)) for pair in range(rotary_dim // 2))
    slope = 0.1 * math.log(max(1, factor))
    magnitude = 1 + slope
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = (1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"])
    return {
        "rope_type": PER_PAIR_ROPE,
        "divisors": [1 / (1 - weight + weight / factor) for weight in weights],
        "magnitude": rope.get("attention_factor") or magnitude,
    }


def _make_unsupported_error(config: Config, feature: str) -> OmniQuantError:
    return OmniQuantError(
        f"{config['model_type']} models with {feature} are not supported; use another model."
    )
