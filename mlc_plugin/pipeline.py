"""Adds our passes before and after MLC-LLM's Relax pipeline."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from mlc_plugin.batch_decode import (
    BATCH_DECODE_FUNCTION,
    add_batch_dispatch,
    add_batch_graph_function,
)
from mlc_plugin.compile_options import get_kernel_target
from mlc_plugin.model import get_cache_shape
from omniquant.architecture import Architecture
from omniquant.compiler.context import specialize_for_mlc_cache
from omniquant.compiler.mlc_artifacts import LAYOUT_KEY, TARGET_KEY, parse_omniquant_scheme
from tvm_schedules.attention_dispatch import replace_attention
from tvm_schedules.cpu.softmax import replace_softmax_kernels
from tvm_schedules.layout import LAYOUT_VERSION
from tvm_schedules.relax.decode_graph import (
    make_lowering_pass,
    plan_decode_step,
    rewrite_decode_function,
)
from tvm_schedules.relax.fusion import fuse_quantized_matmuls
from tvm_schedules.versions import IRModule, tvm_core

CURRENT_ARCHITECTURE: ContextVar[Architecture] = ContextVar("CURRENT_ARCHITECTURE")
"""The model being compiled. MLC-LLM does not pass the model config to its pipeline."""

# These match only the `dequantize` functions of MLC-LLM's own schemes. Their search would take
# nearly half of a deep model's compile time.
_UNUSED_PASSES = (
    "FuseDequantizeEpilogue",
    "FuseDequantizeTranspose",
    "FuseDequantizeMatmulEwise",
    "FuseDequantizeTake",
)


def build_pipeline(build_upstream_pipeline: Callable[..., Any], **options: Any) -> Any:
    """Returns the pipeline as one pass. For a built-in scheme it is MLC-LLM's, unchanged.

    ``options`` are the arguments of ``build_upstream_pipeline``.
    """
    metadata = options.get("metadata") or {}
    if (scheme := parse_omniquant_scheme(metadata.get("quantization"))) is None:
        return build_upstream_pipeline(**options)
    target, shard_count = get_kernel_target(options["target"]), metadata["tensor_parallel_shards"]
    architecture = specialize_for_mlc_cache(CURRENT_ARCHITECTURE.get(), metadata)
    attention = get_cache_shape(architecture, scheme.dtype, shard_count)
    metadata |= {LAYOUT_KEY: LAYOUT_VERSION, TARGET_KEY: target.kind.name}

    @tvm_core.transform.module_pass(opt_level=0, name="OmniQuantPipeline")
    def run_pipeline(module: IRModule, context: tvm_core.transform.PassContext) -> IRModule:
        step = None
        if attention and not options.get("flashinfer") and _supports_decode_graph(metadata):
            arguments = attention, target, metadata["context_window_size"]
            if metadata["kv_state_kind"] == "hybrid":  # It has no function for one sequence.
                step = plan_decode_step(module[BATCH_DECODE_FUNCTION], *arguments)
            else:
                module, step = rewrite_decode_function(module, *arguments)
        if step:
            module = add_batch_graph_function(module, step, metadata["max_batch_size"])
        module = fuse_quantized_matmuls(module, target)
        with tvm_core.transform.PassContext(
            opt_level=context.opt_level,
            required_pass=list(context.required_pass),
            disabled_pass=[*context.disabled_pass, *_UNUSED_PASSES],
            config=dict(context.config),
        ):
            module = build_upstream_pipeline(**options)(module)
        if attention:
            module, chunk_size = make_lowering_pass(step)(module), metadata["prefill_chunk_size"]
            module = replace_attention(module, attention, target, step, chunk_size)
        if step:
            module = add_batch_dispatch(module, metadata["max_batch_size"])
        if target.kind.name == "llvm":
            module = replace_softmax_kernels(module, metadata.get("active_vocab_size"))
        return module

    return run_pipeline


def _supports_decode_graph(metadata: Mapping[str, Any]) -> bool:
    """Returns whether one KV cache holds all layers, and neither evicts nor transfers tokens."""
    return bool(
        metadata["sliding_window_size"] == -1
        and metadata["pipeline_parallel_stages"] == 1
        and not metadata["disaggregation"]
    )
