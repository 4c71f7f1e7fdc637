"""Selects the kernels of the KV cache for a target."""

from tvm_schedules.cpu.kv_cache import replace_kv_cache_kernels
from tvm_schedules.cuda.attention import replace_cuda_attention_kernels
from tvm_schedules.cuda.decode_step import DecodeStep
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.portable.attention import SLIDING_PREFILL_KERNEL, build_attention_kernels
from tvm_schedules.tir.builder import replace_kernels
from tvm_schedules.versions import IRModule, Target


def replace_attention(
    module: IRModule,
    shape: AttentionShape,
    target: Target,
    step: DecodeStep | None = None,
    prefill_chunk_size: int | None = None,
) -> IRModule:
    """Returns ``module`` with TVM's KV cache kernels replaced where ``target`` has better ones.

    ``step`` is the result of ``rewrite_decode_function``, if that was applied to ``module``.
    ``prefill_chunk_size`` is the largest token count of one call, if the cache has such a limit.
    """
    if target.kind.name == "llvm":
        return replace_kv_cache_kernels(module, shape)
    if not shape.supports_builtin_kernels:
        names = {variable.name_hint for variable in module.get_global_vars()}
        kernels = build_attention_kernels(
            shape, prefill_chunk_size, SLIDING_PREFILL_KERNEL in names
        )
        module = replace_kernels(module, kernels)
    if target.kind.name == "cuda":
        module = replace_cuda_attention_kernels(module, shape, target, step)
    return module
