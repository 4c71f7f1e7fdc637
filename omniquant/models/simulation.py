"""Fake quantization of activations, shared by calibration and evaluation."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from omniquant.models.block_inputs import apply_softcap
from omniquant.scheme import ActivationFormat

_ATTENTION_IMPLEMENTATION = "omniquant_simulated"
_MIN_RANGE = 1e-20


def simulate_activation_quantization(
    blocks: nn.Module, activation_format: ActivationFormat | None
) -> ExitStack:
    """Fake-quantizes each linear layer's input, and the queries, keys and values, in ``blocks``.

    Closing the returned context manager restores ``blocks``. An ``activation_format`` of None
    changes nothing.
    """
    cleanup = ExitStack()
    if activation_format is None:
        return cleanup
    input_hook = _make_input_hook(activation_format.bits)
    for module in blocks.modules():
        if isinstance(module, nn.Linear):
            cleanup.enter_context(module.register_forward_pre_hook(input_hook, prepend=True))
        elif hasattr(module, "is_causal"):  # An attention module.
            original_config = vars(module)["config"]
            cleanup.callback(vars(module).update, config=original_config)
            vars(module)["config"] = _AttentionConfigProxy(original_config, activation_format)
    return cleanup


def fake_quantize_per_token(values: Tensor, bits: int) -> Tensor:
    """Quantizes and dequantizes ``values``, [..., channels], asymmetrically along the last axis.

    The range of each row includes zero and all its values. The result has the same shape and dtype.
    """
    if values.requires_grad and torch.is_grad_enabled():
        return _PerTokenFakeQuantize.apply(values, bits)
    minimum, maximum = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return _fake_quantize(values, minimum, maximum, bits)[0]


def _fake_quantize(
    values: Tensor, minimum: Tensor, maximum: Tensor, bits: int
) -> tuple[Tensor, Tensor]:
    """Returns the fake-quantized ``values`` and the length of each row's range, [..., 1]."""
    max_level, minimum = (1 << bits) - 1, minimum.float().clamp(max=0)
    ranges = (maximum.float().clamp(min=0) - minimum).clamp_(min=_MIN_RANGE)
    scales = ranges / max_level
    lower_bound = (minimum / scales).round_()
    quantized = (values / scales).round_().clamp_(lower_bound, lower_bound + max_level)
    return quantized.mul_(scales).to(values.dtype), ranges


class _PerTokenFakeQuantize(torch.autograd.Function):
    """Uses the straight-through estimator for the rounding, and the true gradient of the scale.

    A token's minimum and maximum determine its scale, and so the size of all its rounding errors.
    Only the gradient through the scale trains LET to shrink an outlier.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, bits: int) -> Tensor:
        minimum, argmin = values.min(-1, keepdim=True)
        maximum, argmax = values.max(-1, keepdim=True)
        output, ranges = _fake_quantize(values, minimum, maximum, bits)
        # The derivatives of log(scale) with respect to the minimum and the maximum.
        log_scale_gradients = torch.cat([(minimum < 0) / -ranges, (maximum > 0) / ranges], -1)
        ctx.save_for_backward(output - values, torch.cat([argmin, argmax], -1), log_scale_gradients)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        errors, extremum_indices, log_scale_gradients = ctx.saved_tensors
        grad_log_scale = (grad_output * errors).sum(-1, keepdim=True, dtype=torch.float32)
        grad_extrema = (grad_log_scale * log_scale_gradients).to(grad_output.dtype)
        return grad_output.scatter_add(-1, extremum_indices, grad_extrema), None


def _make_input_hook(bits: int) -> Callable[[nn.Module, tuple[Tensor]], Tensor]:
    # The last input and its result. Layers that share an input run consecutively.
    cache: list[Tensor] = []

    def quantize_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        if not cache or cache[0] is not inputs[0]:
            cache[:] = inputs[0], fake_quantize_per_token(inputs[0], bits)
        return cache[1]

    return quantize_input


class _AttentionConfigProxy:
    """Selects ``_compute_attention`` for one attention module.

    The model's shared config must stay unchanged, because it determines the attention mask format.
    """

    _attn_implementation = _ATTENTION_IMPLEMENTATION

    def __init__(self, original_config: Any, activation_format: ActivationFormat) -> None:
        self.original_config, self.activation_format = original_config, activation_format

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original_config"), name)


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Computes attention on inputs that are fake-quantized per token and per head."""
    activation_format = module.config.activation_format
    query, key, value = (
        fake_quantize_per_token(states, activation_format.bits) for states in (query, key, value)
    )
    if bits := activation_format.softmax_bits:
        return _compute_attention_with_quantized_softmax(
            query, key, value, mask, options, bits
        ), None
    eager_attention = sys.modules[type(module).__module__].eager_attention_forward
    implementation = module.config.original_config._attn_implementation
    attention_fn = AttentionInterface().get(implementation, eager_attention)
    return attention_fn(module, query, key, value, mask, **options)


def _compute_attention_with_quantized_softmax(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
    bits: int,
) -> Tensor:
    """Quantizes the probabilities over the range [0, 1]. Fused attention does not expose them."""
    key, value = (
        states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value)
    )
    scores = apply_softcap(query @ key.mT * options["scaling"], options.get("softcap"))
    if mask is None:
        query_count, key_count = scores.shape[-2:]
        mask = scores.new_ones(query_count, key_count, dtype=torch.bool)
        mask = mask.tril(key_count - query_count)
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    probabilities, max_level = scores.softmax(-1, dtype=torch.float32), (1 << bits) - 1
    rounding_error = ((probabilities * max_level).round() / max_level - probabilities).detach()
    probabilities = probabilities + rounding_error
    return (probabilities.to(value.dtype) @ value).transpose(1, 2).contiguous()


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _compute_attention)
