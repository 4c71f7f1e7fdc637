"""Tiny models in the two layouts of Gemma 4."""

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 19,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
}
# As in E2B and E4B.
_SMALL = _COMMON | {
    "num_hidden_layers": 4,
    "layer_types": [_LOCAL, _GLOBAL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
}
# As in 31B.
_LARGE = _COMMON | {
    "layer_types": [_LOCAL, _GLOBAL],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
# As in 26B-A4B.
_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

MODELS = {
    "gemma4-small": ("gemma4_text", _SMALL),
    "gemma4-moe": ("gemma4_text", _LARGE | _EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("gemma4_unified_text", _LARGE),
}
