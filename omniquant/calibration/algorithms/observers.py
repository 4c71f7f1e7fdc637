"""Statistics of the inputs of linear layers: per channel for LET and LWC, and Hessians for GPTQ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.training.loss import ReconstructionLoss, get_train_indices
from omniquant.families import SmoothingSite

# Each token's norm is clipped to this multiple of the median norm. A few tokens are thousands of
# times larger, and the damping that they cause would disable GPTQ for all other tokens.
_MAX_RELATIVE_TOKEN_NORM = 4.0
# The number of tokens that suffices for per-channel statistics.
_CHANNEL_STATISTICS_TOKENS = 2**13
_PANEL_ROW_MULTIPLE, _MAX_PANEL_COUNT = 192, 8


@dataclass
class ChannelStatistics:
    """The running range and moments of each input channel."""

    minimum: Tensor
    """[channel_count]."""
    maximum: Tensor
    """[channel_count]."""
    moments: Tensor
    """[3, channel_count]: the sums of 1, x and x² over tokens, with outlier tokens downweighted."""

    @classmethod
    def create_empty(cls, channel_count: int, device: torch.device) -> Self:
        """Returns the statistics of no tokens, on ``device``."""
        moments = torch.zeros(3, channel_count, device=device)
        return cls(moments[0] + torch.inf, moments[0] - torch.inf, moments)

    @property
    def absmax(self) -> Tensor:
        """[channel_count]; zero for an expert that received no token."""
        return torch.maximum(self.maximum, -self.minimum).clamp(min=0)

    def compute_sum_of_squares(self, shifts: Tensor | float = 0) -> Tensor:
        """Returns the weighted sum of ``(x - shifts)²`` over tokens: [channel_count]."""
        count, sums, squares = self.moments
        # For a constant channel only rounding error remains, which can be negative.
        return (squares - 2 * shifts * sums + shifts**2 * count).clamp(min=0)

    def add_batch(self, inputs: Tensor) -> None:
        """Accumulates ``inputs``, [..., channel_count]."""
        tokens = inputs.flatten(0, -2).float()
        self.minimum = torch.minimum(self.minimum, tokens.amin(0))
        self.maximum = torch.maximum(self.maximum, tokens.amax(0))
        token_weights = _compute_outlier_scales(tokens)[:, 0].square()
        self.moments[0] += token_weights.sum()
        self.moments[1] += token_weights @ tokens
        self.moments[2] += token_weights @ tokens.square()

    def all_reduce(self, process_group: ProcessGroup) -> None:
        """Combines the statistics of all ranks of ``process_group``, in place."""
        process_group.all_reduce_sum(self.moments)
        process_group.all_reduce_max(self.maximum)
        process_group.all_reduce_max(self.minimum.neg_())
        self.minimum.neg_()


class HessianAccumulator:
    """Sums x xᵀ over a layer's input tokens x, and optionally x eᵀ for residual stream errors e.

    Outlier tokens are downweighted. The sums are float32, because the Cholesky factorization fails
    on a bfloat16 sum.

    Args:
        in_features: The size of x.
        device: Where the sums are stored.
        error_features: The size of e, or 0 for no cross-covariance.
    """

    def __init__(self, in_features: int, device: torch.device, error_features: int = 0) -> None:
        self.hessian = torch.zeros(in_features, in_features, device=device)
        self.cross_covariance = torch.zeros(in_features, error_features, device=device)
        self.token_count = 0

    def add_batch(
        self, inputs: Tensor, errors: Tensor | None = None, max_scales: Tensor | None = None
    ) -> None:
        """Accumulates one batch. The matmuls run in the dtype of ``inputs``.

        Args:
            inputs: [..., in_features].
            errors: [..., error_features].
            max_scales: [...], an upper bound on the factor that each token is scaled by.
        """
        tokens = inputs.flatten(0, -2)
        scales = _compute_outlier_scales(tokens)
        if max_scales is not None:
            scales = torch.minimum(scales, max_scales.reshape(-1, 1))
        tokens = tokens * scales.to(tokens.dtype)
        for panel in self._get_row_panels():
            self.hessian[panel, panel.start :] += tokens[:, panel].T @ tokens[:, panel.start :]
        self.token_count += len(tokens)
        if errors is not None:
            errors = errors.flatten(0, -2) * scales
            errors.mul_(_compute_outlier_scales(errors))
            self.cross_covariance += tokens.T @ errors.to(tokens.dtype)

    def finalize(self, process_group: ProcessGroup) -> None:
        """Sums over all ranks and fills the lower triangle. No batch may be added afterwards."""
        process_group.all_reduce_sum(self.hessian)
        for panel in self._get_row_panels():
            self.hessian[panel.stop :, panel] = self.hessian[panel, panel.stop :].T
        if self.cross_covariance.numel():
            process_group.all_reduce_sum(self.cross_covariance)
        self.token_count = int(process_group.sum_across_ranks(self.token_count))

    def _get_row_panels(self) -> list[slice]:
        """Splits the rows into panels. By symmetry, each is accumulated from the diagonal on."""
        row_count = len(self.hessian)
        size = _PANEL_ROW_MULTIPLE * math.ceil(row_count / (_PANEL_ROW_MULTIPLE * _MAX_PANEL_COUNT))
        return [slice(start, start + size) for start in range(0, row_count, size)]


def compute_column_importance(sum_of_squares: Tensor) -> Tensor:
    """Returns the weight of each column's rounding error in a search, [in_features].

    It is the damped square root of the inputs' ``sum_of_squares``, because training or GPTQ later
    moves error out of the columns with large inputs.
    """
    magnitudes = sum_of_squares.sqrt()
    return magnitudes + 0.01 * magnitudes.mean()


def collect_channel_statistics(
    loss_function: ReconstructionLoss,
    parameters: Mapping[str, Tensor],
    sites: Sequence[SmoothingSite],
) -> dict[str, ChannelStatistics]:
    """Returns the statistics of the inputs of ``sites`` by site name, combined over all ranks.

    Runs the block of ``loss_function`` with ``parameters`` on the first training samples.
    """
    # Quantizing an activation before LET has smoothed it would erase everything but its outliers.
    block, inputs = loss_function.block.with_activation_format(None), loss_function.inputs
    by_layer = {
        site.input_module: ChannelStatistics.create_empty(site.in_features, block.device)
        for site in sites
    }
    start = get_train_indices(len(inputs)).start
    indices = slice(start, start + math.ceil(_CHANNEL_STATISTICS_TOKENS / inputs.shape[1]))
    for _, captured in block.capture_inputs(by_layer, parameters, inputs, indices):
        for layer, layer_inputs in captured.items():
            by_layer[layer].add_batch(layer_inputs)
    for statistics in by_layer.values():
        statistics.all_reduce(loss_function.process_group)
    return {site.name: by_layer[site.input_module] for site in sites}


def _compute_outlier_scales(tokens: Tensor) -> Tensor:
    """Returns [token_count, 1] factors that clip the norms of outlier tokens; 1 for the others."""
    norms = torch.linalg.vector_norm(tokens, dim=1, keepdim=True).float().clamp(min=1e-20)
    return (_MAX_RELATIVE_TOKEN_NORM * norms.median() / norms).clamp(max=1)
