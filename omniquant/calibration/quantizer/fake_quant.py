"""Fake quantization for training, with the straight-through estimator (STE) for rounding.

Each function is a single autograd node, which makes a third as many passes over the weights as the
separate operations would. The forward values are identical to those of ``qparams.py``.
"""

from typing import Any

import torch
from torch import Tensor

from omniquant.calibration.precision import get_compute_dtype
from omniquant.calibration.quantizer.qparams import QuantParams


def fake_quantize(groups: Tensor, qparams: QuantParams) -> Tensor:
    """Quantizes and dequantizes ``groups``, [out_features, group_count, group_size].

    Returns [out_features, in_features] in the compute dtype. Gradients flow to ``qparams``, and to
    the weights that are not clipped.
    """
    return _FakeQuantize.apply(groups, qparams.scale, qparams.zero_point, qparams.bits).flatten(1)


def dequantize_ste(qweight: Tensor, qparams: QuantParams) -> Tensor:
    """Returns ``(round(qweight) - zero_point) * scale`` in the compute dtype.

    ``qweight`` is [out_features, group_count, group_size], and the result is [out_features,
    in_features]. Gradients flow to the scale, and to a floating-point ``qweight``.
    """
    return _DequantizeSTE.apply(qweight, qparams.scale, qparams.zero_point).flatten(1)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: Tensor, scale: Tensor, zero_point: Tensor, bits: int) -> Tensor:
        qparams = QuantParams(scale, zero_point, bits)
        unrounded = qparams.quantize_unrounded(groups)
        rounded = unrounded.round()
        centered = rounded.clamp(0, qparams.qmax)
        is_unclipped = rounded.eq_(centered)
        centered -= zero_point
        scale_derivative = torch.addcmul(
            centered, is_unclipped, unrounded.sub_(zero_point), value=-1, out=unrounded
        )
        ctx.save_for_backward(is_unclipped, scale_derivative, scale)
        return centered.mul_(scale).to(get_compute_dtype(groups.device))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        is_unclipped, scale_derivative, scale = ctx.saved_tensors
        grad_output = grad_output.to(torch.float32, copy=True)
        grad_scale = (grad_output * scale_derivative).sum(-1, keepdim=True)
        grad_sum = grad_output.sum(-1, keepdim=True)
        grad_groups = grad_output.mul_(is_unclipped)
        grad_zero_point = (grad_groups.sum(-1, keepdim=True) - grad_sum) * scale
        return grad_groups, grad_scale, grad_zero_point, None


class _DequantizeSTE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qweight: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        if qweight.is_floating_point():
            centered = qweight.round().sub_(zero_point)
        else:
            centered = qweight - zero_point
        dtype = get_compute_dtype(centered.device)
        ctx.save_for_backward(centered.to(dtype), scale)
        # A GPU multiplies in float32 and rounds to ``dtype`` in the same kernel.
        return torch.mul(centered, scale, out=torch.empty_like(centered, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, None]:
        centered, scale = ctx.saved_tensors
        grad_scale = (grad_output * centered).sum(-1, keepdim=True).float()
        if not ctx.needs_input_grad[0]:
            return None, grad_scale, None
        return grad_output * scale, grad_scale, None
