"""The families of ``mlc_plugin/corrections/classic.py``."""

from tests.mlc_plugin.general_cases import Case

_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}

CASES = {
    "gpt2": Case("w4g128"),
    # These two cover the decode graph with learned positions and with partial RoPE.
    "gpt-bigcode": Case("w3g32_h16", is_gpu_only=True),
    "gpt-neox": Case("w3g64", is_gpu_only=True, config_overrides={"attention_bias": False}),
    "gptj": Case(),
    "phi": Case("w4g32_bf16"),
    "stablelm-parallel-norms": Case(config_overrides={"use_qkv_bias": True}),
    "starcoder2": Case(config_overrides={"tie_word_embeddings": False, "sliding_window": 19}),
    "cohere-qk-norm": Case(config_overrides={"attention_bias": True}),
    "nemotron": Case("w2g32"),
    "olmo": Case(config_overrides={"rope_parameters": _LINEAR_ROPE}),
}
