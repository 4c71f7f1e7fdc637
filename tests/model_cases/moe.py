"""Tiny models of the families in ``omniquant/families/moe.py``."""

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_QWEN = _SIZES | {
    "num_key_value_heads": 1,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_DEEPSEEK = _SIZES | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}
_YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
# As in Scout, the two frequency factors are equal.
_SCOUT_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 64,
}
_LLAMA4 = _SIZES | {
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "num_local_experts": 4,
    "attention_chunk_size": 20,
    "floor_scale": 12,
    "attn_scale": 0.5,
    "rope_parameters": _SCOUT_ROPE,
}

MODELS = {
    "qwen2-moe": ("qwen2_moe", _QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "deepseek-v2": (
        "deepseek_v2",
        _DEEPSEEK
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | {"n_group": 4, "topk_group": 2},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": 32, "n_group": 2, "topk_group": 1, "rope_parameters": _YARN_ROPE},
    ),
    "llama4": (
        "llama4_text",
        _LLAMA4 | {"num_hidden_layers": 3, "moe_layers": [0, 2], "no_rope_layers": [1, 0, 1]},
    ),
    "llama4-top2": (
        "llama4_text",
        _LLAMA4 | {"num_experts_per_tok": 2, "tie_word_embeddings": True},
    ),
}


def _make_config(model_type, hidden_size, layer_count, head_count, vocab_size, **fields):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    sizes = dict(zip(names, (hidden_size, layer_count, head_count, vocab_size), strict=True))
    return {"model_type": model_type, "num_key_value_heads": head_count} | sizes | fields


def _make_deepseek_config(*sizes, mscale, **fields):
    rope = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    return _make_config(*sizes, max_position_embeddings=163840, rope_scaling=rope, **fields)


def _make_llama4_config(**fields):
    return {"model_type": "llama4", "text_config": {"model_type": "llama4_text"} | fields}


# The sizes of released models. Omitted fields have transformers' defaults.
RELEASED_CONFIGS = {
    "Qwen1.5-MoE-A2.7B": {"model_type": "qwen2_moe", "sliding_window": 32768},
    "Qwen2-57B-A14B": _make_config("qwen2_moe", 3584, 28, 28, 151936, num_key_value_heads=4)
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 2560}
    | {"shared_expert_intermediate_size": 20480},
    "DeepSeek-V2-Lite": _make_deepseek_config("deepseek_v2", 2048, 27, 16, 102400, mscale=0.707)
    | {"intermediate_size": 10944, "first_k_dense_replace": 1, "q_lora_rank": None}
    | {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "DeepSeek-V2": _make_deepseek_config("deepseek_v2", 5120, 60, 128, 102400, mscale=0.707)
    | {"intermediate_size": 12288, "first_k_dense_replace": 1, "routed_scaling_factor": 16.0}
    | {"n_routed_experts": 160, "num_experts_per_tok": 6, "moe_intermediate_size": 1536}
    | {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3},
    "DeepSeek-V3": _make_deepseek_config("deepseek_v3", 7168, 61, 128, 129280, mscale=1.0)
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1},
    "Llama-4-Scout": _make_llama4_config(
        max_position_embeddings=10485760,
        no_rope_layers=[],
        rope_scaling=_SCOUT_ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
    ),
    "Llama-4-Maverick": _make_llama4_config(
        max_position_embeddings=1048576,
        num_local_experts=128,
        interleave_moe_layer_step=2,
        use_qk_norm=False,
    ),
    "MobileLLM-R1-950M": _make_config("llama4_text", 1536, 22, 24, 128256, num_key_value_heads=6)
    | {"head_dim": 64, "intermediate_size_mlp": 6144, "tie_word_embeddings": True}
    | {"moe_layers": [], "interleave_moe_layer_step": 0, "no_rope_layers": [1] * 22}
    | {"num_local_experts": 0, "num_experts_per_tok": 0},
}
