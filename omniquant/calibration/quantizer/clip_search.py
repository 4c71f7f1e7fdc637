"""Gradient-free search for each weight group's clip ratios."""

import torch
from torch import Tensor

from omniquant.calibration.quantizer.qparams import (
    FLOAT16_PRECISION,
    QuantParams,
    compute_group_bounds,
)

# The search step by bit width. The fewer levels there are, the more clipping is optimal.
_STEP_BY_BITS = {2: 0.07, 3: 0.05, 4: 0.03}
_DEFAULT_STEP = 0.015
_SWEEP_LENGTH = 8
# The local moves after the sweep over equal ratios, in steps of (lower ratio, upper ratio).
_LOCAL_MOVES = ((2, -2), (-2, 2), (1, 0), (-1, 0), (0, 1), (0, -1), (0.5, 0.5), (-0.5, -0.5))
# A chunk of this many weights stays in the CPU cache while all candidates are evaluated.
_CPU_CHUNK_WEIGHTS = 1 << 17


@torch.no_grad()
def search_clip_ratios(
    groups: Tensor,
    importance: Tensor,
    bits: int,
    scale_precision: int = FLOAT16_PRECISION,
    symmetric: bool = False,
) -> Tensor:
    """Searches for the clip ratios with the least weighted squared rounding error.

    Args:
        groups: The weights, [out_features, group_count, group_size].
        importance: The weight of each column's squared error, [in_features].
        bits: See ``QuantParams.from_bounds``.
        scale_precision: See ``QuantParams.from_bounds``.
        symmetric: See ``QuantParams.from_bounds``.

    Returns:
        The factors for each group's lower and upper bound, [2, out_features, group_count, 1].
    """
    importance = importance.view(groups.shape[1:])
    chunk_rows = max(1, _CPU_CHUNK_WEIGHTS // importance.numel()) if groups.is_cpu else len(groups)
    chunk_ratios = [
        _search_chunk(chunk, importance, bits, scale_precision, symmetric)
        for chunk in groups.split(chunk_rows)
    ]
    return torch.cat(chunk_ratios, dim=1)


def _search_chunk(
    groups: Tensor, importance: Tensor, bits: int, scale_precision: int, symmetric: bool
) -> Tensor:
    bounds = compute_group_bounds(groups)
    step = _STEP_BY_BITS.get(bits, _DEFAULT_STEP)
    best_ratios = torch.ones_like(bounds)
    best_error = torch.full_like(bounds[0], torch.inf)

    def evaluate_candidate(clip_ratios: Tensor) -> None:
        qparams = QuantParams.from_bounds(bounds * clip_ratios, bits, scale_precision, symmetric)
        rounded = qparams.quantize(groups).dequantize()
        error = rounded.sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)
        torch.where(error < best_error, clip_ratios, best_ratios, out=best_ratios)
        torch.minimum(error, best_error, out=best_error)

    for index in range(_SWEEP_LENGTH):
        evaluate_candidate(torch.full_like(bounds, 1 - index * step))
    for move in torch.tensor(_LOCAL_MOVES, device=bounds.device).view(-1, 2, 1, 1, 1):
        evaluate_candidate((best_ratios + step * move).clamp(step, 1))
    return best_ratios
