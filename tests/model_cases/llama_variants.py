"""Tiny models of the families in ``omniquant/families/llama_variants.py``."""

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
_TIED = {"tie_word_embeddings": True}
_YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 128.0,
    "original_max_position_embeddings": 16,
}
# The query scale changes every 16 tokens, by enough to change the output.
_MINISTRAL3_ROPE = _YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.15}

MODELS = {
    # The first block has a sliding window and no RoPE, so YaRN's magnitude must not apply there.
    "smollm3": (
        "smollm3",
        _TIED
        | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 19}
        | {
            "rope_parameters": _YARN_ROPE | {"factor": 8.0, "original_max_position_embeddings": 256}
        },
    ),
    "ministral3": ("ministral3", {"head_dim": 64, "rope_parameters": _MINISTRAL3_ROPE}),
    "olmo2": ("olmo2", _SIZES),
    "gemma1": ("gemma", _SIZES | {"num_key_value_heads": 1, "hidden_act": "gelu"}),
}
