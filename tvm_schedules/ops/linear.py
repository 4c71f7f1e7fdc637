"""The computation of one fused linear kernel, on any target::

    output = residual + softcap(activation(norm(x)[permutation] @ weight.T + bias))

Everything but the matmul is optional. Accumulation is in float32. This module does not import
TVM's compiler.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tvm_schedules.layout import TILE_ROWS, MatrixFormat, ceil_div

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "relu_squared"]
"""The activation function of an MLP."""
Signature = dict[str, tuple[tuple[Any, ...], str]]
"""The shape and dtype of each tensor parameter, in call order."""

ROUTING_HEADER_SIZE = 2
"""The leading columns of a row of routing metadata: the expert and its number of assignments."""
# The assignments in one row of routing metadata. They share one read of the expert's weights.
_ASSIGNMENTS_PER_ROW = 64


@dataclass(frozen=True)
class ExpertRouting:
    """The routing of a grouped GEMM: each token is multiplied by its top-k experts' matrices.

    ``portable/moe_router.py`` describes the routing metadata.
    """

    expert_count: int
    top_k: int
    """The number of experts per token."""
    inputs_per_token: int = 1
    """The input rows per token: 1 if its experts share the input, or one for each expert."""

    def get_metadata_shape(self, token_count: Any) -> tuple[Any, int]:
        """Returns the shape of the routing metadata for an integer or symbolic ``token_count``."""
        if isinstance(token_count, int) and token_count == 1:
            return self.top_k, ROUTING_HEADER_SIZE + 1
        # Each expert may leave its last row nearly empty.
        row_count = ceil_div(token_count * self.top_k, _ASSIGNMENTS_PER_ROW) + self.expert_count
        return row_count, ROUTING_HEADER_SIZE + _ASSIGNMENTS_PER_ROW


@dataclass(frozen=True)
class LinearOp:
    """A matmul with packed weights, and the operators that are fused with it."""

    matrix: MatrixFormat
    dtype: str = "float16"
    output_dtype: str = "float16"
    norm_eps: float | None = None
    """The epsilon of the input's norm, or None without a norm."""
    bias: bool = False
    gate: Activation | None = None
    """If set, the matrix holds gate rows, then up rows; the output is ``activation(gate) * up``."""
    residual: bool = False
    softcap: float | None = None
    """The softcap of the output, which becomes ``cap * tanh(output / cap)``."""
    routing: ExpertRouting | None = None
    """If set, ``matrix`` is one expert's, and the packed arrays concatenate all experts' tiles."""
    feeds_router: bool = False
    """Whether a small error in the output could change the experts that a later router selects."""
    layer_norm: bool = False
    """Whether the norm is a LayerNorm with a weight and a bias, instead of an RMSNorm."""
    activation: Activation | None = None
    """The activation function of the output, in an MLP without a gate."""

    def __post_init__(self) -> None:
        if self.layer_norm and self.norm_eps is None:
            raise ValueError("layer_norm is set without norm_eps; pass the LayerNorm's epsilon.")
        if self.gate and self.activation:
            raise ValueError(f"Both gate {self.gate} and activation {self.activation} are set.")
        if self.gate and self.matrix.rows % (2 * TILE_ROWS):
            raise ValueError(
                f"Cannot split {self.matrix.rows} rows into gate and up tiles; "
                f"use a multiple of {2 * TILE_ROWS}."
            )

    @property
    def norm_parameters(self) -> tuple[str, ...]:
        """The names of the norm's inputs, each of shape [columns]."""
        if self.norm_eps is None:
            return ()
        return ("norm_weight", "norm_bias") if self.layer_norm else ("norm_weight",)

    @property
    def projection_count(self) -> int:
        """The number of projections in the matrix: 2 for gate and up, otherwise 1."""
        return 2 if self.gate else 1

    @property
    def out_features(self) -> int:
        """The number of output features."""
        return self.matrix.rows // self.projection_count

    @property
    def output_tiles(self) -> int:
        """The number of tiles in one projection."""
        return ceil_div(self.out_features, TILE_ROWS)

    @property
    def name(self) -> str:
        """The kernel's symbol, such as ``omniquant_norm_w3_192x64_silu``."""
        matrix = self.matrix
        components = [
            "omniquant",
            "layer" if self.layer_norm else "",
            "norm" if self.norm_eps is not None else "",
            "permuted" if matrix.is_permuted else "",
            f"w{matrix.bits}_{matrix.rows}x{matrix.columns}",
            "bias" if self.bias else "",
            self.gate or "",
            f"ungated_{self.activation}" if self.activation else "",
            "residual" if self.residual else "",
            "softcap" if self.softcap else "",
            "experts" if self.routing else "",
        ]
        return "_".join(filter(None, components))

    @property
    def packed_format(self) -> MatrixFormat:
        """The format of the packed arrays: that of all experts' matrices, concatenated."""
        return self.matrix.stack_experts(self.routing.expert_count if self.routing else 1)

    def get_output_shape(self, token_dims: Sequence[Any]) -> tuple[Any, ...]:
        """Returns [*token_dims, out_features], or [tokens, top_k, out_features] with experts."""
        return *token_dims, *([self.routing.top_k] if self.routing else []), self.out_features

    def get_input_signature(self, token_dims: Sequence[Any]) -> Signature:
        """Returns the kernel's inputs for the leading dimensions of x; with experts, only one."""
        leading_dims = (*token_dims, self.routing.inputs_per_token) if self.routing else token_dims
        signature = {
            "x": ((*leading_dims, self.matrix.columns), self.dtype),
            **self.packed_format.arrays,
        }
        if self.routing:
            signature["routing_metadata"] = (self.routing.get_metadata_shape(*token_dims), "int32")
        for name in self.norm_parameters:
            signature[name] = ((self.matrix.columns,), self.dtype)
        if self.bias:
            signature["bias"] = ((self.matrix.rows,), self.dtype)
        if self.residual:
            signature["residual"] = ((*token_dims, self.out_features), self.output_dtype)
        return signature
