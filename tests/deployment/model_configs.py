"""Configs with the sizes of published models."""

import json


def _make_config(model_type, hidden, intermediate, layers, heads, kv_heads, vocab, **fields):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": vocab,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
    } | fields


_GEMMA2_FIELDS = {"head_dim": 256, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MIXTRAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
MODEL_CONFIGS = {
    "llama-8b": _make_config("llama", 4096, 14336, 32, 32, 8, 128256),
    "qwen3-8b": _make_config("qwen3", 4096, 12288, 36, 32, 8, 151936),
    "gemma2-9b": _make_config("gemma2", 3584, 14336, 42, 16, 8, 256000, **_GEMMA2_FIELDS),
    "mixtral": _make_config("mixtral", 4096, 14336, 32, 32, 8, 32000, **_MIXTRAL_EXPERTS),
    "qwen3-30b": _make_config("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, **_QWEN3_EXPERTS),
    "starcoder2-7b": _make_config("starcoder2", 4608, 18432, 32, 36, 4, 49152),
}


def save_config(directory, name, **overrides):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(MODEL_CONFIGS[name] | overrides))
    return directory
