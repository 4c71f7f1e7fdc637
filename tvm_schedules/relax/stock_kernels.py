"""Skips the construction of TVM's KV cache kernels that a cache for one sequence never calls.

``TIRPagedKVCache`` parses about 15 kernels from TVMScript and has no option to omit any. The unused
ones would take a third of a small model's compile time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from tvm.relax.frontend.nn.llm import kv_cache

from tvm_schedules.tir.builder import build_prim_func, declare_parameter, emit_kernel_body
from tvm_schedules.versions import PrimFunc, T, Target

# For tree drafts, multi-head latent attention and debugging.
_UNUSED_BUILDERS = (
    "tree_attn",
    "tree_attn_cpu",
    "tree_attn_with_paged_kv_cache",
    "tree_attn_with_paged_kv_cache_cpu",
    "_compact_kv_copy",
    "_compact_kv_copy_cpu",
    "_kv_cache_transpose_append_mla",
    "_kv_cache_debug_get_kv",
)
_SLIDING_WINDOW_ARGUMENT = 4
# The builders whose kernels `replace_kv_cache_kernels` replaces, and the symbols of those kernels.
_CPU_SYMBOLS = {
    "llama_rope_with_position_map": "fused_rope",
    "_kv_cache_transpose_append": "tir_kv_cache_transpose_append",
    "_merge_state_inplace_cpu": "merge_state_inplace_cpu",
    "_attention_prefill_ragged_cpu": "batch_prefill_ragged_kv",
    "_attention_prefill_cpu": "batch_prefill_paged_kv_cpu",
    "_attention_decode_cpu": "batch_decode_paged_kv_cpu",
}
_PAGED_BUILDERS = (
    "_attention_prefill",
    "_attention_prefill_cpu",
    "_attention_decode",
    "_attention_decode_cpu",
)


def _build_placeholder(symbol: str, *_arguments: Any, **_options: Any) -> PrimFunc:
    """Returns a function that fails every call by the cache, because it takes one argument."""

    def emit() -> None:
        declare_parameter("unused", (1,), "int32")  # MLC-LLM's passes need a tensor parameter.
        with emit_kernel_body():
            T.evaluate(0)

    return build_prim_func(emit).with_attr({"global_symbol": symbol, "tirx.is_host_func": True})


@contextmanager
def skip_unused_cache_kernels(target: Target) -> Iterator[None]:
    """Makes ``TIRPagedKVCache`` build placeholders for the kernels that one sequence does not need.

    The cache must not evict tokens. For the CPU, the module must then go through
    ``replace_kv_cache_kernels``.
    """
    build_unused = partial(_build_placeholder, "omniquant_unused_kernel")
    builders: dict[str, Any] = dict.fromkeys(_UNUSED_BUILDERS, build_unused)
    if target.kind.name == "llvm":
        builders |= {name: partial(_build_placeholder, s) for name, s in _CPU_SYMBOLS.items()}

    def build_unless_sliding(
        build: Callable[..., PrimFunc], *arguments: Any, **options: Any
    ) -> PrimFunc:
        return (
            build_unused() if arguments[_SLIDING_WINDOW_ARGUMENT] else build(*arguments, **options)
        )

    for name in _PAGED_BUILDERS:
        builders[name] = partial(build_unless_sliding, builders.get(name, getattr(kv_cache, name)))
    with patch.multiple(kv_cache, **builders):
        yield
