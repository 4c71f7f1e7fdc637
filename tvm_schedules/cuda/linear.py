"""The fused linear operation on CUDA. Its host code selects a kernel variant by token count.

=========  ===========================================================================
Tokens     Kernels
=========  ===========================================================================
1          ``launch_gemv``, or ``launch_float_one_token`` for 16-bit weights
up to 16   ``launch_batch`` with 8 or 16 tokens per block
up to 64   ``launch_permute``, then ``launch_batch`` with 32 tokens per block
more       ``launch_permute``, then ``launch_prefill``
=========  ===========================================================================

Experts use ``launch_batch`` up to an average of 16 tokens per expert, and then ``launch_prefill``.
With a LayerNorm or permuted columns, ``launch_permute`` precedes every ``launch_batch``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tvm_schedules.cuda.config import (
    BATCH_TOKENS,
    MAX_BATCH_TOKENS,
    MAX_DIRECT_TOKENS,
    MAX_PREFILL_TOKENS,
    GemvConfig,
    KernelConfig,
    reads_input_directly,
    supports_float_one_token_kernel,
)
from tvm_schedules.cuda.config_store import get_kernel_config
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.gemv import launch_gemv
from tvm_schedules.cuda.gpu import get_sm_version
from tvm_schedules.cuda.prefill import launch_prefill
from tvm_schedules.cuda.prologue import get_b_tile_offset, launch_permute
from tvm_schedules.cuda.split_k import launch_batch, launch_float_one_token
from tvm_schedules.cuda.tiling import TILE_TOKENS
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.linear import ROUTING_HEADER_SIZE, LinearOp, Signature
from tvm_schedules.tir.builder import Expr, emit_if_else, mark_thread_invariant
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import Target

_Variant = tuple[int, Callable[[], None]]
"""The largest token count of a kernel variant, and the function that emits its launches."""


def is_target_supported(target: Target) -> bool:
    """Returns whether ``target`` has ``mma.m16n8k16`` and ``cp.async``: CUDA sm_80 or later."""
    return target.kind.name == "cuda" and get_sm_version(target) >= 80


def get_workspace_signature(op: LinearOp, token_count: Expr, one_token: bool) -> Signature:
    """Returns the shape and dtype of the workspace for the permuted activations.

    The result is empty if ``one_token`` is set and every configuration takes one launch. For a
    mixture of experts, the workspace has a row for each row of the routing metadata.
    """
    if one_token and (
        supports_float_one_token_kernel(op) or reads_input_directly(op, BATCH_TOKENS[0])
    ):
        return {}
    if op.routing:
        row_count, row_size = op.routing.get_metadata_shape(token_count)
        token_tile_count = ceil_div(row_size - ROUTING_HEADER_SIZE, TILE_TOKENS)
        word_count = get_b_tile_offset(op.matrix, token_tile_count, 0)
        return {"permuted_x": ((row_count, word_count), "uint32")}
    block_count = ceil_div(token_count, MAX_PREFILL_TOKENS)
    token_tile_count = block_count * (MAX_PREFILL_TOKENS // TILE_TOKENS)
    return {"permuted_x": ((get_b_tile_offset(op.matrix, token_tile_count, 0),), "uint32")}


def get_dependent_launch(op: LinearOp, target: Target) -> DependentLaunch:
    """Returns how ``op`` is launched. An expert's weights are unknown before the router has run."""
    return DependentLaunch(op.routing is None and DependentLaunch.for_target(target).is_enabled)


def emit_linear(operands: Operands, target: Target, config: KernelConfig | None) -> None:
    """Emits the kernels of ``operands.op`` and the host code that selects among them.

    If ``config`` is None, the tuned or default configuration for ``target`` is used.

    Raises:
        ValueError: A weight array has 2^31 elements or more.
    """
    op = operands.op
    element_count = max(math.prod(shape) for shape, _ in op.packed_format.arrays.values())
    if element_count >= 2**31:
        raise ValueError(
            f"{op.name} has an array of {element_count} elements, too large for 32-bit indices; "
            "shard it with tensor parallelism."
        )
    config = config or get_kernel_config(op, get_sm_version(target))
    launch = get_dependent_launch(op, target)

    def launch_for_each_expert(launch_kernel: Callable[..., None], *arguments: object) -> None:
        with operands.iterate_experts("blockIdx.z") as expert_operands:
            launch_kernel(expert_operands, *arguments, launch)

    def emit_one_token() -> None:
        if isinstance(config.one_token, GemvConfig):
            launch_for_each_expert(launch_gemv, config.one_token)
        elif supports_float_one_token_kernel(op):
            launch_for_each_expert(launch_float_one_token, config.one_token)
        else:
            emit_batch(BATCH_TOKENS[0])

    def emit_batch(block_tokens: int) -> None:
        if not reads_input_directly(op, block_tokens):
            launch_for_each_expert(launch_permute, block_tokens)
        launch_for_each_expert(launch_batch, config.batch, block_tokens)

    def emit_prefill() -> None:
        prefill = config.prefill
        if op.routing:
            prefill = replace(prefill, tokens=min(prefill.tokens, operands.max_token_count))
        launch_for_each_expert(launch_permute, prefill.tokens)
        launch_for_each_expert(launch_prefill, prefill)

    variants: list[_Variant] = [(1, emit_one_token)]
    if op.routing is None:
        max_token_counts = (*BATCH_TOKENS[:-1], MAX_BATCH_TOKENS)
        variants += [
            (max_tokens, partial(emit_batch, block_tokens))
            for max_tokens, block_tokens in zip(max_token_counts, BATCH_TOKENS, strict=True)
        ]
    elif operands.max_token_count > 1:
        max_tokens = MAX_DIRECT_TOKENS * op.routing.expert_count // op.routing.top_k
        variants = [(max_tokens, partial(emit_batch, MAX_DIRECT_TOKENS))]
    _emit_dispatch(operands.token_count, variants, emit_prefill)


def _emit_dispatch(
    token_count: Expr, variants: Sequence[_Variant], emit_default: Callable[[], None]
) -> None:
    """Emits an if-else chain that runs the first variant that accepts ``token_count``."""
    if not variants:
        emit_default()
        return
    (max_tokens, emit_variant), *remaining = variants
    condition = token_count <= max_tokens
    if not isinstance(condition, bool):
        condition = mark_thread_invariant(condition)
    emit_if_else(
        condition, emit_variant, lambda: _emit_dispatch(token_count, remaining, emit_default)
    )
