"""Selects the linear kernels for a target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_schedules.cpu import linear as cpu_linear
from tvm_schedules.cuda import linear as cuda_linear
from tvm_schedules.cuda.config import KernelConfig
from tvm_schedules.ops.linear import ROUTING_HEADER_SIZE, LinearOp, Signature
from tvm_schedules.portable import linear as portable_linear
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    build_prim_func,
    cast,
    declare_parameter,
    emit_kernel_body,
    make_size_variable,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import PrimFunc, Target


@dataclass(frozen=True)
class LinearKernel:
    """The kernel of ``op`` for ``target``. Its parameters are the op's inputs, then its outputs."""

    op: LinearOp
    target: Target
    one_token: bool = False
    """Whether the token count is fixed at 1. Otherwise the kernel reads it from its arguments."""
    token_axes: int = 1
    """The number of leading dimensions of the input that index tokens."""
    config: KernelConfig | None = None
    """On CUDA, overrides the kernel configuration that the target and shape would select."""

    @property
    def name(self) -> str:
        """The kernel's symbol."""
        return f"{self.op.name}_one_token" if self.one_token else self.op.name

    def get_output_signature(self, token_dims: Sequence[Expr]) -> Signature:
        """Returns the result, then any scratch buffers, for the leading dimensions of the input.

        The caller allocates both, so that Relax's memory planning covers both.
        """
        signature: Signature = {
            "output": (self.op.get_output_shape(token_dims), self.op.output_dtype)
        }
        if cuda_linear.is_target_supported(self.target):
            signature |= cuda_linear.get_workspace_signature(
                self.op, math.prod(token_dims), self.one_token
            )
        return signature

    def build_function(self) -> PrimFunc:
        """Builds the kernel as a scheduled, private TensorIR function."""
        launch = cuda_linear.get_dependent_launch(self.op, self.target)
        return launch.annotate_function(build_prim_func(self._emit))

    def _emit(self) -> None:
        op = self.op
        token_dims = [
            1 if self.one_token else make_size_variable(f"tokens{axis}", "int64")
            for axis in range(self.token_axes)
        ]
        signature = op.get_input_signature(token_dims) | self.get_output_signature(token_dims)
        buffers = {name: declare_parameter(name, *spec) for name, spec in signature.items()}
        with emit_kernel_body():
            token_count = 1 if self.one_token else cast(math.prod(token_dims), "int32")
            max_token_count = token_count
            if op.routing:
                max_token_count = (
                    op.routing.get_metadata_shape(*token_dims)[1] - ROUTING_HEADER_SIZE
                )
            arrays = {name: Array.view(buffer) for name, buffer in buffers.items()}
            operands = Operands(op, arrays, token_count, max_token_count)
            if self.target.kind.name == "llvm":
                with operands.iterate_experts(None) as expert_operands:
                    cpu_linear.emit_linear(expert_operands, self.target)
            elif cuda_linear.is_target_supported(self.target):
                cuda_linear.emit_linear(operands, self.target, self.config)
            else:
                portable_linear.emit_linear(operands)
