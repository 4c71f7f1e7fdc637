"""The architectures that ``--shape`` selects, for benchmarks with random weights."""

from dataclasses import replace

from omniquant.architecture import Architecture
from omniquant.errors import OmniQuantError

# hidden_size, intermediate_size, num_layers, num_heads, num_kv_heads, head_dim, vocab_size and
# max_positions.
MODEL_PRESETS = {
    "smollm2-135m": Architecture(576, 1536, 30, 9, 3, 64, 49152, 8192, tied=True),
    "qwen2.5-0.5b": Architecture(896, 4864, 24, 14, 2, 64, 151936, 32768, tied=True, qkv_bias=True),
    "qwen3-0.6b": Architecture(1024, 3072, 28, 16, 8, 128, 151936, 40960, tied=True, qk_norm=True),
    "tinyllama-1.1b": Architecture(2048, 5632, 22, 32, 4, 64, 32000, 2048),
    "llama-3.2-1b": Architecture(2048, 8192, 16, 32, 8, 64, 128256, 131072, tied=True),
    "llama-7b": Architecture(4096, 11008, 32, 32, 32, 128, 32000, 2048),
    "mistral-7b": Architecture(4096, 14336, 32, 32, 8, 128, 32000, 32768),
    "llama-3-8b": Architecture(4096, 14336, 32, 32, 8, 128, 128256, 8192),
    "llama-13b": Architecture(5120, 13824, 40, 40, 40, 128, 32000, 2048),
    "llama-30b": Architecture(6656, 17920, 60, 52, 52, 128, 32000, 2048),
    "llama-65b": Architecture(8192, 22016, 80, 64, 64, 128, 32000, 2048),
    "llama-3-70b": Architecture(8192, 28672, 80, 64, 8, 128, 128256, 8192),
}


def get_preset(name: str, context_length: int) -> Architecture:
    """Returns the architecture ``name``, with ``max_positions`` of at least ``context_length``.

    The limit can be raised because random weights have no trained context length.
    """
    if name.lower() not in MODEL_PRESETS:
        raise OmniQuantError(f"Unknown shape {name!r}; use one of {', '.join(MODEL_PRESETS)}.")
    architecture = MODEL_PRESETS[name.lower()]
    return replace(architecture, max_positions=max(architecture.max_positions, context_length))
