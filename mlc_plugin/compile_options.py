"""Restricts MLC-LLM's compile options to those that give a correct, fast library for our schemes.

The default, ``--opt O2``, enables FlashInfer and CUDA graphs. MLC-LLM then builds two KV caches,
TVM's and FlashInfer's, and its engine uses FlashInfer's unless the cache is rolling. That splits a
decode step into one CUDA graph for each layer, so FlashInfer is used only if ``--opt`` names it.

* RoPE does not restrict FlashInfer: in both caches a TIR kernel applies it before attention.
* The dtype does not: FlashInfer supports float16 and bfloat16.
* The GQA group size does not: FlashInfer's decode kernel supports 1 to 3, and from 4 on TVM
  decodes with the prefill kernel, which supports any.
* The head size, sliding-window layers and soft-capping do, and MLC-LLM checks none of them.
  A window in every layer only limits the context.
"""

import dataclasses
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from omniquant.architecture import Architecture
from omniquant.compiler.context import get_uniform_window
from omniquant.errors import OmniQuantError
from omniquant.families.general import complete_config
from omniquant.utils.progress import logger
from tvm_schedules.cuda.gpu import get_sm_version
from tvm_schedules.versions import Target

OPT_ARGUMENT: ContextVar[str | None] = ContextVar("OPT_ARGUMENT", default=None)
"""The text of ``--opt``. The parsed flags do not show which values were given explicitly."""

TREE_DRAFTS_VARIABLE = "OMNIQUANT_TREE_DRAFTS"
"""The environment variable that tells a library that ``batch_decode`` may receive token trees."""

_FLASHINFER_HEAD_DIMS = (64, 128, 256)
_FLASHINFER_LATENT_SIZES = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_MIN_TENSOR_CORE_ARCHITECTURE = 80


def _get_flashinfer_limitation(architecture: Architecture) -> str | None:
    """Returns the property of the model that FlashInfer would compute wrongly, if any."""
    if architecture.kv_latent_dim:
        config = complete_config(architecture.source_config or {})
        for name, size in _FLASHINFER_LATENT_SIZES.items():
            if config[name] != size:
                return f"{name} {config[name]} (only {size})"
        return None
    if architecture.score_limit is not None:
        return f"attention scores soft-capped at {architecture.score_limit}"
    if architecture.local_window and not get_uniform_window(architecture):
        return f"layers with a sliding window of {architecture.local_window} tokens"
    if architecture.head_dim not in _FLASHINFER_HEAD_DIMS:
        return f"head_dim {architecture.head_dim} (only 64, 128 and 256)"
    return None


def restrict_optimization_flags(
    flags: Any, opt_argument: str | None, architecture: Architecture, is_cuda: bool
) -> Any:
    """Returns a copy of ``flags``, with FlashInfer disabled unless ``opt_argument`` names it.

    Latent attention keeps FlashInfer. It has no single graph to lose, and TVM's kernel for it reads
    a whole sequence with a few thread blocks.

    It is always a copy, because MLC-LLM updates the flags in place and shares its presets.

    Args:
        flags: MLC-LLM's ``OptimizationFlags``.
        opt_argument: The text that ``flags`` was parsed from, if the user gave one.
        architecture: The model to compile.
        is_cuda: Whether the target is CUDA. MLC-LLM ignores the flag on other targets.

    Raises:
        OmniQuantError: ``opt_argument`` has ``flashinfer=1``, and the result would be wrong.
    """
    is_requested = "flashinfer=1" in (opt_argument or "").split(";")
    is_default = architecture.kv_latent_dim and not _get_flashinfer_limitation(architecture)
    without_flashinfer = dataclasses.replace(flags, flashinfer=False)
    if not (is_cuda and flags.flashinfer and (is_requested or is_default)):
        return without_flashinfer
    if limitation := _get_flashinfer_limitation(architecture):
        raise OmniQuantError(
            f"--opt has flashinfer=1, but FlashInfer does not support {limitation}; omit "
            f"--opt, or pass --opt '{without_flashinfer}'."
        )
    return dataclasses.replace(flags)


def limit_context_for_flashinfer(
    overrides: Any, config: Mapping[str, Any], architecture: Architecture
) -> Any:
    """Returns ``overrides`` with a context that fits in a uniform window, which FlashInfer lacks.

    Args:
        overrides: MLC-LLM's ``ModelConfigOverride``.
        config: The chat config, or the model's own.
        architecture: The model to compile.
    """
    window = get_uniform_window(architecture)
    context_length = overrides.context_window_size or config.get("context_window_size", -1)
    is_rolling = (overrides.sliding_window_size or config.get("sliding_window_size", -1)) > 0
    if window is None or is_rolling or 0 < context_length <= window:
        return overrides
    logger.warning(
        f"With flashinfer=1, the context is limited to the sliding window of {window} tokens."
    )
    return dataclasses.replace(overrides, context_window_size=window)


def get_kernel_target(target: Target) -> Target:
    """Returns ``target``, with the oldest architecture in ``MLC_MULTI_ARCH`` if that is older.

    MLC-LLM generates one CUDA source and compiles it for each architecture, so the source must have
    no instruction that one of them lacks.
    """
    # An engine with a compiled library imports this module, and does not need this one.
    from mlc_llm.support.auto_target import detect_cuda_arch_list

    if target.kind.name != "cuda":
        return target
    oldest = min(detect_cuda_arch_list(target))
    if oldest >= get_sm_version(target):
        return target
    return Target(dict(target.export()) | {"arch": f"sm_{oldest}"})


def check_cuda_architectures(target: Target) -> None:
    """Checks that every architecture in ``MLC_MULTI_ARCH`` can run the kernels for ``target``.

    MLC-LLM generates one CUDA source, for ``target``, and compiles it for each architecture.
    """
    # An engine with a compiled library imports this module, and needs neither of these.
    from mlc_llm.support.auto_target import detect_cuda_arch_list

    from tvm_schedules.cuda import linear as cuda_linear

    if not cuda_linear.is_target_supported(target):
        return
    oldest = min(detect_cuda_arch_list(target))
    if oldest < _MIN_TENSOR_CORE_ARCHITECTURE:
        raise OmniQuantError(
            f"MLC_MULTI_ARCH includes sm_{oldest}, but the kernels for {target.attrs['arch']} "
            f"require sm_{_MIN_TENSOR_CORE_ARCHITECTURE} or later; remove {oldest}, or compile the "
            "slower portable kernels with --device nvidia/nvidia-t4."
        )
