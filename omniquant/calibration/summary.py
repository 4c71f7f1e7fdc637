"""Summarizes a quantized block's clip ratios and LET scales for the manifest."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from omniquant.calibration.quantizer.qparams import (
    QuantizedBlock,
    compute_group_bounds,
    split_into_groups,
)
from omniquant.checkpoint.manifest import CLIP_PERCENT_RANGE, BlockSummary, ScaleSummary
from omniquant.scheme import LayerFormat

_DECIMALS = 4


class BlockSummarizer:
    """Measures quantized blocks against the full-precision weights that they approximate.

    The clip ratios are derived from the scales, because every stage can change them: GPTQ searches
    its own, and weight tuning trains the scales. Only the range of each weight group is retained.

    Args:
        parameters: The block's full-precision parameters, with LET folded in.
        formats: The format of each linear layer, by name.
        let_scales: The scales that are folded into ``parameters``, by site name.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        formats: Mapping[str, LayerFormat],
        let_scales: Mapping[str, Tensor],
    ) -> None:
        self._weight_ranges = {}
        for name, layer_format in formats.items():
            groups = split_into_groups(parameters[f"{name}.weight"], layer_format.group_size)
            lower, upper = compute_group_bounds(groups)
            self._weight_ranges[name] = (
                2 * torch.maximum(upper, -lower) if layer_format.symmetric else upper - lower
            )
        self._let_scales = {
            kind: ScaleSummary(
                minimum=_round(scales.min()),
                median=_round(scales.median()),
                maximum=_round(scales.max()),
            )
            for kind, scales in _merge_experts(let_scales).items()
        }

    def attach_summary(self, block: QuantizedBlock) -> QuantizedBlock:
        """Returns ``block`` with its ``summary`` field set."""
        layer_ratios = {
            name: weight.qparams.scale * weight.qparams.qmax / self._weight_ranges[name]
            for name, weight in block.weights.items()
        }
        percents = {
            name: (100 * ratios).clamp(*CLIP_PERCENT_RANGE)
            for name, ratios in _merge_experts(layer_ratios).items()
        }
        counts = torch.cat(list(percents.values())).round().long().bincount().tolist()
        summary = BlockSummary(
            clip_ratio_histogram={percent: count for percent, count in enumerate(counts) if count},
            mean_clip_ratios={
                name: _round(values.mean() / 100) for name, values in percents.items()
            },
            let_scales=self._let_scales,
        )
        return replace(block, summary=summary)


def _merge_experts(ratios: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flattens ``ratios``, and concatenates those whose names differ only in an expert index.

    A ratio that is not finite, as for a group of zeros, becomes 1.
    """
    merged = defaultdict(list)
    for name, values in ratios.items():
        merged[re.sub(r"\.\d+(?=\.|$)", "", name)].append(values.flatten())
    return {name: torch.cat(values).nan_to_num(1.0, 1.0, 1.0) for name, values in merged.items()}


def _round(scalar: Tensor) -> float:
    return round(scalar.item(), _DECIMALS)
