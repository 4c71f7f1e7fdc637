"""The families of ``omniquant/families/llama_variants.py``, and Mistral's and Qwen's windows."""

from tests.mlc_plugin.general_cases import Case

_WINDOW = {"sliding_window": 19}

CASES = {
    "smollm3": Case(),
    "ministral3": Case("w3g64"),
    "olmo2": Case(),
    "gemma1": Case("w4g32_bf16"),
    "mistral-wide-heads-96": Case(config_overrides=_WINDOW),
    "qwen2-bias-160": Case(
        config_overrides=_WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
    ),
}
