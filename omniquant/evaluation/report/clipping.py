"""Collects the clip ratios that calibration recorded in a manifest's block summaries."""

from dataclasses import dataclass

import numpy as np

from omniquant.checkpoint.manifest import CLIP_PERCENT_RANGE, Manifest

RTN_STAGE = "rounding"
"""The stage of calibration that only rounds to nearest."""

_BIN_PERCENTS = range(CLIP_PERCENT_RANGE[0], CLIP_PERCENT_RANGE[1] + 1)

BIN_EDGES = (np.arange(_BIN_PERCENTS.start, _BIN_PERCENTS.stop + 1) - 0.5) / 100
"""The edges of the histogram's bins, as clip ratios. Each bin is centered on a whole percent."""


@dataclass(frozen=True)
class ClipRatioStatistics:
    """The clip ratios of all blocks of a checkpoint. ``BlockSummary`` defines the ratio."""

    group_counts: np.ndarray
    """The number of weight groups in each bin of ``BIN_EDGES``, ``[bin_count]``."""
    layer_means: dict[str, np.ndarray]
    """By linear layer, the mean clip ratio in each block, ``[num_layers]``; NaN in a block
    without the layer."""


def collect_clip_ratios(manifest: Manifest) -> ClipRatioStatistics | None:
    """Returns the statistics in ``manifest``, or None if calibration chose no ranges.

    It is also None unless every block has a summary. Version 0.1.0 wrote no summaries, and a
    repacked checkpoint has no block records.
    """
    settings = manifest.settings
    selects_ranges = settings.get("clipping_start", "none") != "none" or any(
        settings.get(name) for name in ("compensate", "code_epochs")
    )
    if not selects_ranges or all(block.kept == RTN_STAGE for block in manifest.blocks):
        return None
    summaries = [block.summary for block in manifest.blocks if block.summary]
    if not summaries or len(summaries) < len(manifest.blocks):
        return None
    group_counts = [
        sum(summary.clip_ratio_histogram.get(percent, 0) for summary in summaries)
        for percent in _BIN_PERCENTS
    ]
    layer_means = {
        layer: np.array([summary.mean_clip_ratios.get(layer, np.nan) for summary in summaries])
        for layer in dict.fromkeys(name for item in summaries for name in item.mean_clip_ratios)
    }
    return ClipRatioStatistics(np.array(group_counts), layer_means)
