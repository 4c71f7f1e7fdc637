"""Decides which third-party loaders accept a checkpoint, for the commands in its model card."""

from typing import Literal

from omniquant.architecture import Architecture
from omniquant.checkpoint.layout import get_layer_formats, get_vocab_formats
from omniquant.scheme import LayerFormat, Scheme

TransformersSupport = Literal["direct", "dequantize", "none"]
"""``dequantize`` needs ``CompressedTensorsConfig(dequantize=True)``."""

VllmSupport = Literal["any", "humming", "none"]
"""``any`` includes SGLang. ``humming`` is vLLM 0.31 or later, on CUDA with the Humming kernels."""

_WORD_BITS = 32
_LOADABLE_MOE_TYPES = (
    *("mixtral", "qwen2_moe", "qwen3_moe"),
    *("deepseek_v2", "deepseek_v3", "llama4_text"),
)


def get_transformers_support(architecture: Architecture, scheme: Scheme) -> TransformersSupport:
    """Returns how ``from_pretrained`` loads the checkpoint and computes the calibrated function."""
    if scheme.activations:  # The weights load, but the activations would not be quantized.
        return "none"
    if scheme.has_permutations:  # compressed-tensors 0.21 rejects weight_g_idx.
        return "none"
    if architecture.model_type in _LOADABLE_MOE_TYPES:
        is_supported = scheme.symmetric and _has_uniform_experts(architecture, scheme)
        return "direct" if is_supported else "none"
    if architecture.model_type == "falcon":
        formats = {*get_layer_formats(architecture, scheme).values()}
        if head_format := _get_packed_head_format(architecture, scheme):
            formats.add(head_format)
        return "dequantize" if len(formats) == 1 else "none"
    is_supported = architecture.family.transformers_loads_checkpoint
    return "direct" if is_supported and not architecture.num_experts else "none"


def get_vllm_support(architecture: Architecture, scheme: Scheme) -> VllmSupport:
    """Returns which releases of vLLM have kernels for the checkpoint, according to their source."""
    head_format = _get_packed_head_format(architecture, scheme)
    if (
        scheme.simulated
        or scheme.has_permutations
        or not architecture.family.is_deployable
        or not _has_uniform_experts(architecture, scheme)
        or (head_format and architecture.vocab_size * head_format.bits % _WORD_BITS)
    ):
        return "none"
    bit_widths = {layer.bits for layer in get_layer_formats(architecture, scheme).values()}
    return "any" if bit_widths == {4} and head_format is None else "humming"


def _get_packed_head_format(architecture: Architecture, scheme: Scheme) -> LayerFormat | None:
    """A tied head is the embedding, which is stored dequantized."""
    return get_vocab_formats(architecture, scheme).get(architecture.family.lm_head)


def _has_uniform_experts(architecture: Architecture, scheme: Scheme) -> bool:
    """Returns whether all layers of all experts have one format. True without experts."""
    formats = get_layer_formats(architecture, scheme)
    return len({formats[name] for name in formats if ".experts." in name}) <= 1
