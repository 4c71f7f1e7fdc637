"""Adapts the engine's settings to a model with a recurrent state."""

from typing import Any

from omniquant.architecture import Architecture
from omniquant.compiler.serving_memory import (
    GPU_MEMORY_UTILIZATION,
    LOCAL_MODE_BATCH,
    count_recurrent_state_bytes,
)
from omniquant.errors import OmniQuantError
from omniquant.utils.sizes import format_size


def configure_recurrent_engine(
    engine_config: Any, architecture: Architecture, max_batch_size: int, device_bytes: int
) -> None:
    """Modifies ``engine_config`` in place, before the engine starts.

    A recurrent state cannot return to an earlier token, which prefix caching and speculative
    decoding need. Older releases of MLC-LLM do not check that. And the engine would give the KV
    cache all of its memory budget, and allocate the states on top of it.

    Args:
        engine_config: MLC-LLM's ``EngineConfig``, with its ``mode`` set.
        architecture: A model with ``recurrent_layers``.
        max_batch_size: The limit that the library is compiled for.
        device_bytes: The memory capacity of the device.

    Raises:
        OmniQuantError: Speculative decoding is enabled, or the states exceed the memory budget.
    """
    if engine_config.speculative_mode != "disable":
        raise OmniQuantError(
            f"Speculative decoding cannot roll back the state of {architecture.model_type} models; "
            "set speculative_mode to disable."
        )
    engine_config.prefix_cache_mode = "disable"
    engine_config.prefix_cache_max_num_recycling_seqs = 0
    mode_limit = {"interactive": 1, "local": LOCAL_MODE_BATCH}.get(
        engine_config.mode, max_batch_size
    )
    sequence_count = engine_config.max_num_sequence or min(mode_limit, max_batch_size)
    state_bytes = sequence_count * count_recurrent_state_bytes(architecture)
    utilization = engine_config.gpu_memory_utilization or GPU_MEMORY_UTILIZATION
    if state_bytes >= utilization * device_bytes:
        raise OmniQuantError(
            f"The recurrent states of {sequence_count} requests take {format_size(state_bytes)}, "
            f"and the device has {format_size(device_bytes)}; lower max_num_sequence."
        )
    engine_config.gpu_memory_utilization = utilization - state_bytes / device_bytes
