"""Group-wise affine quantization: ``weight = (qweight - zero_point) * scale``.

Search, training and export all round through these functions, so they agree exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from omniquant.checkpoint import QuantizedMatrix
from omniquant.checkpoint.manifest import BlockSummary
from omniquant.scheme import LayerFormat, Scheme

FLOAT16_MAX = torch.finfo(torch.float16).max
# The number of significand bits, including the implicit one.
FLOAT16_PRECISION, _FLOAT32_PRECISION = 11, 24
# Some devices flush subnormal numbers to zero.
_MIN_SCALE = torch.finfo(torch.float16).smallest_normal


class _StraightThrough(torch.autograd.Function):
    # The common `x + (round(x) - x).detach()` costs two more passes and is not exact.
    @staticmethod
    def forward(ctx: Any, values: Tensor, round_fn: Callable[[Tensor], Tensor]) -> Tensor:
        return round_fn(values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


def _round_ste(values: Tensor, round_fn: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """Returns ``round_fn(values)``, with the straight-through estimator as its gradient."""
    return _StraightThrough.apply(values, round_fn) if values.requires_grad else round_fn(values)


def round_to_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns ``values`` rounded to ``dtype``, in float32, with a straight-through gradient."""
    return _round_ste(values, lambda exact: exact.to(dtype).float())


def round_scale_up(scale: Tensor, precision: int = FLOAT16_PRECISION) -> Tensor:
    """Rounds the float32 ``scale`` up to a normal float16 value of ``precision`` significant bits.

    Rounding up keeps the whole range covered. The gradient is straight-through.
    """
    dropped_bits_mask = (1 << (_FLOAT32_PRECISION - precision)) - 1

    def round_up(exact: Tensor) -> Tensor:
        rounded_bits = (exact.view(torch.int32) + dropped_bits_mask) & ~dropped_bits_mask
        return rounded_bits.view(torch.float32)

    return _round_ste(scale.clamp(min=_MIN_SCALE), round_up)


def get_inference_dtype(scheme: Scheme) -> torch.dtype:
    """Returns the dtype of the activations and the unquantized parameters under ``scheme``."""
    return getattr(torch, scheme.dtype)


def split_into_groups(weight: Tensor, group_size: int) -> Tensor:
    """Views ``weight`` [out_features, in_features] as [out_features, group_count, group_size]."""
    return weight.unflatten(1, (-1, group_size))


def compute_group_bounds(groups: Tensor) -> Tensor:
    """Returns the minimum and the maximum of each of ``groups``: [2, out_features, group_count, 1].

    The range is extended to include zero, so that the zero-point lies in [0, qmax].
    """
    minimum, maximum = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    return torch.stack([minimum.clamp(max=0), maximum.clamp(min=0)])


@dataclass(frozen=True)
class QuantParams:
    """The quantization parameters of one weight matrix."""

    scale: Tensor
    """float32 [out_features, group_count, 1], which broadcasts over the weights of a group."""
    zero_point: Tensor
    """Integers in float32, in the shape of ``scale``."""
    bits: int

    @classmethod
    def from_bounds(
        cls,
        bounds: Tensor,
        bits: int,
        scale_precision: int = FLOAT16_PRECISION,
        symmetric: bool = False,
    ) -> Self:
        """Returns the parameters that cover ``bounds``, differentiably.

        Args:
            bounds: The result of ``compute_group_bounds``, optionally multiplied by clip ratios.
            bits: The bit width of the integer weights.
            scale_precision: The number of significant bits of each scale.
            symmetric: Whether to fix the zero-point at ``2**(bits - 1)``.
        """
        lower, upper = bounds
        qmax = (1 << bits) - 1
        if symmetric:
            scale = round_scale_up(2 * torch.maximum(upper, -lower) / qmax, scale_precision)
            return cls(scale, torch.full_like(scale, 1 << (bits - 1)), bits)
        scale = round_scale_up((upper - lower) / qmax, scale_precision)
        return cls(scale, _round_ste(-lower / scale).clamp(0, qmax), bits)

    @classmethod
    def from_clip_ratios(
        cls, groups: Tensor, clip_ratios: Tensor | float, layer_format: LayerFormat
    ) -> Self:
        """Returns the parameters for the bounds of ``groups``, times ``clip_ratios``."""
        bounds = compute_group_bounds(groups) * clip_ratios
        return cls.from_bounds(bounds, layer_format.bits, symmetric=layer_format.symmetric)

    @property
    def qmax(self) -> int:
        """The largest integer weight. The smallest is 0."""
        return (1 << self.bits) - 1

    def quantize_unrounded(self, groups: Tensor) -> Tensor:
        """Returns ``groups / scale + zero_point``, neither rounded nor clamped."""
        return torch.addcdiv(self.zero_point, groups, self.scale)

    def quantize(self, groups: Tensor) -> "QuantizedWeight":
        """Rounds ``groups`` to the nearest level. For gradients, use ``fake_quant.py``."""
        return QuantizedWeight(self.quantize_unrounded(groups).round_().clamp_(0, self.qmax), self)


@dataclass(frozen=True)
class QuantizedWeight:
    """The integer weights of one matrix and their quantization parameters, as tensors."""

    qweight: Tensor
    """Integers in float32 or uint8, [out_features, group_count, group_size]."""
    qparams: QuantParams

    @classmethod
    def from_matrix(cls, matrix: QuantizedMatrix, device: torch.device) -> Self:
        """Converts a checkpoint's ``matrix`` to tensors on ``device``."""
        scale, zero_point = (
            torch.tensor(array, dtype=torch.float32, device=device)[..., None]
            for array in (matrix.scales, matrix.zeros)
        )
        qweight = split_into_groups(torch.from_numpy(matrix.codes).to(device), matrix.group_size)
        return cls(qweight, QuantParams(scale, zero_point, matrix.bits))

    def dequantize(self) -> Tensor:
        """Returns the weights in float32, in the shape of ``qweight``."""
        return (self.qweight - self.qparams.zero_point).mul_(self.qparams.scale)

    def to_uint8(self) -> "QuantizedWeight":
        """Returns the same weights with a uint8 ``qweight``, a quarter of the size of float32."""
        return QuantizedWeight(self.qweight.to(torch.uint8), self.qparams)

    def to_matrix(self) -> QuantizedMatrix:
        """Returns the NumPy representation that the checkpoint writer takes."""
        return QuantizedMatrix(
            codes=self.qweight.flatten(1).to("cpu", torch.uint8).numpy(),
            scales=self.qparams.scale.squeeze(-1).to("cpu", torch.float16).numpy(),
            zeros=self.qparams.zero_point.squeeze(-1).to("cpu", torch.uint8).numpy(),
            bits=self.qparams.bits,
        )


@dataclass(frozen=True)
class QuantizedBlock:
    """Everything that a checkpoint stores for one block."""

    weights: dict[str, QuantizedWeight]
    """The linear layers, by module name."""
    fp_parameters: dict[str, Tensor]
    """Norm weights, biases and the MoE router by parameter name, rounded to the inference dtype."""
    summary: BlockSummary | None = None
    """For the manifest. It is set for the result of a stage, and is not read back from disk."""

    def dequantize(self) -> dict[str, Tensor]:
        """Returns all parameters in float32 by name, as ``BlockRunner`` takes them."""
        weights = {
            f"{name}.weight": weight.dequantize().flatten(1)
            for name, weight in self.weights.items()
        }
        return weights | self.fp_parameters
