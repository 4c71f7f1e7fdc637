"""Plots the report's charts as SVG data URIs. ``page.html.jinja`` calls these functions."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from omniquant.evaluation.report.activations import get_reported_sites
from omniquant.evaluation.report.clipping import BIN_EDGES, ClipRatioStatistics
from omniquant.evaluation.report.findings import BlockArrays, CheckpointResult

_CHECKPOINT_COLOR = "#0b62a4"
_REFERENCE_COLOR = "#c2571a"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "omniquant",  # Makes the element ids deterministic.
    "text.parse_math": False,  # Labels come from manifests, and may contain "$".
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_EPSILON = 1e-12
_MIN_PLOTTED_KL = 1e-6


@dataclass(frozen=True)
class Chart:
    """An SVG image as a data URI, with its caption."""

    caption: str
    uri: str


@matplotlib.rc_context(_STYLE)
def plot_size_against_quality(results: Sequence[CheckpointResult]) -> Chart:
    """Plots KL divergence against weight size, for the checkpoints and their RTN references."""
    axes = _create_axes("Weights, MiB", "KL divergence")
    references = {ref.scheme: ref for result in results for ref in result.references}
    checkpoint_points = [
        (f"{result.checkpoint.scheme} {result.checkpoint.manifest.recipe}", result)
        for result in results
    ]
    reference_points = [(scheme.name, reference) for scheme, reference in references.items()]
    series: tuple[tuple[str, list[Any], str, str, int], ...] = (
        ("round-to-nearest", reference_points, "s", _REFERENCE_COLOR, 2),
        ("checkpoint", checkpoint_points, "o", _CHECKPOINT_COLOR, -8),
    )
    for series_label, points, marker, color, label_offset in series:
        for index, (label, model) in enumerate(points):
            metrics = model.quality.metrics
            size, kl = model.weight_bytes / 2**20, max(metrics.kl or 0, _MIN_PLOTTED_KL)
            legend_label = None if index else series_label
            axes.errorbar(size, kl, metrics.kl_stderr, fmt=marker, color=color, label=legend_label)
            axes.annotate(label, (size, kl), (7, label_offset), textcoords="offset points", size=8)
    axes.set_yscale("log")
    axes.margins(0.25)
    _set_log_y_axis(axes)
    return _render_chart(axes, "Size against KL. Lower and further left is better.")


@matplotlib.rc_context(_STYLE)
def plot_block_errors(result: CheckpointResult) -> Chart:
    """Plots the manifest's error of each block after each stage, and marks the selected stage."""
    axes = _create_block_axes("Relative squared error")
    blocks = result.checkpoint.manifest.blocks
    for stage in dict.fromkeys(stage for block in blocks for stage in block.errors):
        errors = [block.errors.get(stage, np.nan) for block in blocks]
        axes.plot(errors, linewidth=1, label=stage)
    selected_errors = [block.errors.get(block.kept, np.nan) for block in blocks]
    axes.plot(selected_errors, "k.", markersize=4, label="selected")
    _set_log_y_axis(axes)
    return _render_chart(axes, "Each block's output error after each stage of calibration.")


@matplotlib.rc_context(_STYLE)
def plot_clipping(statistics: ClipRatioStatistics) -> list[Chart]:
    """Returns a histogram of all clip ratios, and a heatmap of their mean by layer and block."""
    histogram = _create_axes("Clip ratio", "Groups, %")
    percentages = 100 * statistics.group_counts / statistics.group_counts.sum()
    histogram.stairs(percentages, BIN_EDGES, fill=True, color=_CHECKPOINT_COLOR)

    heatmap = _create_block_axes("")
    layers = list(statistics.layer_means)
    means = np.stack(list(statistics.layer_means.values()))  # [layer, block]
    edges = (np.arange(count + 1) - 0.5 for count in reversed(means.shape))
    mesh = heatmap.pcolormesh(*edges, means)
    heatmap.set_yticks(range(len(layers)), [_shorten_layer_name(layer) for layer in layers])
    heatmap.invert_yaxis()
    heatmap.figure.colorbar(mesh)
    caption = "Clip ratio: a group's quantization range over its weight range; 1 is no clipping."
    return [
        _render_chart(histogram, caption),
        _render_chart(heatmap, "The mean clip ratio of each layer."),
    ]


@matplotlib.rc_context(_STYLE)
def plot_activation_ranges(result: CheckpointResult, baseline_absmax: BlockArrays) -> list[Chart]:
    """Compares the activation ranges of ``result`` with ``baseline_absmax``.

    Returns:
        For each site, a chart of the outlier ratio by block. The last chart shows the sorted
        channels of the input that has the largest outlier ratio in the baseline.
    """
    assert result.channel_absmax is not None
    series = (
        ("before", baseline_absmax, _REFERENCE_COLOR),
        ("after", result.channel_absmax, _CHECKPOINT_COLOR),
    )
    layers_by_site = defaultdict[str, list[str]](list)
    for site in get_reported_sites(result.checkpoint.architecture):
        layers_by_site[site.name] += map(_shorten_layer_name, site.balance_layers)
    site_labels = {name: ", ".join(dict.fromkeys(names)) for name, names in layers_by_site.items()}
    charts = []
    for site_name, site_label in site_labels.items():
        axes = _create_block_axes("Absmax, max / median")
        for label, absmax, color in series:
            indices = [index for index, block in enumerate(absmax) if site_name in block]
            ratios = [_compute_outlier_ratio(absmax[index][site_name]) for index in indices]
            axes.plot(indices, ratios, ".-", color=color, label=label)
        _set_log_y_axis(axes)
        charts.append(_render_chart(axes, f"Input of {site_label}."))

    baseline_ratios = {
        (block_index, site_name): _compute_outlier_ratio(block[site_name])
        for block_index, block in enumerate(baseline_absmax)
        for site_name in block
    }
    block_index, site_name = max(baseline_ratios, key=baseline_ratios.__getitem__)
    axes = _create_axes("Channel, in descending order", "Absmax")
    for label, absmax, color in series:
        sorted_absmax = np.sort(absmax[block_index][site_name])[::-1]
        axes.semilogx(np.arange(len(sorted_absmax)) + 1, sorted_absmax, color=color, label=label)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    _set_log_y_axis(axes)
    caption = f"The largest outliers: the input of {site_labels[site_name]} in block {block_index}."
    return [*charts, _render_chart(axes, caption)]


def _compute_outlier_ratio(channel_absmax: np.ndarray) -> float:
    return float(channel_absmax.max() / max(np.median(channel_absmax), _EPSILON))


def _shorten_layer_name(layer: str) -> str:
    leaf = layer.rpartition(".")[2]
    return layer if leaf == "c_proj" else leaf.removesuffix("_proj")  # GPT-2 has two of that name.


def _create_axes(x_label: str, y_label: str) -> Axes:
    # A small figure keeps the text legible when it is scaled to the width of a phone.
    figure = Figure(figsize=(4.2, 2.9), layout="constrained")
    return figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _create_block_axes(y_label: str) -> Axes:
    """Returns axes with the block index on the x-axis."""
    axes = _create_axes("Block", y_label)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    return axes


def _set_log_y_axis(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    log_locator = LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5))
    # A narrow range would contain fewer than two logarithmic ticks.
    axes.yaxis.set_major_locator(log_locator if high > 6 * low else MaxNLocator(nbins=5))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _render_chart(axes: Axes, caption: str) -> Chart:
    figure = axes.figure
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    encoded_image = base64.b64encode(buffer.getvalue()).decode()
    return Chart(caption, f"data:image/svg+xml;base64,{encoded_image}")
