"""Linear ops that together cover every edge case of the layout and every fused operator."""

from typing import Any

import numpy as np

from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import MatrixFormat
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.reference import make_poisoned_array
from tvm_schedules.versions import PrimFunc, Target

BF16: dict[str, Any] = {"dtype": "bfloat16", "output_dtype": "bfloat16"}
"""The keyword arguments of a ``LinearOp`` in bfloat16."""
A100 = Target("nvidia/nvidia-a100", host="llvm")

OPS = [
    # On CUDA: an odd number of k-tiles, more than the prefetch depth, and one k-block in the last.
    LinearOp(MatrixFormat(64, 6304, 3, 32), norm_eps=1e-5, bias=True, gate="silu"),
    LinearOp(MatrixFormat(160, 1024, 3, 128), residual=True),
    LinearOp(MatrixFormat(331, 192, 2, 64), output_dtype="float32", norm_eps=1e-6),
    LinearOp(MatrixFormat(48, 416, 4, 416), bias=True, residual=True),
    LinearOp(MatrixFormat(37, 96, 6, 32), output_dtype="float32"),
    LinearOp(MatrixFormat.make_float_format(37, 160), norm_eps=1e-5, bias=True),
    LinearOp(MatrixFormat(96, 256, 4, 128), **BF16, norm_eps=1e-5, gate="gelu_tanh"),
    LinearOp(MatrixFormat(17, 576, 3, 64), **BF16, bias=True, residual=True),
    LinearOp(MatrixFormat(16, 32, 2, 32), **BF16),
    LinearOp(MatrixFormat(33, 128, 6, 128), "bfloat16", "float32"),
    LinearOp(MatrixFormat.make_float_format(64, 64), **BF16, gate="silu"),
    LinearOp(MatrixFormat(64, 416, 8, 32), norm_eps=1e-5, bias=True, gate="silu"),
    LinearOp(MatrixFormat(37, 256, 8, 128), **BF16, residual=True),
    LinearOp(
        MatrixFormat(96, 320, 6, 64, permutation_count=1),
        norm_eps=1e-5,
        gate="gelu_tanh",
        residual=True,
    ),
    LinearOp(
        MatrixFormat(50, 416, 4, 32),
        norm_eps=1e-5,
        layer_norm=True,
        bias=True,
        activation="gelu",
        feeds_router=True,
    ),
]
TOKEN_COUNTS = (1, 2, 7, 8, 9, 17, 33, 64, 65, 300)
"""Token counts around the thresholds at which a kernel selects another variant."""


def get_op_id(op: LinearOp) -> str:
    """Returns a name for ``op`` that is unique within ``OPS`` and is a valid C identifier."""
    return f"{op.name.removeprefix('omniquant_')}_g{op.matrix.group_size}_{op.dtype}"


def build_main_function(kernel: LinearKernel) -> PrimFunc:
    """Builds the function of ``kernel`` with the public symbol ``main``."""
    return kernel.build_function().with_attr("global_symbol", "main")


def make_poisoned_outputs(kernel: LinearKernel, token_count: int) -> list[np.ndarray]:
    """Returns the output and scratch arrays of ``kernel``, with all bits set."""
    return [
        make_poisoned_array(*spec) for spec in kernel.get_output_signature([token_count]).values()
    ]
