"""Tiny models of the families in ``omniquant/families/classic.py``."""

_SIZES = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 256}
_GPT = _SIZES | {"n_inner": 96}
_LLAMA = _SIZES | {"intermediate_size": 96}
_GQA = _LLAMA | {"hidden_size": 128, "num_attention_heads": 4}
_TIED = {"tie_word_embeddings": True}

MODELS = {
    "gpt2": ("gpt2", _SIZES | _TIED | {"vocab_size": 331}),
    "gpt2-relu-layer-scale": (
        "gpt2",
        _GPT | {"activation_function": "relu", "scale_attn_by_inverse_layer_idx": True},
    ),
    "gpt-bigcode": ("gpt_bigcode", _GPT | _TIED | {"num_key_value_heads": 1}),
    "gpt-bigcode-multi-head": ("gpt_bigcode", _GPT | {"multi_query": False}),
    "gpt-neox": ("gpt_neox", _LLAMA),
    "gpt-neox-sequential": (
        "gpt_neox",
        _LLAMA | {"use_parallel_residual": False, "rotary_pct": 1.0, "rotary_emb_base": 500},
    ),
    "gptj": ("gptj", _GPT | {"rotary_dim": 8}),
    "phi": ("phi", _LLAMA),
    "stablelm": ("stablelm", _LLAMA | {"use_qkv_bias": True}),
    "stablelm-parallel-norms": (
        "stablelm",
        _GQA | {"use_parallel_residual": True, "qk_layernorm": True},
    ),
    "starcoder2": ("starcoder2", _GQA | _TIED | {"sliding_window": 128}),
    "cohere": ("cohere", _GQA | _TIED | {"logit_scale": 0.5}),
    "cohere-qk-norm": ("cohere", _LLAMA | _TIED | {"logit_scale": 0.75, "use_qk_norm": True}),
    "nemotron": ("nemotron", _LLAMA | {"head_dim": 64, "num_key_value_heads": 1}),
    "olmo": ("olmo", _LLAMA | {"clip_qkv": 1.5}),
}
