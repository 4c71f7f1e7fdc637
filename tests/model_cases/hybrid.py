"""Tiny models of the families in ``omniquant/families/hybrid.py``."""

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 256}
_TIED = {"tie_word_embeddings": True}
_LINEAR, _GLOBAL, _LOCAL = "linear_attention", "full_attention", "sliding_attention"


def _make_blocks(*layer_types):
    return {"layer_types": list(layer_types), "num_hidden_layers": len(layer_types)}


_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
_QWEN = _SIZES | {
    "head_dim": 32,
    "rope_parameters": _QWEN_ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    # As in the released models. With short keys, the gated norm amplifies rounding errors.
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LFM3_ROPE = {
    _GLOBAL: {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    _LOCAL: {"rope_type": "default", "rope_theta": 30.0},
}
_LFM3 = _SIZES | {"head_dim": 32, "sliding_window": 12, "rope_parameters": _LFM3_ROPE}

MODELS = {
    "qwen3.5": ("qwen3_5_text", _QWEN | _make_blocks(_LINEAR, _GLOBAL, _LINEAR)),
    "qwen3.5-yarn-bias-tied": (
        "qwen3_5_text",
        _QWEN
        | _TIED
        | _make_blocks(_GLOBAL, _LINEAR)
        | {"attention_bias": True, "rope_parameters": _QWEN_ROPE | _YARN},
    ),
    "lfm2": (
        "lfm2",
        _SIZES
        | _TIED
        | _make_blocks("conv", _GLOBAL, "conv")
        | {"intermediate_size": 130, "block_multiple_of": 32},
    ),
    "lfm3": ("lfm3", _LFM3 | _TIED | _make_blocks(_LOCAL, "conv", _GLOBAL)),
    "lfm3-no-gate-pre-norm": (
        "lfm3",
        _LFM3
        | _make_blocks("conv", _GLOBAL)
        | {"use_attention_gate": False, "use_sandwich_norm": False, "conv_L_cache": 4},
    ),
}


def _make_qwen_config(hidden_size, intermediate_size, block_count, head_counts, is_tied):
    head_fields = ("num_attention_heads", "num_key_value_heads", "linear_num_value_heads")
    text_config = dict(zip(head_fields, head_counts, strict=True)) | {
        "model_type": "qwen3_5_text",
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": block_count,
        "full_attention_interval": 4,
        "max_position_embeddings": 262144,
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mtp_num_hidden_layers": 1,
        "rope_parameters": _QWEN_ROPE | {"rope_theta": 10**7, "mrope_section": [11, 11, 10]},
    }
    return {"model_type": "qwen3_5", "text_config": text_config, "tie_word_embeddings": is_tied}


def _make_lfm2_config(hidden_size, unadjusted_size):
    return {
        "model_type": "lfm2",
        "hidden_size": hidden_size,
        "block_ff_dim": unadjusted_size,
        "num_hidden_layers": 16,
        "num_attention_heads": hidden_size // 64,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "rope_theta": 1e6,
        "tie_embedding": True,
    }


_RELEASED_LFM3_ROPE = {
    _GLOBAL: {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    _LOCAL: {"rope_type": "default", "rope_theta": 10000},
}
RELEASED_MODELS = {
    "Qwen3.5-0.8B": (_make_qwen_config(1024, 3584, 24, (8, 2, 16), True), 0.752e9),
    "Qwen3.5-4B": (_make_qwen_config(2560, 9216, 32, (16, 4, 32), True), 4.21e9),
    "Qwen3.5-9B": (_make_qwen_config(4096, 12288, 32, (16, 4, 32), False), 8.95e9),
    "Qwen3.5-27B": (_make_qwen_config(5120, 17408, 64, (24, 4, 48), False), 26.9e9),
    "LFM2-350M": (_make_lfm2_config(1024, 6656), 0.354e9),
    "LFM2-700M": (_make_lfm2_config(1536, 10240), 0.742e9),
    "LFM2.5-1.2B": (_make_lfm2_config(2048, 12288), 1.17e9),
    "LFM3-1.7B": ({"model_type": "lfm3", "rope_parameters": _RELEASED_LFM3_ROPE}, 1.73e9),
}
"""The fields of released models that differ from transformers' defaults, and the number of
parameters of the text model."""
