"""Lists the linear kernels of a decoder, and compiles them individually."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from omniquant.architecture import Architecture
from omniquant.benchmark.kernel_check import OutputSpecs
from omniquant.checkpoint.served_size import list_fused_matrices
from omniquant.runtime.build import LOWERING_OPTIONS
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import MIN_GROUP_SIZE, MixedScheme, Scheme
from omniquant.utils.toolchain import use_cuda_toolkit
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.relax.patterns import find_linear_ops
from tvm_schedules.versions import tirx, tvm_core


def get_decoder_ops(architecture: Architecture, scheme: Scheme | None) -> dict[str, LinearOp]:
    """Returns a block's four matmuls and the LM head, fused as in the compiled decoder.

    The keys are "qkv", "output", "gate_up", "down" and "head". For a mixture of experts, the MLP
    matmuls are those of one expert, because all experts share a kernel config.
    """
    decoder = Decoder(replace(architecture, num_layers=1, num_experts=0), scheme)
    module, _ = decoder.export_tvm({"decode": decoder.get_export_spec()["decode"]})
    roles = ("qkv", "output", "gate_up", "down", "head")
    return dict(zip(roles, find_linear_ops(module["decode"]), strict=True))


def list_decoder_ops(architecture: Architecture, scheme: Scheme | None) -> list[LinearOp]:
    """Returns the distinct results of ``get_decoder_ops`` over all blocks, for any scheme."""
    if not isinstance(scheme, MixedScheme):
        return list(get_decoder_ops(architecture, scheme).values())
    # The fusion of a matmul does not depend on its format, so one trace serves all blocks.
    uniform_scheme = Scheme(4, MIN_GROUP_SIZE, scheme.fp_vocab_matrices, scheme.dtype)
    *block_ops, head_op = get_decoder_ops(architecture, uniform_scheme).values()
    matrices = list_fused_matrices(architecture)
    head_name = architecture.family.embedding if architecture.tied else architecture.family.lm_head
    block_matrices = [matrix for matrix in matrices if matrix.block_index is not None]
    pairs = [
        *zip(block_ops * architecture.num_layers, block_matrices, strict=True),
        *((head_op, matrix) for matrix in matrices if head_name in matrix.module_names),
    ]
    ops = []
    for op, matrix in pairs:
        if layer_format := matrix.get_format(scheme):
            bits, group_size = layer_format.bits, layer_format.group_size
            op = replace(op, matrix=replace(op.matrix, bits=bits, group_size=group_size))
            if layer_format.is_permuted:
                op = replace(op, matrix=replace(op.matrix, permutation_count=1))
        ops.append(op)
    return list(dict.fromkeys(ops))


def compile_kernel(kernel: LinearKernel) -> Any:
    """Returns a TVM module whose function "main" is ``kernel``."""
    with use_cuda_toolkit(), tvm_core.transform.PassContext(config=LOWERING_OPTIONS):
        return tirx.build(kernel.build_function().with_attr("global_symbol", "main"), kernel.target)


def get_output_specs(op: LinearOp, target: Any, token_counts: Iterable[int]) -> OutputSpecs:
    """Returns the arrays that the kernel for ``op`` and ``target`` writes at each token count."""
    kernel = LinearKernel(op, target)
    return {count: list(kernel.get_output_signature([count]).values()) for count in token_counts}
