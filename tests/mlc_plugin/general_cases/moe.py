"""The families of ``mlc_plugin/corrections/moe.py``."""

from tests.mlc_plugin.general_cases import Case

_BIASES = {"attention_bias": True, "mlp_bias": True}

CASES = {
    "qwen2-moe": Case(),
    "llama4-top2": Case("w3g32"),
    # It also runs on CPUs. This covers chunks and the query scale in the decode graph.
    "llama4": Case(is_gpu_only=True, config_overrides={"attention_bias": True}),
    "deepseek-v2": Case("w3g32", is_gpu_only=True, config_overrides=_BIASES),
    # The norms of the latents keep their own epsilon.
    "deepseek-v3": Case(is_gpu_only=True, config_overrides={"rms_norm_eps": 0.3}),
}
