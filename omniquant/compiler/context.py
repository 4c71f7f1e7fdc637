"""The parts of attention that depend on the context length: RoPE factors and sliding windows.

Imports no TVM, so that engines can use it without the compiler.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from omniquant.architecture import Architecture


def get_uniform_window(architecture: Architecture) -> int | None:
    """Returns the sliding window in tokens if every block has it, as in Mistral; otherwise None."""
    is_uniform = len(architecture.local_layers) == architecture.num_layers
    return architecture.local_window if is_uniform and not architecture.is_window_chunked else None


def specialize_for_mlc_cache(architecture: Architecture, sizes: Mapping[str, Any]) -> Architecture:
    """Returns what a library of MLC-LLM computes for ``architecture``.

    MLC-LLM cannot compute a sequence's cache again, so the library has the one set of LongRoPE
    factors that suits its whole context. A uniform or chunked window is omitted if the context
    fits in it, so that TVM's and FlashInfer's kernels apply, or if the user has asked for attention
    sinks.

    Args:
        architecture: The model.
        sizes: The model config or the library's metadata, with MLC-LLM's names for the cache sizes.
    """
    context_length = sizes.get("context_window_size", -1)
    context_length = context_length if context_length > 0 else sys.maxsize
    has_sinks = sizes.get("sliding_window_size", -1) > 0 and sizes["attention_sink_size"] > 0
    is_chunked = architecture.is_window_chunked
    window = architecture.local_window if is_chunked else get_uniform_window(architecture)
    if window and (context_length <= window or has_sinks):
        architecture = replace(architecture, local_window=None)
    return select_rope_factors(architecture, context_length)


def select_rope_factors(architecture: Architecture, sequence_length: int) -> Architecture:
    """Returns ``architecture`` with the LongRoPE factors for ``sequence_length`` tokens only.

    As in transformers, a sequence longer than ``short_rope_length`` has the long factors at all of
    its positions. A model without LongRoPE is returned unchanged.
    """
    if (short_length := architecture.short_rope_length) is None:
        return architecture
    scaling = dict(architecture.rope_scaling or {})
    long_divisors = scaling.pop("long_divisors")
    if sequence_length > short_length:
        scaling["divisors"] = long_divisors
        del scaling["positions"]
    return replace(architecture, rope_scaling=scaling)


def get_position_scale(architecture: Architecture) -> float:
    """Returns the factor by which linear RoPE scaling multiplies positions; 1 without it."""
    scaling = architecture.rope_scaling or {}
    return 1 / scaling["factor"] if scaling.get("rope_type") == "linear" else 1.0


def compute_rope_frequencies(architecture: Architecture, is_local: bool = False) -> np.ndarray:
    """Returns RoPE's angles per position, float32 [rotary_pair_count], in radians.

    ``is_local`` selects those of a sliding-window layer. Llama 3 scaling is not applied.
    """
    pair_count = architecture.rotary_pair_count
    exponents = -np.arange(pair_count) / pair_count
    if is_local and architecture.local_rope_theta:
        frequencies = architecture.local_rope_theta**exponents
    else:
        frequencies = architecture.rope_theta**exponents * get_position_scale(architecture)
        frequencies = frequencies / (architecture.rope_scaling or {}).get("divisors", 1)
    return frequencies.astype(np.float32)
