"""Trains a block's integer weights, together with its scales and unquantized parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from omniquant.calibration.quantizer.fake_quant import dequantize_ste
from omniquant.calibration.quantizer.qparams import (
    QuantizedBlock,
    QuantizedWeight,
    QuantParams,
    round_scale_up,
    round_to_dtype,
)
from omniquant.calibration.recipes import Recipe
from omniquant.calibration.training.trainer import ParamGroup

# Adam's beta1. A weight's gradient changes sign when its rounded value flips, and a higher momentum
# would overshoot that boundary by far.
QWEIGHT_MOMENTUM = 0.4
# How far an unrounded weight may lie outside [0, qmax] and still round into that range.
_ROUNDING_MARGIN = 0.49


class ScaleMultipliers:
    """A trainable factor for every scale and every unquantized parameter value of a block.

    Args:
        block: Supplies the values to multiply. The factors start at 1.
        dtype: The inference dtype, to which the unquantized parameters are rounded.
    """

    def __init__(self, block: QuantizedBlock, dtype: torch.dtype) -> None:
        self.initial_qparams = {name: weight.qparams for name, weight in block.weights.items()}
        self._fp_parameters = block.fp_parameters
        self._dtype = dtype
        self._scale_log_multipliers = {
            name: torch.zeros_like(qparams.scale) for name, qparams in self.initial_qparams.items()
        }
        self._parameter_log_multipliers = {
            name: torch.zeros_like(parameter) for name, parameter in self._fp_parameters.items()
        }

    def get_log_multipliers(self) -> list[Tensor]:
        """Returns the trainable tensors, which hold the logarithms of the factors."""
        return [*self._scale_log_multipliers.values(), *self._parameter_log_multipliers.values()]

    def compute_parameters(self, qweights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the block's dequantized parameters, differentiably.

        ``qweights`` holds [out_features, group_count, group_size] by layer, rounded or not.
        """
        weights = {
            f"{name}.weight": dequantize_ste(qweights[name], self._compute_qparams(name))
            for name in self.initial_qparams
        }
        return weights | self._compute_fp_parameters()

    def export_block(self, qweights: Mapping[str, Tensor]) -> QuantizedBlock:
        """Returns the block with ``qweights`` rounded and the current factors applied."""
        weights = {
            name: QuantizedWeight(
                qweights[name].round().to(torch.uint8), self._compute_qparams(name)
            )
            for name in self.initial_qparams
        }
        return QuantizedBlock(weights, self._compute_fp_parameters())

    def _compute_qparams(self, name: str) -> QuantParams:
        initial = self.initial_qparams[name]
        scale = round_scale_up(initial.scale * self._scale_log_multipliers[name].exp())
        return QuantParams(scale, initial.zero_point, initial.bits)

    def _compute_fp_parameters(self) -> dict[str, Tensor]:
        return {
            name: round_to_dtype(value * self._parameter_log_multipliers[name].exp(), self._dtype)
            for name, value in self._fp_parameters.items()
        }


class LearnableWeights:
    """A block's trainable unrounded integer weights, and its ``ScaleMultipliers``.

    The weights are trained in the integer domain, so a change of scale flips none of them. That
    preserves the error compensation that GPTQ has arranged between them.

    Args:
        block: Supplies the initial quantization parameters and the unquantized parameters.
        unrounded_weights: [out_features, group_count, group_size] by layer. The dictionary is
            emptied, to release the memory.
        recipe: Supplies the learning rates.
        dtype: The inference dtype.
    """

    def __init__(
        self,
        block: QuantizedBlock,
        unrounded_weights: dict[str, Tensor],
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self._recipe = recipe
        self._multipliers = ScaleMultipliers(block, dtype)
        self._unrounded_qweights = {
            # A clipped weight starts at the edge of the range, from where it can move inwards.
            name: qparams.quantize_unrounded(unrounded_weights.pop(name)).clamp_(0, qparams.qmax)
            for name, qparams in self._multipliers.initial_qparams.items()
        }

    def get_param_groups(self) -> list[ParamGroup]:
        """Returns the unrounded integer weights and the log multipliers, as two groups."""
        return [
            ParamGroup(list(self._unrounded_qweights.values()), self._recipe.code_rate),
            ParamGroup(self._multipliers.get_log_multipliers(), self._recipe.scale_rate),
        ]

    def compute_parameters(self) -> dict[str, Tensor]:
        """Returns the block's dequantized parameters, differentiable in both groups."""
        return self._multipliers.compute_parameters(self._clamp_qweights())

    def export_block(self) -> QuantizedBlock:
        """Returns the block with its current weights and scales."""
        return self._multipliers.export_block(self._clamp_qweights())

    @torch.no_grad()
    def _clamp_qweights(self) -> dict[str, Tensor]:
        for name, qparams in self._multipliers.initial_qparams.items():
            qweight = self._unrounded_qweights[name]
            qweight.clamp_(-_ROUNDING_MARGIN, qparams.qmax + _ROUNDING_MARGIN)
        return self._unrounded_qweights
